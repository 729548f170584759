"""A job: what to compute, from which input, into which folder, and how."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from headrace.errors import InputError, choices
from headrace.settings import Settings, validated
from headrace.sources.objects import ObjectName, name_of_object
from headrace.sources.opening import is_trajectory, open_source
from headrace.sources.options import RasterOptions, SourceOptions
from headrace.storage.group import Group
from headrace.storage.home import working_folder
from headrace.urls import Location, is_url
from headrace.workload import Workload
from headrace.workloads import BUILT_IN
from headrace.workloads.loading import load_workload

if TYPE_CHECKING:
    import xarray
    import zarr

Named = str | Workload | type[Workload]
Workloads = Named | Sequence[Named]
"""A name, several names with commas between, a workload or its class, or a list of those."""
Store: TypeAlias = (
    "str | Path | Sequence[str | Path] | xarray.DataArray | xarray.Dataset | zarr.Array[Any] | zarr.Group"
)
"""The path or URL of a Zarr store, a file, a folder or a glob; a list of those; or an xarray or zarr object."""

TOPOLOGY = "topology"
"""The one name that is both a source option and a parameter of the trajectory workloads."""

_LONGEST_STEM = 40
_BUCKET_SCHEMES = ("s3", "gs", "az", "abfs", "abfss")
_URL_AS_PATH = re.compile(r"(https?|s3|gs|az|abfss?):/")
"""`Path` drops one of a URL's two slashes."""


@dataclass(frozen=True)
class Job:
    workloads: tuple[Workload, ...]
    store: Location | tuple[Location, ...]
    """An absolute path or a URL, or several; or an `ObjectName`."""
    out: Path
    """The output folder; or, where the results go to a bucket, the working copy on this machine."""
    settings: Settings
    source_options: Mapping[str, Any] = field(default_factory=dict)
    """How the store is read. They are checked when it is opened, since they depend on its kind."""
    bucket: Location | None = None
    """The URL that was given as the output."""

    @property
    def destination(self) -> Path | Location:
        """Where the user finds the results."""
        return self.bucket or self.out

    @property
    def reads_an_object(self) -> bool:
        """Whether the input is a Python object, which no other command can name."""
        return isinstance(self.store, ObjectName)

    @property
    def locations(self) -> tuple[Location, ...]:
        """What the user named as the store, before folders and globs are expanded."""
        return self.store if isinstance(self.store, tuple) else (self.store,)


def make_job(
    workload: Workloads,
    store: Store,
    out: str | Path | None,
    params: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    source: Mapping[str, Any] | None = None,
) -> Job:
    """Check what a user wrote, without touching the store. Relative paths count from the current folder."""
    loaded, places = load_workloads(workload), absolute_store(store)
    params, source_options = share_topology(loaded, params or {}, absolute_options(source))
    bucket = None if out is None else bucket_output(out)
    folder = (
        working_folder(bucket)
        if bucket
        else local_output(default_output(loaded, places) if out is None else out)
    )
    chosen = make_settings(settings or {})
    workloads = make_workloads(loaded, params, chain=chosen.chain)
    _check_saved(chosen, [each.name for each in workloads])
    return Job(workloads, places, folder, chosen, source_options, bucket)


def _check_saved(settings: Settings, names: Sequence[str]) -> None:
    if settings.save and not settings.chain:
        raise InputError(
            "'save' names results of a chain. Add --chain; without it every workload is written."
        )
    for name in settings.save:
        if name not in names:
            raise InputError(f"'save' names {name!r}, which is not in the chain. {choices(name, names)}")


def open_named_source(store: Store, source: Mapping[str, Any] | None, cache: Path | None = None) -> Group:
    """Open a store as a job would, for the commands that have no workload."""
    return open_source(absolute_store(store), absolute_options(source), cache=cache)


def absolute_store(store: Store) -> Location | tuple[Location, ...]:
    names = store_names(store)
    if isinstance(names[0], ObjectName):
        return names[0]
    locations = tuple(Location(name if "://" in str(name) else absolute_path(name)) for name in names)
    return locations[0] if len(locations) == 1 else locations


def make_settings(values: Mapping[str, Any]) -> Settings:
    """A value of None counts as not given."""
    given = {name: value for name, value in values.items() if value is not None}
    settings: Settings = _with_absolute_paths(validated(Settings, given, "setting"))
    return settings


def store_names(store: Any, where: str = "") -> list[str | Path]:
    """The paths and URLs that `store` gives. `where` tells in a refusal where it was written."""
    named_object = name_of_object(store)
    if named_object:
        return [named_object]
    names = list(store) if isinstance(store, Iterable) and _may_list_paths(store) else [store]
    if not names:
        raise InputError(f"'store'{where} is an empty list. Give at least one path.")
    for name in names:
        if isinstance(name, str | os.PathLike):
            continue
        if where:
            raise InputError(f"'store'{where} is {store!r:.100}. Give a path in quotes, or a list of paths.")
        verb = "is" if name is store else "lists"
        raise InputError(
            f"'store' {verb} an object of type {type(name).__name__}. Give a path, "
            "a list of paths, or one xarray.DataArray, xarray.Dataset, zarr.Array or zarr.Group."
        )
    return [name if isinstance(name, str) else Path(name) for name in names]


