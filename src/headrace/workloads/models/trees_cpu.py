"""Sums of decision trees on one core. `trees.py` describes the nodes.

Walking one row down a tree is a chain of loads and of branches that cannot be foreseen. So a block of rows takes
each step together, without a branch, and those that have reached a leaf drop out of the list.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit import entry

Values = NDArray[Any]
u8 = np.uint64  # With unsigned indexes, Numba does not look for negative ones.


@entry
def add_trees(
    values: Values,
    columns: int,
    is_packed: bool,
    thresholds: Values,
    words: Values,
    feature_bits: int,
    roots: Values,
    leaves: Values,
    sums: Values,
    walkers: Values,
) -> None:
    """Add each tree's leaf to `sums`, which is (rows, outputs).

    `values` is (rows, columns), flat. `thresholds` and `words` are the nodes, flat, as floats and as integers.
    `walkers` has room for a number for each row: the row in its upper half, and its node in the lower.
    """
    rows, outputs = sums.shape
    bits, one, half, low = u8(feature_bits), u8(1), u8(32), u8(0xFFFFFFFF)
    feature_mask = (one << bits) - one
    reached = walkers[rows:]
    for root in roots:
        for row in range(rows):
            walkers[row] = u8(row) << half | u8(root)
        walking = u8(rows)
        while walking:
            kept = u8(0)
            for number in range(walking):
                walker = walkers[u8(number)]
                own_row, place = walker >> half, (walker & low) << one
                link = u8(words[place + one])
                feature = link & feature_mask
                if is_packed:
                    byte = u8(values[own_row * u8(columns) + (feature >> u8(3))])
                    goes_right = np.float32(byte >> (feature & u8(7)) & one) > thresholds[place]
                else:
                    goes_right = values[own_row * u8(columns) + feature] > thresholds[place]
                reached[own_row] = place
                walkers[kept] = walker + (link >> bits) + u8(goes_right)
                kept += u8(link != 0)
            walking = kept
        for row in range(rows):
            leaf = u8(words[reached[row]])
            for output in range(outputs):
                sums[row, output] += leaves[leaf, output]
