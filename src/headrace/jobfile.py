"""A job as plain values, as a job file holds it and as tasks pass it on."""

import logging
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from headrace.checked_model import CheckedModel
from headrace.errors import InputError, choices
from headrace.formats.text import UTF_8, decode_text
from headrace.job import (
    TOPOLOGY,
    Job,
    Store,
    Workloads,
    absolute_options,
    class_of,
    default_output,
    load_workloads,
    make_job,
    make_workloads,
    share_topology,
    store_names,
)
from headrace.settings import TUNED, Settings, validated
from headrace.sources.objects import ObjectName
from headrace.units import parse_seconds
from headrace.workload import Workload
from headrace.workloads.ecology.rasters import from_folder

Spec = dict[str, Any]
"""`workload`, `store`, `out`, `params`, and whichever other keys of a job file were given. Paths are absolute."""

_REQUIRED = ("workload", "store")


class Options(CheckedModel):
    """What a job may say about tuning and reporting, beside its settings."""

    tune: bool = False
    """Before a run, tune if no tuning is saved for this workload, store layout and machine."""
    budget: Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)] = 60.0
    """The time that a sweep may spend on trials, like 5min; by default 60s."""
    price_per_hour: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """What the machine costs, so that the report can price the job."""
    counters: bool = False
    """After a sweep, read the kernels' hardware counters with Nsight Compute."""


class AllOptions(Options):
    """With the one that is a table, and so has a flag of its own."""

    vary: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(default_factory=dict)]
    """Values of a parameter that changes the answer. A sweep gives the speed and the error of each, and saves none."""


_KEYS = (*_REQUIRED, "out", "params", "source", *Settings.model_fields, *AllOptions.model_fields)


@dataclass(frozen=True)
class _Layer:
    """The keys of a job file, or those that the caller gave."""

    values: Mapping[str, Any]
    folder: Path
    """Where its relative paths count from."""


def job_spec(
    workload: Workloads | Path | None = None,
    store: "Store | None" = None,
    out: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    job: str | Path | None = None,
    **given: Any,
) -> Spec:
    """Write a job down as a dict of plain values, for the tasks. The store is not opened.

    The arguments are laid over the job file, if there is one, and None means not given. A relative path counts
    from where it was written: the job file's folder, or the current one.

    Args:
        workload: A workload, its name, or several of them; or the path of a job file.
        store: A Zarr store, a file, a list of files, a folder or a glob.
        out: The folder for the results. By default it is named after the job, such as `results/md-rmsd`, and
            lies beside the job file or in the current folder.
        params: The workloads' parameters.
        job: A job file.
        **given: Any other key of a job file: `source`, a field of `headrace.Settings`, `tune`, `budget`,
            `price_per_hour`, `counters` or `vary`.

    Returns:
        The job, with absolute paths.

    Raises:
        InputError: The job file cannot be read, the workload or the store is missing, or a key or a parameter
            is refused.

    Example:
        job = tasks.job_spec("rmsd", "md.xtc", "results", source={"topology": "md.tpr"}, device="cpu")
    """
    if job is None and isinstance(workload, str | Path) and is_job_file(workload):
        job, workload = workload, None
    given = {"workload": workload, "store": store, "out": out, "params": params, **given}
    given = {key: value for key, value in given.items() if value is not None}
    path = Path(job).expanduser().absolute() if job else None
    layers = [_Layer(read_job_file(path), path.parent)] if path else []
    layers.append(_Layer(_checked(given, ""), Path.cwd()))
    spec: Spec = {}
    for layer in layers:
        spec |= {key: _anchored(key, value, layer.folder) for key, value in layer.values.items()}
    for key in _REQUIRED:
        if not spec.get(key) and path:
            raise InputError(f'{path} has no {key!r}. Add a line {key} = "..." at its top.')
        if not spec.get(key):
            raise InputError(f"The job has no {key}. Give WORKLOAD INPUT, or a job file (JOB.toml).")
    options_of(spec)  # Refuses a bad value now.
    workloads, layers = load_workloads(spec["workload"]), _with_latest_topology(layers)
    source = _merged_source(layers)
    spec["params"] = _merged_params(workloads, layers, source)
    if spec.get("vary"):
        folder = next(layer.folder for layer in reversed(layers) if "vary" in layer.values)
        spec["vary"] = _anchored_vary(options_of(spec).vary, workloads, folder)
    spec.setdefault("out", str(layers[0].folder / default_output(workloads, spec["store"])))
    return spec | {"source": source} if source or "source" in spec else spec