def _may_list_paths(store: Any) -> bool:
    """Text, tables and arrays can be iterated over too. A set has no order, and the order of files matters."""
    return not isinstance(store, str | bytes | Mapping | set | frozenset) and not hasattr(store, "shape")


def absolute_options(source: Any, base: Path = Path()) -> dict[str, Any]:
    """Source options, with those that name files made absolute. A value of None counts as not given."""
    if source is not None and not isinstance(source, Mapping):
        raise InputError(f"'source' is {source!r:.100}. Give a table of options, such as topology.")
    options = {name: value for name, value in (source or {}).items() if value is not None}
    for name in options.keys() & _options_that_name_files():
        value = options[name]
        if isinstance(value, str | Path) and "://" not in str(value):
            options[name] = str(absolute_path(value, base))
    return options


def option_files(source_options: Mapping[str, Any]) -> list[str]:
    """The files that the options name, such as a topology."""
    return [str(value) for name, value in source_options.items() if name in _options_that_name_files()]


def _options_that_name_files() -> set[str]:
    names = set()
    kinds: list[type[SourceOptions]] = [SourceOptions]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        for name, option in kind.model_fields.items():
            if Path in (option.annotation, *get_args(option.annotation)):
                names.add(name)
    return names


def default_output(workloads: Sequence[Workload | type[Workload]], store: Store) -> Path:
    """Such as `results/md-rmsd-rg` for `md.xtc`. It is named after the job, so that two jobs do not meet in it."""
    first = Location(store_names(store)[0])
    path = first.partition("?")[0] if is_url(first) else absolute_path(first)
    stems = [step.partition(".")[0] for step in Path(path).parts]
    # A pattern such as `scenes/*.tif` goes by its folder.
    named = [words for stem in stems if (words := re.findall(r"[^\W_]+", stem))]
    stem = "_".join(named[-1])[:_LONGEST_STEM] if named else "input"
    return Path("results", "-".join([stem, *(workload.name for workload in workloads)]))


def bucket_output(out: str | Path) -> Location | None:
    """The output as a bucket's URL, without a last slash. None for a path."""
    text = Location(out).reveal()
    if isinstance(out, Path) and _URL_AS_PATH.match(text):
        text = text.replace(":/", "://", 1)
    if not is_url(text):
        return None
    if text.partition(":")[0] not in _BUCKET_SCHEMES:
        raise InputError(
            f"The output {Location(text)} cannot be written. Give a folder, or a URL that begins with s3://, gs:// or az://."
        )
    address, mark, query = text.partition("?")
    return Location(address.rstrip("/") + mark + query)


def local_output(out: str | Path) -> Path:
    if "://" in str(out):
        raise InputError(
            f"The output {Location(out)} is a URL. Write to a local or shared folder, and copy it after."
        )
    path = absolute_path(out)
    if any("\ud800" <= character <= "\udfff" for character in str(path)):  # Arrow takes only UTF-8 paths.
        raise InputError(f"The output {path!r} has a name that is not UTF-8. Choose another --out.")
    return path


def load_workloads(workload: Workloads) -> list[Workload | type[Workload]]:
    """Each name is replaced by its class."""
    listed: Sequence[Any] = workload if isinstance(workload, list | tuple) else [workload]
    loaded: list[Workload | type[Workload]] = []
    for item in listed:
        if isinstance(item, str):
            loaded += [load_workload(name.strip()) for name in item.split(",") if name.strip()]
        elif isinstance(item, Workload) or (isinstance(item, type) and issubclass(item, Workload)):
            loaded.append(item)
        elif callable(item) and not isinstance(item, type):
            raise InputError(
                f"{item!r:.100} is not a workload. Wrap a function in headrace.over_rows or headrace.over_tiles."
            )
        else:
            raise InputError(f"{item!r:.100} is not a workload. Give a name, a Workload, or a list of them.")
    return loaded


def class_of(workload: Workload | type[Workload]) -> type[Workload]:
    return workload if isinstance(workload, type) else type(workload)


def make_workloads(
    loaded: Sequence[Workload | type[Workload]], params: Mapping[str, Any], *, chain: bool = False
) -> tuple[Workload, ...]:
    """`params` are laid over those that a workload already has."""
    classes = [class_of(item) for item in loaded]
    names = [cls.name for cls in classes]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Name at least one workload, and each only once; found {names}.")
    workloads = []
    for item, cls, new_params in zip(
        loaded, classes, _params_by_workload(params, classes, chain), strict=True
    ):
        if isinstance(item, type):
            item = validated(cls, new_params, f"{cls.name} parameter")
        elif new_params:
            item = validated(cls, _given_params(item) | new_params, f"{cls.name} parameter")
        workloads.append(_with_absolute_paths(item))
    return tuple(workloads)


def _given_params(workload: Workload) -> dict[str, Any]:
    return {name: getattr(workload, name) for name in workload.model_fields_set}


