"""The marker that commits a part."""

import itertools
import json
import uuid
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.planning.inputs import Indexes
from headrace.engine.planning.step import Step
from headrace.engine.resume import bundles
from headrace.engine.resume.folder import MARKER_SUFFIX
from headrace.engine.sinks.base import Key, Sides, Sink
from headrace.engine.sinks.spill import SavedArray, SavedPartial, loaded
from headrace.errors import WorkloadError
from headrace.outputs import Partial
from headrace.storage.writing.durable import sync, writing

Stamps = tuple[Indexes, NDArray[np.uint64]]
"""Chunks of one variable, and the stamp that each had when it was read."""


class Markers:
    """A file per finished part of a step. It holds the part's rows and partials, and its inputs' stamps."""

    def __init__(self, step: Step, folder: Path | None = None) -> None:
        self.folder = folder or step.folder / "parts" / step.name
        self._step = step

    def publish(
        self,
        part: int,
        arrays: Mapping[Key, SavedPartial],
        stamps: list[Stamps],
        findings: Mapping[tuple[str, str], int] | None = None,
    ) -> None:
        """`findings` are by a variable's location and their name."""
        entries = {
            f"{member}/{name}/{i}": array if isinstance(array, SavedArray) else np.asarray(array)
            for (member, name), partial in arrays.items()
            for i, array in enumerate(partial)
        }
        for name, array in entries.items():
            if array.dtype.hasobject:
                raise WorkloadError(
                    f"The output {name} holds Python objects. Return numbers or fixed-width text."
                )
        for number, (chunks, values) in enumerate(stamps):
            entries |= {f"chunks/{number}": chunks, f"stamps/{number}": values}
        for number, variable in enumerate(self._step.work.variables):
            if self._step.formats[variable.location].finishes:
                counts = {
                    name: n for (where, name), n in (findings or {}).items() if where == variable.location
                }
                entries[f"findings/{number}"] = np.frombuffer(json.dumps(counts).encode(), np.uint8)
        temporary = self._step.temporaries / uuid.uuid4().hex
        with writing(self.path(part)):
            bundles.write(temporary, entries)
            temporary.replace(self.path(part))
            sync(self.folder)

    def copy_with_stamps(self, part: int, target: Path, stamps: Mapping[int, Stamps]) -> None:
        """Copy a marker, with other stamps for the variables of these numbers."""
        names = bundles.names(self.path(part))
        entries = dict(zip(names, bundles.open_arrays(self.path(part), names), strict=True))
        for number, (chunks, values) in stamps.items():
            entries |= {f"chunks/{number}": chunks, f"stamps/{number}": values}
        bundles.write(target, entries)

    def finished(self, known: Container[int] = ()) -> set[int]:
        """The parts that have a marker. Those in `known` are not checked again."""
        parts = (int(path.stem) for path in self.folder.glob(f"*{MARKER_SUFFIX}") if path.stem.isdecimal())
        return {part for part in parts if part in known or self.has(part)}

    def has(self, part: int) -> bool:
        """A marker that the disk has damaged counts as absent, so its part is done again."""
        return bundles.is_sound(self.path(part))

    def arrays(self, part: int, sink: Sink[Any]) -> dict[str, Partial]:
        """What the marker holds of each of a sink's outputs."""
        return {name: loaded(partial) for name, partial in self.open_arrays(part, sink).items()}

    def open_arrays(self, part: int, sink: Sink[Any]) -> dict[str, SavedPartial]:
        """Like `arrays`, but large ones stay on disk."""
        counts = {name: sink.array_count(name) for name in sink.outputs if sink.array_count(name)}
        names = [f"{sink.member}/{name}/{i}" for name, count in counts.items() for i in range(count)]
        saved = iter(bundles.open_arrays(self.path(part), names))
        return {name: tuple(itertools.islice(saved, count)) for name, count in counts.items()}

    def all_parts(self, sink: Sink[Any]) -> Iterator[tuple[Sides, dict[str, SavedPartial]]]:
        for part in range(self._step.layout.grid.parts_total):
            yield self._step.sides(part), self.open_arrays(part, sink)

    def stamps(self, part: int, variable: int) -> Stamps:
        chunks, stamps = bundles.read(self.path(part), [f"chunks/{variable}", f"stamps/{variable}"])
        return chunks, stamps

    def findings(self, variable: int) -> Counter[str]:
        """What was counted in all parts, for a variable whose reader finishes its chunks."""
        total: Counter[str] = Counter()
        for part in range(self._step.layout.grid.parts_total):
            (counts,) = bundles.read(self.path(part), [f"findings/{variable}"])
            total.update(json.loads(counts.tobytes()))
        return total

    def path(self, part: int) -> Path:
        return self.folder / f"{part}{MARKER_SUFFIX}"
