"""The stores of an `each` run, side by side. The page stays small however many there are."""

import base64
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.report.blocks import UNKNOWN, Column, Panel, Table, as_text, counted, known, packed, tabulate
from headrace.report.folder import Folder, Json
from headrace.report.maps import Allowance, map_preview
from headrace.report.molecular import UNSHOWN, plots_of
from headrace.report.tables import cell_text, extremes, is_number
from headrace.storage.writing.arrow_columns import column_values
from headrace.units import MiB, format_bytes, format_seconds

_MOST_STORES = 500
_POINTS = 80_000
"""In all lines of the page together."""
_MOST_ROWS, _MOST_ROWS_OF_A_STORE, _MOST_COLUMNS = 500, 10, 12
_MOST_MAPS, _MAP_SIDE_PIXELS = 24, 256
_MAP_PIXELS = 300_000
"""In all maps of the page together."""
_MAP_ALLOWANCE = Allowance(8 * MiB, chunks=16, layers=1)
_MOST_PLOTS, _PLOT_ROWS = 8, 1 << 20
_QUANTILES = (0.05, 0.5, 0.95)


def store_panels(card: Json) -> Iterator[Panel]:
    """A row for each store, those that failed first."""
    stores = sorted(card.get("stores") or [], key=lambda store: store["status"] != "failed")
    if not stores:
        return
    columns: list[Column] = [
        ("Store", lambda store: store["name"]),
        ("Status", _status),
        ("Input", lambda store: known(format_bytes, store.get("input_bytes") or None)),
        ("Time", lambda store: known(format_seconds, store.get("seconds") or None)),
        *_fact_columns(stores),
        ("Error", lambda store: f"{store.get('error', ''):.500}"),
    ]
    caption = "A few stores are under way at once, so their times overlap."
    if len(stores) > _MOST_STORES:
        caption += f" These are the first {_MOST_STORES} of {len(stores):,}; `run.json` has them all."
    table = tabulate(stores[:_MOST_STORES], columns, ["Status", "Error"])
    yield Panel(counted(len(stores), "store"), caption, table=table, wide=True)


def _status(store: Json) -> str:
    is_resumed = store["status"] == "complete" and store["parts_resumed"] == store["parts_total"]
    return "done earlier" if is_resumed else str(store["status"])


def _fact_columns(stores: Sequence[Json]) -> list[Column]:
    """The single values that workloads found, such as `nan_frames`, where any store has one other than 0."""

    def column(workload: str, name: str) -> Column:
        def cell(store: Json) -> str:
            value = store.get("facts", {}).get(workload, {}).get(name)
            return (
                UNKNOWN
                if value is None
                else f"{value:.6g}"
                if isinstance(value, float)
                else f"{as_text(value):.40}"
            )

        return f"{workload}: {name}", cell

    found = {
        (workload, name): None
        for store in stores
        for workload, facts in store.get("facts", {}).items()
        for name, value in facts.items()
        if value and not isinstance(value, list | dict)
    }
    return [column(*key) for key in list(found)[:_MOST_COLUMNS]]


def joined_results(card: Json) -> list[tuple[Json, str]]:
    """Each result's workload and name. A run in which some stores failed has those of the others."""
    if card["status"] != "complete" and not card.get("joined"):
        return []
    return [(workload, name) for workload in card["workloads"] for name in workload["results"]]


def side_by_side_panels(folder: Folder) -> Iterator[Panel]:
    results = joined_results(folder.run)
    line_count = sum(bool(workload["chart"]) for workload in folder.run["workloads"])
    map_count = sum(name.endswith(".zarr") for _, name in results)
    for workload, name in results:
        stores = [store for store in folder.run["stores"] if name in store.get("results", ())]
        try:
            if stores and name.endswith(".parquet"):
                chart = workload["chart"] if name == f"{workload['name']}.parquet" else None
                drawn = list(_plot_panels(folder.path / Path(name).name, stores, workload))
                if chart or not (drawn or name in UNSHOWN):
                    yield from _table_panels(folder.path / Path(name).name, stores, chart, line_count)
                yield from drawn
            elif stores and name.endswith(".zarr"):
                yield _maps(folder.path, name, stores, workload["arrays"], map_count)
        except (HeadraceError, OSError, OverflowError, ValueError, pa.ArrowException) as error:
            yield Panel(name, f"It cannot be read: {error}")


def _plot_panels(path: Path, stores: list[Json], workload: Json) -> Iterator[Panel]:
    """A workload's own plots. Single lines are laid over one another, and other plots are chosen from a menu."""
    files, shown = sorted(path.glob("*.parquet")) if path.is_dir() else [path], stores[:_MOST_PLOTS]
    counts = [store["rows"][path.name] for store in shown]
    for plot in plots_of(workload, path.name):
        columns = plot.columns(pq.read_schema(next(iter(files), path)))
        tables = _by_store(files, columns, counts, plot.first_rows or _PLOT_ROWS) if columns else ()
        drawings = {
            store["name"]: plot.draw(table, workload["params"])
            for store, table in zip(shown, tables, strict=False)
            if len(table)
        }
        charts = {name: drawing.chart for name, drawing in drawings.items() if drawing}
        if not charts:
            continue
        caption = f"From `{path.name}`."
        if len(shown) < len(stores):
            caption += f" These are the first {len(shown)} of {len(stores):,} stores."
        if max(counts) > _PLOT_ROWS and not plot.first_rows:
            caption += f" Each shows its first {_PLOT_ROWS:,} rows; `headrace report` on a store's folder draws more."
        first = next(iter(charts.values()))
        if all(chart["kind"] == "profile" and len(chart["lines"]) == 1 for chart in charts.values()):
            lines = [chart["lines"][0] | {"name": name} for name, chart in charts.items()]
            yield Panel(plot.title, caption, first | {"lines": lines})
        else:
            menu = {"kind": "choice", "names": list(charts), "charts": list(charts.values())}
            yield Panel(plot.title, caption, menu, wide=first["kind"] == "structures")


def _table_panels(path: Path, stores: list[Json], chart: Json | None, line_count: int) -> Iterator[Panel]:
    files = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    schema, shown = pq.read_schema(next(iter(files), path)), stores[:_MOST_STORES]
    counts = [store["rows"][path.name] for store in shown]
    caption = f"{counted(sum(store['rows'][path.name] for store in stores), 'row')} of {counted(len(stores), 'store')}."
    if len(shown) < len(stores):
        caption += f" The first {len(shown)} stores are shown."
    if not (chart and all(is_number(schema, chart[axis]) for axis in "xy")):
        yield _first_rows(path.name, caption, files, schema, counts)
        return
    lines, spreads = [], []
    bucket_count = min(_POINTS // (2 * len(shown) * line_count), 1000) or 1
    for store, rows in zip(shown, _by_store(files, [chart["x"], chart["y"]], counts), strict=True):
        x, y = (_numbers(rows[chart[axis]]) for axis in "xy")
        kept = extremes(y, math.ceil(len(y) / bucket_count))
        lines.append({"name": store["name"], "x": packed(x[kept]), "y": packed(y[kept], "<f4")})
        finite = y[np.isfinite(y)]
        spreads.append(np.quantile(finite, _QUANTILES) if len(finite) else np.full(len(_QUANTILES), np.nan))
    if max(counts) > 2 * bucket_count:
        caption += " A long line keeps the lowest and the highest value of each stretch."
    yield Panel(path.name, caption, chart | {"kind": "lines", "lines": lines})
    low, middle, high = map(packed, np.transpose(spreads))
    spread = {"names": [line["name"] for line in lines], "low": low, "middle": middle, "high": high}
    caption = "The median of each store's rows, and the range that holds nine in ten of them."
    yield Panel(f"{path.name}: {chart['y']} of each store", caption, chart | spread | {"kind": "spread"})


def _numbers(column: Any) -> NDArray[np.float64]:
    return np.asarray(column_values(column), np.float64)


def _by_store(
    files: list[Path], names: list[str], counts: Sequence[int], most_rows: float = math.inf
) -> Iterator[Any]:
    """These columns of each store's rows in turn, or of only its first rows."""
    names = list(dict.fromkeys(names))
    batches = (
        batch
        for file in files
        for batch in pq.ParquetFile(file).iter_batches(columns=names, use_threads=False)
    )
    batch = next(batches, None)
    schema = (
        batch.schema if batch is not None else pa.schema([pq.read_schema(files[0]).field(n) for n in names])
    )
    for count in counts:
        pieces, taken = [], 0
        while taken < count:
            if batch is None:
                raise ValueError("it has fewer rows than the run wrote")
            piece, batch = batch.slice(0, count - taken), batch.slice(min(count - taken, len(batch)))
            if taken < most_rows:
                pieces.append(piece.slice(0, int(min(most_rows - taken, len(piece)))))
            taken += len(piece)
            batch = batch if len(batch) else next(batches, None)
        yield pa.Table.from_batches(pieces, schema)


def _first_rows(name: str, caption: str, files: list[Path], schema: Any, counts: list[int]) -> Panel:
    headers, most_rows = schema.names[:_MOST_COLUMNS], min(_MOST_ROWS // len(counts), _MOST_ROWS_OF_A_STORE)
    rows: list[Sequence[str]] = []
    for table in _by_store(files, headers, counts, most_rows):
        rows += zip(*([cell_text(value) for value in table[header]] for header in headers), strict=True)
    if max(counts) > most_rows:
        caption += f" Each store shows its first {counted(most_rows, 'row')}."
    if len(headers) < len(schema):
        caption += f" These are {len(headers)} of {len(schema)} columns."
    text = [place for place, header in enumerate(headers) if not is_number(schema, header)]
    return Panel(name, caption, table=Table(headers, rows, text), wide=True)


def _maps(out: Path, name: str, stores: list[Json], arrays: Sequence[str], map_count: int) -> Panel:
    shown, layers = stores[:_MOST_MAPS], []
    side_pixels = min(math.isqrt(_MAP_PIXELS // (len(shown) * map_count)), _MAP_SIDE_PIXELS)
    for store in shown:
        chart = map_preview(out / store["folder"] / name, arrays[:1], _MAP_ALLOWANCE).chart
        if chart:
            layers.append(_thumbnail(store["name"], chart["layers"][0], side_pixels))
    caption = f"The first {len(shown)} of {len(stores):,} stores. " if len(shown) < len(stores) else ""
    caption += "Of a large array only the middle is drawn. `headrace report` on a store's folder draws more."
    return Panel(name, caption, {"kind": "maps", "layers": layers} if layers else None, wide=True)


def _thumbnail(name: str, layer: Json, side_pixels: int) -> Json:
    """The layer with few pixels, north up."""
    x = np.frombuffer(base64.b64decode(layer["x"]["values"]))
    values = np.frombuffer(base64.b64decode(layer["values"]), "<f4").reshape(-1, len(x))
    if layer["y"] and not layer["y"]["positions"]:
        y = np.frombuffer(base64.b64decode(layer["y"]["values"]))
        values = values[::-1] if y[0] < y[-1] else values
    step = math.ceil(max(values.shape) / side_pixels)
    values = values[::step, ::step]
    title = (
        layer["name"] if layer["name"].startswith(layer["title"]) else f"{layer['name']}: {layer['title']}"
    )
    return {"name": name, "title": title, "width": values.shape[1], "values": packed(values, "<f4")}
