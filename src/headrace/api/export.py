"""Writing a result as a GeoTIFF, NetCDF or CSV file."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from headrace.engine.resume.folder import CARD, ENDINGS, read_json
from headrace.errors import InputError, choices
from headrace.exporters.geotiff import write_geotiff
from headrace.exporters.netcdf import write_netcdf
from headrace.formats.places.labels import owners_of_layer
from headrace.formats.places.map_grid import data_variables, is_map
from headrace.job import bucket_output
from headrace.source import Source, Variable
from headrace.sources.opening import open_source
from headrace.storage.writing.durable import replacing, writing
from headrace.urls import redact

Progress = Callable[[int, int], None]

_SUFFIXES = (".tif", ".tiff", ".nc", ".csv")
_BATCH_ROWS = 1 << 14


def export(
    result: str | Path,
    out: str | Path,
    *,
    variables: str | Sequence[str] | None = None,
    plain: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write a result as a file that a GIS or a spreadsheet opens, a few chunks or rows at a time.

    Args:
        result: A `.zarr` or `.parquet` result, or the folder of a run with one result of the kind that `out` needs.
            A chain's folder stands for its last result.
        out: The new file. `.tif` gives a cloud-optimised GeoTIFF, `.nc` NetCDF-4, and `.csv` a table.
        variables: The arrays or columns to write, in this order; for a GeoTIFF also single bands, such as `bio_12`.
            By default all.
        plain: Write a CSV for programs: no byte order mark, and no apostrophe before text such as `=1+1` or `007`.
        overwrite: Replace `out` if it exists.
        progress: Called with how much is done, and how much there is.

    Returns:
        A summary: the `file`, its `size_bytes`, its `bands`, `variables` or `columns`, and `warnings`.

    Raises:
        InputError: The result cannot be opened or does not suit the format, or `out` exists.
        StorageError: The file cannot be written. An earlier one is then left as it was.

    Example:
        headrace.export("results/trend.zarr", "trend.tif", variables=["slope", "p"])
    """
    path = _checked_out(out, overwrite)
    wants_table = path.suffix.lower() == ".csv"
    place = _result_in(str(result).rstrip("/"), ".parquet" if wants_table else ".zarr")
    if place.endswith(".parquet") != wants_table:
        advice = "Export arrays to .tif or .nc, and a .parquet table to .csv."
        raise InputError(
            f"{redact(place)} is {'not ' * wants_table}a table, so it cannot become {path.name}. {advice}"
        )
    names = list(dict.fromkeys([variables] if isinstance(variables, str) else variables or ()))
    progress = progress or (lambda done, total: None)
    summary = (
        _table(place, names, path, plain, progress) if wants_table else _arrays(place, names, path, progress)
    )
    return {"file": str(path), "size_bytes": path.stat().st_size} | summary