def is_job_file(name: str | Path) -> bool:
    return str(name).lower().endswith(".toml")


def options_of(spec: Spec) -> AllOptions:
    return validated(AllOptions, _picked(spec, AllOptions.model_fields), "option")


def job_of(spec: Spec) -> Job:
    """The job that a run carries out."""
    for name in TUNED:
        if isinstance(spec.get(name), list | tuple):
            raise InputError(
                f"The setting {name!r} is the list {spec[name]}, but a run takes one value. "
                "Give one, or compare them with `headrace tune`."
            )
    return _job(spec, Settings.model_fields)


def untuned_job_of(spec: Spec) -> Job:
    """The job that a sweep times. It lacks the tuned settings, which may be lists."""
    return _job(spec, Settings.model_fields.keys() - TUNED)


def _job(spec: Spec, setting_names: Iterable[str]) -> Job:
    settings = _picked(spec, sorted(setting_names))
    return make_job(
        spec["workload"], spec["store"], spec["out"], spec.get("params"), settings, spec.get("source")
    )


def read_job_file(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(_read_text(path))
    except FileNotFoundError:
        near = choices(path.name, (other.name for other in path.parent.glob("*.toml")))
        hint = near if near.startswith("Did") else "Check the path."
        raise InputError(f"There is no job file {path}. {hint}") from None
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}. Check the path.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Text and sizes go in quotes, as in batch_size = "256MiB", '
            "and text with backslashes in single quotes."
        ) from None
    return _checked(content, f" in {path}")


def _read_text(path: Path) -> str:
    text, encoding = decode_text(path.read_bytes(), path, "Save the file as UTF-8.")
    if encoding != UTF_8:
        logging.getLogger("headrace").warning(
            "The job file %s is not UTF-8, so it is read as %s. If a path in it is not found, save it as UTF-8.",
            path,
            encoding,
        )
    return text


