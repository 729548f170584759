"""Clusters of similar compounds, by Butina's method (1999)."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from headrace.errors import InputError
from headrace.outputs import ByKey, Partial
from headrace.source import Source
from headrace.units import GiB, format_bytes
from headrace.workload import Batch, Finished, Input, Plan, Room, Tolerance, Workload
from headrace.workloads.molecular.fingerprints.best_cuda import LEAST_WORKSPACE_BYTES
from headrace.workloads.molecular.fingerprints.butina_cpu import (
    assign,
    list_neighbours,
)
from headrace.workloads.molecular.fingerprints.hit_table import held_labels
from headrace.workloads.molecular.fingerprints.sets import MOST_HITS, Stored
from headrace.workloads.molecular.fingerprints.similar import (
    ROW_KEY_BITS,
    HitLimit,
    Sample,
    core_bytes_per_second,
    query_constants,
    similar_pairs,
)
from headrace.workloads.molecular.results.room import DISK_COPIES

_MOST_LIBRARY_BYTES = 4 * GiB
_PAIR_BYTES = 8
_COMPOUND_BYTES = 64
_DIGEST_ROWS = 256
_BLOCK_PAIRS = 1 << 18


class Butina(Workload):
    """Butina clusters of a library, by Tanimoto distance.

    Compounds take turns in the order of their number of neighbours, the later row first on a tie. One that is
    still free becomes a centre and takes its free neighbours. That is RDKit's `ClusterData` without reordering.
    Only the pairs of neighbours are kept.

    Result:
        A table with each compound's `cluster`, from 0 as they were formed, and `is_center`. `butina.sizes` has
        each cluster's `center` row, `size` and `share`, and the centre's name and SMILES.

    Raises:
        InputError: The input has no fingerprints, or their neighbours would not fit the budget.

    Example:
        >>> headrace.run(Butina(cutoff=0.7), "library.zarr", "out").table().column_names
        ['row', 'cluster', 'is_center']
    """

    tolerance: ClassVar[Tolerance] = Tolerance(absolute=0, relative=0)

    cutoff: float = Field(0.35, ge=0, le=1)
    """Compounds are neighbours if 1 minus their Tanimoto score is at most this."""
    variable: str | None = None
    """The array of fingerprints, where it is neither named `fingerprints` nor the only one."""

    def plan(self, source: Source) -> Plan:
        library = Stored.find(source, self.variable)
        library.refuse_if_empty()
        rows, row_bytes = library.fingerprints.shape
        most_rows = min(_MOST_LIBRARY_BYTES // row_bytes, MOST_HITS)
        if rows > most_rows:
            raise InputError(
                f"butina compares every compound with every other, and takes at most {most_rows:,} of this width. "
                f"These {rows:,} take {format_bytes(rows * row_bytes)}. Cluster a part of the library."
            )
        fingerprints, threshold = source.read(library.fingerprints), least_score(self.cutoff)
        sample, needs = (
            Sample.within(fingerprints),
            functools.partial(_room, rows, row_bytes, library.label_bytes),
        )
        return Plan(
            inputs={"fingerprints": Input(library.fingerprints)},
            split=("row",),
            outputs={"neighbours": ByKey()},
            constants=query_constants(fingerprints),
            context=(threshold, _running_digests(fingerprints)),
            attrs={
                "distance": "1 - bits set in both / bits set in either; 1 for two empty fingerprints",
                "method": "Butina, without reordering; the later row wins a tie",
                "fingerprint": library.kind.record(),
            },
            tables=("sizes",),
            compute_scratch=(row_bytes + 7) / row_bytes if row_bytes % 8 else 0.0,
            fixed_scratch_bytes=LEAST_WORKSPACE_BYTES,
            core_bytes_per_second=core_bytes_per_second(rows // 2, row_bytes),
            partial_bytes=functools.partial(sample.partial_bytes, threshold, rows),
            finish_in_slices=True,
            check_room=HitLimit(self.name, sample, math.comb(rows, 2), threshold, needs, is_a_distance=True),
        )

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """A row meets only those before it, so new compounds leave the old parts as they are."""
        (threshold, digests), stop = plan.context, region["row"].stop
        rest = plan.constants["queries"][stop - stop % _DIGEST_ROWS : stop]
        return {"compounds": (digests[stop // _DIGEST_ROWS], rest), "threshold": threshold}

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        return {"neighbours": similar_pairs(batch, batch.context[0], earlier_only=True)[:1]}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        library, rows = Stored.find(source, self.variable), np.arange(len(plan.constants["query_bits"]))
        clusters, is_center = _clusters(merged["neighbours"][0], len(rows))
        centers, sizes = rows[is_center][np.argsort(clusters[is_center])], np.bincount(clusters)
        columns: dict[str, NDArray[Any]] = {"row": rows}
        table = {"cluster": clusters[centers], "center": centers, "size": sizes, "share": sizes / len(rows)}
        arrays = library.labels()
        if "id" in arrays:
            columns["id"] = held_labels(library, arrays["id"], rows)
            table["id"] = columns["id"][centers]
        if "smiles" in arrays:
            table["smiles"] = held_labels(library, arrays["smiles"], rows[is_center])[
                np.argsort(clusters[is_center])
            ]
        facts = {
            "clusters": len(sizes),
            "singletons": int((sizes == 1).sum()),
            "pairs": len(merged["neighbours"][0]),
        }
        return Finished(
            columns | {"cluster": clusters, "is_center": is_center}, facts, tables={"sizes": table}
        )


def least_score(cutoff: float) -> float:
    """The lowest float whose distance, 1 - score as it is rounded, is at most the cutoff."""
    too_low, enough = 0.0, 1.0
    if cutoff >= 1:
        return 0.0
    while too_low < (too_low + enough) / 2 < enough:
        middle = (too_low + enough) / 2
        too_low, enough = (too_low, middle) if 1 - middle <= cutoff else (middle, enough)
    return enough


def _running_digests(fingerprints: NDArray[np.uint8]) -> list[str]:
    """Of no rows, of the first `_DIGEST_ROWS`, of twice as many, and so on."""
    running, digests = hashlib.sha256(), []
    for start in range(0, len(fingerprints) + 1, _DIGEST_ROWS):
        digests.append(running.hexdigest())
        running.update(fingerprints[start : start + _DIGEST_ROWS].tobytes())
    return digests


def _clusters(keys: NDArray[np.int64], count: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """`keys` may lie on disk."""

    def pairs() -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        for start in range(0, len(keys), _BLOCK_PAIRS):
            block = keys[start : start + _BLOCK_PAIRS]
            yield block >> ROW_KEY_BITS, block & ((1 << ROW_KEY_BITS) - 1)

    degrees = np.zeros(count, np.int64)
    for pair in pairs():
        np.add.at(degrees, np.concatenate(pair), 1)
    starts, neighbours = np.append(0, degrees.cumsum()), np.empty(2 * len(keys), np.int32)
    next_places = starts.copy()
    for a, b in pairs():
        list_neighbours(a, b, next_places, neighbours)
    clusters, is_center = np.full(count, -1), np.zeros(count, bool)
    assign(np.argsort(degrees, kind="stable")[::-1].copy(), starts, neighbours, clusters, is_center)
    return clusters, is_center


def _room(rows: int, row_bytes: int, label_bytes: int, pairs: int) -> Room:
    host_bytes = _PAIR_BYTES * pairs + rows * (row_bytes + _COMPOUND_BYTES + 2 * label_bytes)
    return Room(host_bytes, rows * row_bytes, DISK_COPIES * _PAIR_BYTES * pairs)