def _params_by_workload(
    params: Mapping[str, Any], classes: list[type[Workload]], chain: bool
) -> list[dict[str, Any]]:
    """A plain key goes to every workload that has it; `rmsd.fit`, or a table under `rmsd`, to that one.

    In a chain a plain key goes only to the first that has it, since later ones read other variables.
    """
    plain: dict[str, dict[str, Any]] = {cls.name: {} for cls in classes}
    addressed: dict[str, dict[str, Any]] = {cls.name: {} for cls in classes}
    for key, value in params.items():
        owner, dot, name = key.partition(".")
        takers = [cls.name for cls in classes if key in cls.model_fields]
        if dot and owner not in addressed:
            raise InputError(f"The parameter {key!r} addresses no workload here. {choices(owner, addressed)}")
        if dot:
            addressed[owner][name] = value
        elif takers:
            for taker in takers[:1] if chain and key != TOPOLOGY else takers:
                plain[taker][key] = value
        elif key in addressed and isinstance(value, Mapping):
            addressed[key] |= value
        else:
            known = {name for cls in classes for name in cls.model_fields}
            hint = f" For the source option, give -s {key}=..." if key in RasterOptions.model_fields else ""
            raise InputError(f"{', '.join(plain)} has no parameter {key!r}. {choices(key, known)}{hint}")
    return [plain[cls.name] | addressed[cls.name] for cls in classes]


def share_topology(
    workloads: Sequence[Workload | type[Workload]], params: Mapping[str, Any], source: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and source options, with a topology given as either put wherever it may be needed.

    Which of the two it belongs to depends on the store, so `settle_topology` decides when that is opened.
    """
    params, source = dict(params), dict(source)
    is_a_parameter = any(TOPOLOGY in class_of(workload).model_fields for workload in workloads)
    as_option = absolute_options({TOPOLOGY: params.get(TOPOLOGY)})
    if as_option and source.get(TOPOLOGY, as_option[TOPOLOGY]) != as_option[TOPOLOGY]:
        raise InputError(
            f"The job has two topologies, {Location(str(source[TOPOLOGY]))} and "
            f"{Location(str(as_option[TOPOLOGY]))}. Give one, with --topology."
        )
    if is_a_parameter and TOPOLOGY in source:
        params[TOPOLOGY] = source[TOPOLOGY]
    elif not is_a_parameter and as_option:
        del params[TOPOLOGY]
        source |= as_option
    return params, source


def settle_topology(job: Job) -> Job:
    """The job with its topology in one place, so that the file is read once, and both spellings are one job.

    Trajectory files are opened with the topology, and the built-in workloads then find it in the source. For any
    other store it stays a parameter.
    """
    options = dict(job.source_options)
    takers = [workload for workload in job.workloads if TOPOLOGY in type(workload).model_fields]
    named = {_topology_of(workload) for workload in takers} - {None}
    if not named:  # An option that no workload takes stays, for the source to use or to refuse.
        return job
    if not is_trajectory(job.store, options):
        options.pop(TOPOLOGY, None)
        return replace(job, source_options=options)
    if len(named) == 1:
        options = absolute_options({TOPOLOGY: named.pop()}) | options
    workloads = tuple(_without_topology(workload, options.get(TOPOLOGY)) for workload in job.workloads)
    return replace(job, workloads=workloads, source_options=options)


def _topology_of(workload: Workload) -> str | None:
    topology = getattr(workload, TOPOLOGY, None)
    return str(topology) if isinstance(topology, str | Path) and topology else None


def _without_topology(workload: Workload, topology: str | None) -> Workload:
    """A workload of the user's own keeps the parameter, since it may read the file itself."""
    if topology is None or not is_catalogued(workload) or _topology_of(workload) != topology:
        return workload
    params = _given_params(workload)
    del params[TOPOLOGY]
    return type(workload)(**params)


def is_catalogued(workload: Workload) -> bool:
    """Whether the workload's name alone loads its class, as for the built-in ones."""
    cls = type(workload)
    return BUILT_IN.get(workload.name) == f"{cls.__module__}:{cls.__name__}"


def absolute_path(path: str | Path, base: Path = Path()) -> Path:
    """The path without `..`. Links stay, but `link/..` is the folder above the link's target, as for the system."""
    root, *steps = (base / Path(path).expanduser()).absolute().parts
    result = Path(root)
    for step in steps:
        if step != "..":
            result /= step
        elif os.path.islink(result):  # noqa: PTH114
            result = Path(os.path.realpath(result)).parent
        else:
            result = result.parent
    return result


def _with_absolute_paths(model: Any) -> Any:
    paths = {name: value for name, value in model if isinstance(value, Path)}
    for name, path in paths.items():
        if _URL_AS_PATH.match(str(path)):
            url = Location(str(path).replace(":/", "://", 1))
            other_way = ", or name the URL first among the trajectory's files" if name == "topology" else ""
            raise InputError(
                f"{name!r} takes a path, and {url} is a URL. Give a local or shared path{other_way}."
            )
    absolute = {name: absolute_path(path) for name, path in paths.items()}
    return model.model_copy(update=absolute) if absolute else model