def _checked(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The same values, with the store as a list."""
    for key, value in values.items():
        if key == TOPOLOGY:
            place = "under the line [source]" if where else "as source={'topology': ...}"
            raise InputError(f"{TOPOLOGY!r}{where} is an option of the source. Give it {place}.")
        if key not in _KEYS:
            raise InputError(f"There is no setting {key!r}{where}. {choices(key, _KEYS)}")
        if key in ("out", "cache") and not isinstance(value, str | Path):
            raise InputError(f"{key!r}{where} is {value!r:.100}. Give a path, in quotes.")
        if key == "out" and not value:
            raise InputError(f"'out'{where} is empty. Name a folder, or leave it out.")
        if key in ("params", "source") and not isinstance(value, Mapping):
            raise InputError(f"{key!r}{where} is {value!r:.100}. Give a table of names and values.")
    return {key: store_names(value, where) if key == "store" else value for key, value in values.items()}


def _picked(spec: Spec, keys: Iterable[str]) -> dict[str, Any]:
    return {key: spec[key] for key in keys if key in spec}


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """The value, with the paths in it counted from `folder`."""
    if key == "workload":
        items = value if isinstance(value, list | tuple) else [value]
        return [_anchored_workload(one, folder) for item in items for one in _split(item)]
    if key == "store":
        names = [name if isinstance(name, ObjectName) else _absolute(name, folder) for name in value]
        return names[0] if len(names) == 1 else names
    return _absolute(value, folder) if key in ("out", "cache") else value


def _split(item: Any) -> list[Any]:
    return [name.strip() for name in item.split(",") if name.strip()] if isinstance(item, str) else [item]


def _anchored_workload(item: Any, folder: Path) -> Any:
    if not isinstance(item, str):
        return item
    file, _, name = item.rpartition(":")
    return f"{_absolute(file, folder)}:{name}" if file.endswith(".py") else item


def _anchored_vary(
    vary: Mapping[str, list[Any]], workloads: list[Workload | type[Workload]], folder: Path
) -> dict[str, list[Any]]:
    """The values of parameters that name files count from `folder`."""
    paths = {
        key
        for cls in map(class_of, workloads)
        for name, field in cls.model_fields.items()
        if Path in (field.annotation, *get_args(field.annotation))
        for key in (name, f"{cls.name}.{name}")
    }
    return {
        key: [
            _absolute(one, folder) if key in paths and isinstance(one, str | Path) else one for one in values
        ]
        for key, values in vary.items()
    }


def _absolute(path: str | Path, folder: Path) -> str:
    return str(path) if not path or "://" in str(path) else str(folder / Path(path).expanduser())


def _with_latest_topology(layers: list[_Layer]) -> list[_Layer]:
    """The caller's topology overrides the job file's, whether each is a parameter or a source option."""
    *earlier, latest = layers
    tables = ("params", "source")
    if all(latest.values.get(table, {}).get(TOPOLOGY) is None for table in tables):
        return layers
    kept = []
    for layer in earlier:
        values = dict(layer.values)
        for table in values.keys() & tables:
            values[table] = {key: value for key, value in values[table].items() if key != TOPOLOGY}
        kept.append(_Layer(values, layer.folder))
    return [*kept, latest]


def _merged_source(layers: list[_Layer]) -> dict[str, Any]:
    """One table of options, in which later layers win. None switches off an earlier layer's option."""
    source: dict[str, Any] = {}
    for layer in layers:
        given = layer.values.get("source", {})
        source = {name: value for name, value in source.items() if name not in given}
        source |= absolute_options(given, layer.folder)
    return source


def _merged_params(
    workloads: list[Workload | type[Workload]], layers: list[_Layer], source: Mapping[str, Any]
) -> dict[str, Any]:
    """One flat table, in which later layers win."""
    classes = [class_of(workload) for workload in workloads]
    known = {name for cls in classes for name in cls.model_fields}
    table_names = {cls.name for cls in classes} - known
    params: dict[str, Any] = {}
    folders: dict[str, Path] = {}
    for layer in layers:
        given = _flattened(layer.values.get("params", {}), table_names)
        # A later `step` also replaces an earlier `rmsd.step`.
        params = {key: value for key, value in params.items() if key.rpartition(".")[2] not in given}
        params |= given
        folders |= dict.fromkeys(given, layer.folder)
    for key in params:
        if key in _KEYS and key not in known:
            raise InputError(
                f"{key!r} is a setting, not a parameter. Give it as --{key.replace('_', '-')}, "
                "or in a job file above the line [params]."
            )
    if TOPOLOGY in params and (TOPOLOGY not in known or TOPOLOGY in source):
        params |= absolute_options({TOPOLOGY: params[TOPOLOGY]}, folders[TOPOLOGY])
    # Only a workload knows which of its parameters name files.
    for workload in make_workloads(workloads, share_topology(workloads, params, source)[0]):
        for key, value in params.items():
            owner, _, name = key.rpartition(".")
            if value and owner in ("", workload.name) and isinstance(getattr(workload, name, None), Path):
                params[key] = _absolute(value, folders[key])
            elif owner in ("", workload.name) and name in type(workload).model_fields:
                annotation = type(workload).model_fields[name].rebuild_annotation()
                params[key] = from_folder(annotation, value, folders[key])
    return params


def _flattened(params: Mapping[str, Any], table_names: set[str]) -> dict[str, Any]:
    """`{"rmsd": {"fit": ...}}` becomes `{"rmsd.fit": ...}`."""
    flat: dict[str, Any] = {}
    for key, value in params.items():
        if key in table_names and isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat
