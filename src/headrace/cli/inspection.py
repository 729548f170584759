"""The command that says what a store holds."""

import math
from typing import TYPE_CHECKING, Any

from headrace.cli.flags import Json, Source, Store, Topology, parse_source
from headrace.errors import InputError
from headrace.units import KiB, format_bytes

if TYPE_CHECKING:
    from headrace.source import Variable
    from headrace.storage.group import Group

SMALL_CHUNK_BYTES = 64 * KiB
MANY_CHUNKS = 10_000
_ROUTES = {"device": "on a GPU or on the host", "host": "on the host"}


def inspect(store: Store, source: Source = None, topology: Topology = None, as_json: Json = False) -> None:
    """List the arrays of a store or of files, their chunks and codecs, and how each is read."""
    from headrace.cli.terminal import print_columns, print_json
    from headrace.job import open_named_source

    opened = open_named_source(store, parse_source(source, topology))
    arrays = [_describe(opened, name) for name in opened.names()]
    files = [str(file) for file in opened.files]
    if as_json:
        print_json({"store": opened.location, "files": files, "arrays": arrays})
        return
    counts = [_counted(len(files), "file")] if files else []
    counts.append(_counted(len(arrays), "array"))
    size = format_bytes(sum(array.get("decoded_bytes", 0) for array in arrays))
    print(f"{opened.location}: {', '.join(counts)}, {size} decoded")
    for array in arrays:
        print(f"\n{array['name']}")
        print_columns(_rows(array), indent="  ")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _describe(source: "Group", name: str) -> dict[str, Any]:
    try:
        variable = source.variable(name)
    except InputError as error:
        return {"name": name, "error": str(error)}
    units, packing = variable.attrs.get("units", variable.attrs.get("unit")), variable.packing
    return {
        "name": name,
        "dims": list(variable.dims),
        "shape": list(variable.shape),
        "dtype": "text" if variable.dtype.kind in "OTUS" else str(variable.dtype),
        "units": None if units is None else str(units),
        "packing": {
            "scale": packing.scale,
            "offset": packing.offset,
            "missing": list(map(str, packing.missing)),
        },
        "decoded_bytes": math.prod(variable.shape) * variable.dtype.itemsize,
        "chunks": list(variable.chunks),
        "chunk_bytes": math.prod(variable.chunks) * variable.dtype.itemsize,
        "chunks_total": math.prod(
            -(-n // size) for n, size in zip(variable.shape, variable.chunks, strict=True)
        ),
        **(_reading(variable) if variable.dtype.kind in "biufc" else {}),
    }


def _reading(variable: "Variable") -> dict[str, Any]:
    from headrace.storage.opening import open_reader

    try:
        reader = open_reader(variable.whole)
    except InputError as error:
        return {"error": str(error)}
    form = reader.format
    reader.close()
    return {
        "shards": form.shards and list(form.shards),
        "codecs": list(form.codecs),
        "checksummed": form.checksummed,
        "route": form.route(on_device=True),
        "route_reason": form.reason,
        "finishing": form.finishes,
    }


def _rows(array: dict[str, Any]) -> list[tuple[str, str]]:
    rows = {}
    if "shape" in array:
        sizes = ", ".join(f"{dim}: {size:,}" for dim, size in zip(array["dims"], array["shape"], strict=True))
        rows = {
            "shape": f"({sizes}) {array['dtype']}, {format_bytes(array['decoded_bytes'])}",
            "units": array["units"],
            "packing": _packing(**array["packing"]),
            "chunks": f"{tuple(array['chunks'])}, {array['chunks_total']:,} of {format_bytes(array['chunk_bytes'])}",
            "shards": array.get("shards") and str(tuple(array["shards"])),
        }
    if "route" in array:
        route = _ROUTES.get(array["route"], f"by {array['route']}")
        rows["codecs"] = " > ".join(array["codecs"]) or "none"
        rows["decoded"] = f"{route}: {array['route_reason']}" if array["route_reason"] else route
        rows["then"] = array["finishing"]
        if array["chunk_bytes"] < SMALL_CHUNK_BYTES and array["chunks_total"] > MANY_CHUNKS:
            rows["note"] = (
                "Chunks this small are slow to read. `headrace rechunk` makes a copy with larger ones."
            )
    rows["unreadable"] = array.get("error")
    return [(name, text) for name, text in rows.items() if text]


def _packing(scale: float, offset: float, missing: list[str]) -> str:
    words = []
    if missing:
        words.append(f"missing {', '.join(missing)}")
    if scale != 1:
        words.append(f"scale {scale:g}")
    if offset != 0:
        words.append(f"offset {offset:g}")
    return "; ".join(words)
