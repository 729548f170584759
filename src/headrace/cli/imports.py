"""The commands that make a store: import and rechunk."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from headrace.cli.flags import Json, Source, Store, Topology, parse_source, split_pair
from headrace.errors import InputError

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Taken in the order given.")]
NewStore = Annotated[str, typer.Option("--out", "-o", metavar="STORE", help="The path of the new store.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a store that headrace wrote.")]


def trajectory(
    files: Files,
    out: NewStore,
    topology: Annotated[
        str | None, typer.Option(metavar="FILE", help="Names, masses and bonds: a TPR, PSF, PDB or the like.")
    ] = None,
    select: Annotated[str | None, typer.Option(help="An MDAnalysis selection of the atoms to keep.")] = None,
    unwrap: Annotated[bool, typer.Option(help="Make molecules whole where bonds are known.")] = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Import any trajectory that MDAnalysis reads."""
    from headrace.importers.trajectory import import_trajectory

    options = {"topology": topology, "select": select, "unwrap": unwrap, "overwrite": overwrite}
    _make(import_trajectory, files, out, options, "frames", as_json)


def molecules(
    files: Files,
    out: NewStore,
    fingerprint: Annotated[str | None, typer.Option(help="The kind; by default morgan.")] = None,
    bits: Annotated[int | None, typer.Option(help="Its width; by default 2048.")] = None,
    radius: Annotated[int | None, typer.Option(help="Of a Morgan fingerprint; by default 2.")] = None,
    smiles_column: Annotated[str | None, typer.Option(help="By title, or by number from 1.")] = None,
    id_column: Annotated[str | None, typer.Option(help="The same; for SDF, a property's name.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of text that is not UTF-8, UTF-16 or Windows-1252, such as cp1251.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Processes; by default one for each core.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fingerprint SMILES, CSV, SDF and MOL2 files, or copy FPS files."""
    from headrace.importers.molecules import import_molecules

    kind = {"fingerprint": fingerprint, "bits": bits, "radius": radius}
    options = {
        "smiles_column": smiles_column,
        "id_column": id_column,
        "encoding": encoding,
        "workers": workers,
        "overwrite": overwrite,
    }
    _make(import_molecules, files, out, kind | options, None, as_json)


def raster(
    files: Files,
    out: NewStore,
    nodata: Annotated[float | None, typer.Option(help="A stored value that means no data.")] = None,
    scale: Annotated[float | None, typer.Option(help="Replaces the files' own scale factor.")] = None,
    offset: Annotated[float | None, typer.Option(help="Replaces the files' own offset.")] = None,
    variables: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="The only variables to copy.")
    ] = None,
    bbox: Annotated[
        str | None, typer.Option(metavar="W,S,E,N", help="Copy only what this box, in degrees, touches.")
    ] = None,
    dates: Annotated[
        str | None, typer.Option(metavar="FIRST/LAST", help="Copy only these dates, such as 2018-04/2018-10.")
    ] = None,
    align: Annotated[
        str | None,
        typer.Option(metavar="nearest|bilinear|average", help="Put unlike grids on one, and join tiles."),
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file or a store whose grid that is.")
    ] = None,
    date_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="How the names spell their dates, as in %d_%m_%Y.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Stack GeoTIFF and NetCDF files, or folders of them, by date and band."""
    from headrace.importers.raster import import_raster

    options = {
        "nodata": nodata,
        "scale": scale,
        "offset": offset,
        "date_format": date_format,
        "overwrite": overwrite,
    }
    chosen = {"variables": variables, "bbox": bbox, "dates": dates, "align": align, "like": like}
    _make(import_raster, files, out, options | chosen, "values", as_json)


def rechunk(
    store: Store,
    out: NewStore,
    source: Source = None,
    topology: Topology = None,
    chunks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIM=N,...", help="Chunk lengths, such as time=-1,y=256,x=256; -1 is the whole dimension."
        ),
    ] = None,
    codec: Annotated[str, typer.Option(metavar="zstd|lz4|none", help="The compression.")] = "zstd",
    variables: Annotated[
        list[str] | None,
        typer.Option(
            "--variables", "--variable", metavar="NAME,...", help="The arrays to copy; by default all."
        ),
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Budget for buffers, like 8GiB.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Copy a store, or files, into chunks and a codec that suit the work."""
    from headrace.api.rechunk import rechunk as rechunk_store

    options = {
        "source": parse_source(source, topology),
        "chunks": dict(map(_length, listed(chunks))),
        "codec": codec,
        "variables": listed(variables) or None,
        "host_memory": host_memory,
        "overwrite": overwrite,
    }
    _make(rechunk_store, store, out, options, None, as_json)


def listed(texts: list[str] | None) -> list[str]:
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def _length(pair: str) -> tuple[str, int]:
    dim, text = split_pair(pair, "--chunks")
    try:
        return dim, int(text)
    except ValueError:
        raise InputError(
            f"--chunks gives {dim} the length {text!r}. Write a whole number, as in {dim}=256."
        ) from None


def _make(
    maker: Callable[..., Mapping[str, Any]],
    source: str | list[str],
    out: str,
    options: Mapping[str, Any],
    unit: str | None,
    as_json: bool,
) -> None:
    """`unit` is what the maker's progress counts, if not bytes."""
    from headrace.cli import terminal

    if "://" in out:
        raise InputError(f"The output {out} is a URL. Write to a local or shared folder, and copy it after.")
    with terminal.keeping_stdout_clear(as_json), terminal.progress_bars() as bars:
        progress = bars.bar("Writing", terminal.counting(unit) if unit else terminal.in_bytes)
        summary = maker(source, out, progress=progress, **options)
    print_summary(summary, as_json)


def print_summary(summary: Mapping[str, Any], as_json: bool) -> None:
    from headrace.cli import terminal

    terminal.warn(summary.get("warnings", ()))
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.print_columns(
            (name.removesuffix("_bytes").replace("_", " "), _words(name, value))
            for name, value in summary.items()
            if name not in ("warnings", "rejected_lines") and value is not None
        )


def _words(name: str, value: Any) -> str:
    from headrace.units import format_bytes

    if isinstance(value, Mapping):
        return ", ".join(
            f"{key} ({_words(key, item)})"
            if isinstance(item, Mapping | list)
            else f"{key} {_words(key, item)}"
            for key, item in value.items()
        )
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    if type(value) is int:
        return format_bytes(value) if name.endswith("_bytes") else f"{value:,}"
    return str(value)
