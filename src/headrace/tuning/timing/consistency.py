"""Comparing a trial's output with that of an earlier trial that computed the same region."""

import filecmp
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from headrace.engine.planning.grid import Box
from headrace.engine.planning.passes import Member
from headrace.engine.resume.markers import Markers
from headrace.storage.writing.durable import writing
from headrace.storage.writing.tiles import object_path
from headrace.tuning.timing.sample import Sample
from headrace.verification.comparison import Errors

_EXCERPTS_PER_TIMING = 2

_Pair = tuple[str, NDArray[Any], NDArray[Any]]
"""An output's name, its values now, and its values at first."""


class MismatchError(Exception):
    """A trial's output differs from the first one's."""


class Reference:
    """The first trial's outputs. They stay on disk, so that they take nothing of the memory budget."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._step = sample, sample.step
        self._folder = sample.step.folder / "reference"
        self._now, self._first = Markers(sample.step), Markers(sample.step, self._folder)

    def check(self, excerpts: Sequence[int]) -> None:
        comparable = [excerpt for excerpt in excerpts if self._sample.is_comparable(excerpt)]
        witnesses_first = sorted(comparable, key=lambda excerpt: excerpt not in self._sample.witnesses)
        for excerpt in witnesses_first[:_EXCERPTS_PER_TIMING]:
            _keep(self._now.path(excerpt), self._first.path(excerpt))
            for member in self._step.work.members:
                for name, now, first in (*self._in_marker(excerpt, member), *self._in_store(excerpt, member)):
                    errors = Errors(member.workload.tolerance)
                    errors.add(now, first)
                    if not errors.ok:
                        raise MismatchError(
                            f"{name!r} of {member.name} differs from the first trial's: {errors.first_fault}."
                        )

    def _in_marker(self, excerpt: int, member: Member) -> Iterator[_Pair]:
        for sink in member.sinks:
            now, first = self._now.arrays(excerpt, sink), self._first.arrays(excerpt, sink)
            for name in now:
                pairs = zip(sink.comparable(name, now[name]), sink.comparable(name, first[name]), strict=True)
                yield from ((name, *pair) for pair in pairs)

    def _in_store(self, excerpt: int, member: Member) -> Iterator[_Pair]:
        """The excerpt's first and last object. They are decoded only if their bytes differ."""
        for name, array in self._step.destination(member).arrays.items():
            folders = self._step.store(member.name) / name, self._folder / member.name / name
            places = [place for place, _ in array.objects(self._step.sides(excerpt))]
            for place in {places[0], places[-1]}:
                now, first = (object_path(folder, place) for folder in folders)
                _keep(folders[0] / "zarr.json", folders[1] / "zarr.json")
                _keep(now, first)
                if not filecmp.cmp(now, first, shallow=False):
                    cuts = tuple(
                        slice(i * n, (i + 1) * n) for i, n in zip(place, array.object_shape, strict=True)
                    )
                    a, b = (np.asarray(zarr.open_array(folder, mode="r")[cuts]) for folder in folders)
                    yield name, a, b


class FirstOutputs:
    """All that the first value of `vary` gave for some excerpts, to measure how far other values lie from it."""

    def __init__(self, sample: Sample, batch: Box) -> None:
        self._sample, self._step, self._batch = sample, sample.step, batch
        self._folder = sample.step.folder / "first value"
        self._markers = Markers(sample.step, self._folder)
        self._kept: set[int] = set()

    def keep(self, excerpts: Sequence[int]) -> None:
        for excerpt in excerpts:
            _keep(Markers(self._step).path(excerpt), self._markers.path(excerpt))
        for member in self._step.layout.arrays:
            with writing(self._folder):
                shutil.copytree(self._step.store(member), self._folder / member, dirs_exist_ok=True)
        self._kept.update(excerpts)

    def largest_error(self, sample: Sample, batch: Box, excerpts: Sequence[int]) -> float | None:
        """Over the excerpts that `sample` has just computed. None if its outputs do not match the first's."""
        if sample.grid != self._sample.grid or _output_names(sample) != _output_names(self._sample):
            return None
        largest = 0.0
        for excerpt in self._kept.intersection(excerpts):
            if batch != self._batch and not sample.is_comparable(excerpt):
                continue
            for member, first_member in zip(sample.step.work.members, self._step.work.members, strict=True):
                for now, first in self._pairs(sample, excerpt, member, first_member):
                    if now.shape != first.shape:
                        return None
                    largest = max(largest, largest_difference(now, first))
        return largest

    def _pairs(
        self, sample: Sample, excerpt: int, member: Member, first_member: Member
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for sink, first_sink in zip(member.sinks, first_member.sinks, strict=True):
            now, first = Markers(sample.step).arrays(excerpt, sink), self._markers.arrays(excerpt, first_sink)
            for name in now:
                yield from zip(
                    sink.comparable(name, now[name]), sink.comparable(name, first[name]), strict=True
                )
        for name, array in self._step.layout.arrays.get(member.name, {}).items():
            folders = sample.step.store(member.name) / name, self._folder / member.name / name
            stored, first_stored = (zarr.open_array(folder, mode="r") for folder in folders)
            for region in self._sample.grid.batches(excerpt, self._batch):
                sides = dict(zip(self._step.work.split, region, strict=True))
                cuts = tuple(sides.get(dim, slice(None)) for dim in array.dims)
                yield np.asarray(stored[cuts]), np.asarray(first_stored[cuts])


def largest_difference(now: NDArray[Any], first: NDArray[Any]) -> float:
    """Infinite where one side alone is NaN or infinite, or where text differs."""
    differs = np.atleast_1d((now != first) & ((now == now) | (first == first)))
    if not differs.any():
        return 0.0
    if now.dtype.kind not in "biufc" or first.dtype.kind not in "biufc":
        return math.inf
    wide = np.result_type(now, first, np.float64)
    gaps = np.abs(np.atleast_1d(now)[differs].astype(wide) - np.atleast_1d(first)[differs])
    return float(gaps.max()) if np.isfinite(gaps).all() else math.inf


def _output_names(sample: Sample) -> list[list[str]]:
    return [list(sink.outputs) for sink in sample.step.work.sinks]


def _keep(now: Path, first: Path) -> None:
    if not first.exists():
        with writing(first):
            first.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(now, first)
