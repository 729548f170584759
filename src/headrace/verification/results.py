"""Comparing one workload's stored results with a recomputation of some or all of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
from numpy.typing import NDArray

from headrace.devices.host import usable_cores
from headrace.engine.planning.grid import Coverage, Grid, volume
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.passes import Member
from headrace.engine.planning.step import Step
from headrace.engine.publish import finish
from headrace.engine.resume.markers import Markers
from headrace.engine.sinks.base import Parts, Sides, Sink
from headrace.errors import HeadraceError
from headrace.outputs import Partial
from headrace.source import Source
from headrace.storage.writing.arrow_columns import column_values
from headrace.units import MiB
from headrace.verification.comparison import Errors
from headrace.verification.recompute import recompute
from headrace.workload import Finished

_BOX_BYTES = 8 * MiB
_BOX_SECONDS = 0.5

Columns = dict[str, NDArray[Any]]


class ResultCheck:
    """`seed` picks the `share` of the job that is recomputed. `advance` is called with each share that is done."""

    def __init__(
        self,
        step: Step,
        member: Member,
        source: Source,
        share: float,
        seed: int,
        widen: bool,
        advance: Callable[[float], None],
    ) -> None:
        self._step, self._member, self._source = step, member, source
        self._share, self._widen, self._advance = share, widen, advance
        self._seed = seed
        self._grid = grid = step.layout.grid
        coverage = Coverage(step.work, grid)
        size = min(_BOX_BYTES, member.plan.core_bytes_per_second * _BOX_SECONDS)
        self._box = coverage.efficient(coverage.box_of(size, grid.part), grid.part)
        self.errors: dict[str, Errors] = defaultdict(lambda: Errors(member.workload.tolerance))
        self.recomputed_share = 0.0

    def compare(self, out: Path) -> None:
        """A result that cannot be read is a fault like any other."""
        member = self._member
        try:
            if any(sink.suffix for sink in member.sinks):
                self._compare_boxes(out)
            has_sink_results = any(sink.suffix for sink in member.sinks)
            has_table = member.table and (not has_sink_results or (out / member.table).exists())
            if has_table or member.further_tables:
                self._compare_tables(out, member.table if has_table else None)
        except HeadraceError:
            raise
        except (OSError, ValueError, KeyError, RuntimeError, pa.ArrowException) as error:
            self.errors["the stored result"].first_fault = f"it cannot be read ({error!s:.200})"

    def finished_columns(self) -> Columns:
        return dict(self._finished().columns)

    def _finished(self) -> Finished:
        """The tables of reductions, from the recomputed parts and the run's own partials for the rest."""
        markers, grid = Markers(self._step), self._grid
        chosen = set(_sampled_parts(grid, self._share, self._seed))

        def parts(sink: Sink[Any]) -> Parts:
            for part in range(grid.parts_total):
                if part not in chosen and markers.has(part):
                    yield self._step.sides(part), markers.open_arrays(part, sink)
                    continue
                for sides, outputs in self._recomputed(grid.batches(part, self._box)):
                    yield sides, {name: sink.normalised(name, outputs[name]) for name in sink.outputs}

        return finish(self._step, self._member, self._source, parts)

    def _compare_tables(self, out: Path, main_table: str | None) -> None:
        share_before = self.recomputed_share
        finished = self._finished()
        # The rows and the further tables rest on the same share of the job.
        self.recomputed_share = max(share_before, self.recomputed_share - share_before)
        if main_table:
            self._compare_table(out / main_table, finished.columns, "")
        for name, file in self._member.further_tables.items():
            self._compare_table(out / file, finished.tables[name], f"{name}.")

    def _compare_table(self, path: Path, columns: Mapping[str, Any], prefix: str) -> None:
        table = pyarrow.dataset.dataset(path).to_table()
        for name, expected in columns.items():
            if name in table.column_names or name not in self._member.workload.later_columns:
                self.errors[prefix + name].add(column_values(table[name]), np.asarray(expected))

    def _compare_boxes(self, out: Path) -> None:
        member, boxes = self._member, replace(self._grid, part=self._box)
        destination = self._step.destination(member)
        comparers = [
            sink.comparer(out / member.result(sink), destination) for sink in member.sinks if sink.suffix
        ]
        regions = map(boxes.part_region, _sampled_parts(boxes, self._share, self._seed))
        for sides, outputs in self._recomputed(regions):
            for compare in comparers:
                for name, stored, expected, origin in compare(sides, outputs):
                    self.errors[name].add(stored, expected, origin)

    def _recomputed(self, regions: Iterable[Region]) -> Iterator[tuple[Sides, dict[str, Partial]]]:
        """In order, and only a box for each core at a time."""
        regions, cores = iter(regions), usable_cores()
        with ThreadPoolExecutor(cores, "headrace verify") as threads:
            while group := list(itertools.islice(regions, cores)):
                for region, outputs in zip(group, threads.map(self._recompute, group), strict=True):
                    yield dict(zip(self._member.plan.split, region, strict=True)), outputs
                share = sum(map(volume, group)) / math.prod(self._grid.extent)
                self.recomputed_share += share
                self._advance(share)

    def _recompute(self, region: Region) -> dict[str, Partial]:
        try:
            return recompute(self._member, region, self._source, widen=self._widen)
        except (OSError, ValueError, RuntimeError) as error:
            raise HeadraceError(f"zarr-python cannot read {self._source.location}: {error}") from error


def _sampled_parts(grid: Grid, share: float, seed: int) -> Sequence[int]:
    """Parts in order: the last, where edges go wrong, the first if two are taken, and others at random."""
    total = grid.parts_total
    count = max(round(total * share), 1)
    if count >= total:
        return range(total)
    inner = np.random.default_rng(seed).choice(total - 2, max(count - 2, 0), replace=False) + 1
    return [0, *sorted(inner.tolist()), total - 1][-count:]
