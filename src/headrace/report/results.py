"""A preview of each result file, at a cost that does not grow with it."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.report.blocks import Panel
from headrace.report.folder import Folder, Json
from headrace.report.maps import Allowance, map_preview
from headrace.report.molecular import UNSHOWN, plot_panels
from headrace.report.tables import table_preview
from headrace.units import GiB, MiB

QUICK_ROWS, QUICK_ARRAYS = 1 << 20, Allowance(16 * MiB, chunks=64, layers=8)
THOROUGH_ROWS, THOROUGH_ARRAYS = 1 << 28, Allowance(4 * GiB, chunks=1 << 14, layers=20)


def result_files(folder: Folder) -> Iterator[tuple[Json, Path]]:
    """Each result with its workload. Only a complete run has any."""
    for workload in folder.run["workloads"] if folder.run.get("status") == "complete" else ():
        for name in workload["results"]:
            yield workload, folder.path / Path(name).name


def result_panels(folder: Folder, *, thorough: bool) -> Iterator[Panel]:
    rows, arrays = (THOROUGH_ROWS, THOROUGH_ARRAYS) if thorough else (QUICK_ROWS, QUICK_ARRAYS)
    for workload, path in result_files(folder):
        try:
            if not path.exists():
                yield Panel(path.name, "It is no longer in this folder.")
            elif path.suffix == ".zarr":
                yield map_preview(path, workload["arrays"], arrays)
            elif path.suffix == ".parquet":
                yield from _table_panels(workload, path, rows)
            else:
                yield Panel(path.name, "This kind of result has no preview.")
        except (HeadraceError, OSError, OverflowError, ValueError, pa.ArrowException) as error:
            yield Panel(path.name, f"It cannot be read: {error}")


def _table_panels(workload: Json, path: Path, limit_rows: int) -> Iterator[Panel]:
    drawn = list(plot_panels(workload, path, limit_rows))
    if path.name not in UNSHOWN and not any(plot.replaces_preview for plot, _ in drawn):
        is_main_table = path.name == f"{workload['name']}.parquet"
        yield table_preview(path, workload["chart"] if is_main_table else None, limit_rows)
    yield from (panel for _, panel in drawn)
