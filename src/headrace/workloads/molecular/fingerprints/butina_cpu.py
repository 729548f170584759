"""Butina's clusters from the pairs of neighbours, in time that grows as they do."""

import numpy as np
from numpy.typing import NDArray

from headrace.jit import entry

Integers = NDArray[np.int64]


@entry
def list_neighbours(a: Integers, b: Integers, next_places: Integers, neighbours: NDArray[np.int32]) -> None:
    """Add each pair to the lists of both its compounds."""
    for pair in range(len(a)):
        neighbours[next_places[a[pair]]], neighbours[next_places[b[pair]]] = b[pair], a[pair]
        next_places[a[pair]] += 1
        next_places[b[pair]] += 1


@entry
def assign(
    order: Integers,
    starts: Integers,
    neighbours: NDArray[np.int32],
    clusters: Integers,
    is_center: NDArray[np.bool_],
) -> None:
    """Each compound that is still free when its turn comes takes its free neighbours. `clusters` comes in as -1."""
    formed = 0
    for center in order:
        if clusters[center] < 0:
            clusters[center], is_center[center] = formed, True
            for place in range(starts[center], starts[center + 1]):
                if clusters[neighbours[place]] < 0:
                    clusters[neighbours[place]] = formed
            formed += 1
