"""Finding out that a map is empty because an input is, by a look at its chunks after the run.

The look ends at the first value that counts, which for most stores lies in the first chunk that it reads.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Source
from headrace.units import MiB
from headrace.workload import Input

MOST_BYTES = 256 * MiB
MOST_CHUNKS = 2048
LARGEST_CHUNK_BYTES = 64 * MiB
"""An array with larger chunks is not looked at, since this look lies outside the memory budget."""
GLANCE_VALUES = 1 << 12
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Absence:
    """No value counted in the chunks that were read."""

    chunks_read: int
    chunks_total: int

    @property
    def where(self) -> str:
        """The end of a sentence that says that something was not found."""
        if self.chunks_read == self.chunks_total:
            return "anywhere, so the results are empty"
        return (
            f"in {self.chunks_read:,} of its {self.chunks_total:,} chunks, spread over the array, "
            "so the results are empty or nearly so"
        )


def search(source: Source, wanted: Input, counts: Callable[[NDArray[Any]], bool]) -> Absence | None:
    """Look for stored values of which `counts` is true. None if there are some, or if it cannot look."""
    variable = wanted.variable
    chunk_bytes = math.prod(map(min, variable.chunks, variable.shape)) * variable.dtype.itemsize
    if chunk_bytes > LARGEST_CHUNK_BYTES or variable.derived_from:
        return None
    grid = [
        1 if isinstance(wanted.select.get(dim), int) else -(-size // chunk)
        for dim, size, chunk in zip(variable.dims, variable.shape, variable.chunks, strict=True)
    ]
    total = math.prod(grid)
    count = min(total, MOST_CHUNKS, MOST_BYTES // chunk_bytes)
    for number, place in enumerate(_spread_out(grid, count)):
        region = _region(wanted, place)
        # Copying a whole chunk takes longer than decoding it, so a few of its values come first.
        if number == 0 and counts(source.read(variable, _thinned(region))):
            return None
        if counts(source.read(variable, region)):
            return None
    return Absence(count, total)


def empty_inputs(source: Source, *inputs: Input) -> list[str]:
    """A warning for each input whose values are all missing."""
    warnings = []
    for wanted in inputs:
        packing, dtype = wanted.variable.packing, wanted.variable.dtype
        if dtype.kind != "f" and not packing.missing:
            continue

        def has_valid_value(stored: NDArray[Any], packing: Any = packing) -> bool:
            return not np.isnan(packing.decode(stored, np.float32)).all()

        with np.errstate(over="ignore"):
            absence = search(source, wanted, has_valid_value)
        if absence:
            warnings.append(
                f"{wanted.variable.name!r} has no valid value {absence.where}. "
                "Check that it was written, and what it declares as missing."
            )
    return warnings


def _spread_out(grid: list[int], count: int) -> Iterator[list[int]]:
    """Distinct places on a grid of chunks, from its middle, each far from those before it."""
    total = math.prod(grid)
    step = max(1, int(total * _GOLDEN_SHARE))
    while math.gcd(step, total) != 1:
        step += 1
    middle = int(np.ravel_multi_index([length // 2 for length in grid], grid)) if grid else 0
    for number in range(count):
        yield [int(index) for index in np.unravel_index((middle + number * step) % total, grid)]


def _region(wanted: Input, place: list[int]) -> Region:
    variable, sides = wanted.variable, []
    for dim, size, chunk, index in zip(variable.dims, variable.shape, variable.chunks, place, strict=True):
        chosen = wanted.select.get(dim)
        if isinstance(chosen, int):
            sides.append(slice(chosen, chosen + 1))
        else:
            sides.append(slice(index * chunk, min((index + 1) * chunk, size)))
    return tuple(sides)


def _thinned(region: Region) -> Region:
    along_each = GLANCE_VALUES ** (1 / max(1, len(region)))
    return tuple(
        slice(side.start, side.stop, math.ceil((side.stop - side.start) / along_each)) for side in region
    )