def _checked_out(out: str | Path, overwrite: bool) -> Path:
    if "://" in str(out):
        raise InputError(f"The output {redact(str(out))} is a URL. Write a local file, and copy it after.")
    path = Path(out).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"The name {path.name!r} says no format. End it in .tif, .nc or .csv.")
    with writing(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Choose another name.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Give --overwrite to replace it, or choose another name.")
    return path


def _result_in(place: str, suffix: str) -> str:
    """The place itself, unless it is a run's folder."""
    folder = Path(place).expanduser()
    card = None if "://" in place else read_json(folder / CARD)
    if "://" not in place and not folder.exists():
        raise InputError(f"There is no result {place}. Check the path.")
    if card is None:
        return place
    if card["status"] != "complete" and not card.get("joined"):
        raise InputError(
            f"The run in {place} {ENDINGS[card['status']]}. Run the same job again to finish it."
        )
    results = [name for workload in card["workloads"] for name in workload["results"]]
    fitting = [name for name in results if name.endswith(suffix)] or results
    of_last = [name for each in card["workloads"] if each.get("chain") == "last" for name in each["results"]]
    fitting = [name for name in fitting if name in of_last] or fitting
    if len(fitting) != 1 or not (folder / fitting[0]).exists():
        raise InputError(f"Name the result to export, which lies inside {place}. {choices('', fitting)}")
    return str(folder / fitting[0])


def _counter(progress: Progress, total: int) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(done, total)

    return advance


def _make_folder(path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def _arrays(place: str, names: Sequence[str], path: Path, progress: Progress) -> dict[str, Any]:
    source, is_geotiff = open_source(place), path.suffix.lower() != ".nc"
    named = [_owner(source, name) if is_geotiff else source.variable(name) for name in names]
    variables = list({each.name: each for each in named}.values())
    if not variables:
        variables = [each for each in data_variables(source) if each.dtype.kind in "biuf"]
        order = _planned_order(Path(source.location))
        variables.sort(key=lambda each: order.index(each.name) if each.name in order else len(order))
        if is_geotiff:
            variables = [each for each in variables if is_map(source, each)] or variables
    if not variables or any(each.dtype.kind not in "biuf" for each in variables):
        raise InputError(
            f"Choose arrays of real numbers to export. `headrace inspect {source.location}` lists them."
        )
    total_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in variables)
    _make_folder(path)
    with replacing(path) as temporary:
        advance = _counter(progress, total_bytes)
        if is_geotiff:
            chosen = [each.name if name in source else name for name, each in zip(names, named, strict=True)]
            summary = write_geotiff(source, variables, temporary, advance, chosen)
        else:
            summary = write_netcdf(source, variables, temporary, advance)
    # GDAL would show the statistics and overviews that it saved for the file that was here before.
    with writing(path):
        for suffix in (".aux.xml", ".ovr"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
    return summary | {"warnings": source.warnings}


def _owner(source: Source, name: str) -> Variable:
    """The variable of that name, or else the one of which it names a band, as `bio_12` does."""
    owners = [] if name in source else owners_of_layer(source, name)
    return owners[-1] if owners else source.variable(name)


def _planned_order(store: Path) -> list[str]:
    """The arrays of a result as its run card lists them, the chief one first."""
    workloads = (read_json(store.parent / CARD) or {}).get("workloads", ())
    return [
        name for workload in workloads if store.name in workload["results"] for name in workload["arrays"]
    ]


def _table(place: str, names: Sequence[str], path: Path, plain: bool, progress: Progress) -> dict[str, Any]:
    import pyarrow

    from headrace.exporters.spreadsheet import write_csv

    try:
        schema, rows, batches = _open_table(place)
        for name in names:
            if name not in schema.names:
                raise InputError(f"{redact(place)} has no column {name!r}. {choices(name, schema.names)}")
        schema = pyarrow.schema([schema.field(name) for name in names or schema.names])
        _make_folder(path)
        with replacing(path) as temporary:
            return write_csv(schema, batches, temporary, plain=plain, advance=_counter(progress, rows))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read the table {redact(place)}: {error}") from error


def _open_table(place: str) -> tuple[Any, int, Callable[[Sequence[str]], Iterator[Any]]]:
    """The schema, the number of rows, and a reader of columns. A long table is a folder of files."""
    import pyarrow.parquet

    folder, _, name = place.rpartition("/")
    bucket = bucket_output(folder) if "://" in place else None
    if bucket is not None:
        from headrace.buckets.results import read_table

        table = read_table(bucket, name)
        return table.schema, len(table), lambda names: iter(table.select(names).to_batches(_BATCH_ROWS))
    path = Path(place).expanduser()
    files = sorted(path.glob("*.parquet")) if path.is_dir() else list(filter(Path.exists, [path]))
    if not files:
        raise InputError(f"There is no table {redact(place)}. Check the path.")

    def batches(names: Sequence[str]) -> Iterator[Any]:
        for file in files:
            with pyarrow.parquet.ParquetFile(file, pre_buffer=False) as table:
                yield from table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)

    rows = sum(pyarrow.parquet.read_metadata(file).num_rows for file in files)
    return pyarrow.parquet.read_schema(files[0]), rows, batches
