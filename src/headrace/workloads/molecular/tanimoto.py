"""Similarity search of a fingerprint library."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from headrace.errors import InputError
from headrace.formats.compounds.fingerprints import Kind
from headrace.outputs import ByKey, Partial, Sum, TopK
from headrace.source import Source
from headrace.workload import Batch, BlockTable, Finished, Input, Plan, Room, Tolerance, Workload
from headrace.workloads.molecular.fingerprints.best_cuda import LEAST_WORKSPACE_BYTES, CudaSearch
from headrace.workloads.molecular.fingerprints.hit_table import AllHits, BestHits, HitTable
from headrace.workloads.molecular.fingerprints.search_cpu import best_rows
from headrace.workloads.molecular.fingerprints.sets import MOST_HITS, Queries, Stored, load_queries
from headrace.workloads.molecular.fingerprints.similar import (
    HitLimit,
    Sample,
    core_bytes_per_second,
    query_constants,
    similar_pairs,
)
from headrace.workloads.molecular.results.room import DISK_COPIES

_HIT_BYTES = 16
_SORTED_HIT_BYTES = 96  # All hits of one query are ranked at once.
_TABLE_HIT_BYTES = 60  # with a name and a SMILES, as Parquet stores them


class Tanimoto(Workload):
    """The compounds most similar to each query by Tanimoto score: the best k, or all from a threshold.

    score = bits set in both / bits set in either, and 0 for two empty fingerprints.

    Result:
        A table with a row for each hit, the best of each query first.

    Raises:
        InputError: The input has no fingerprints, the queries do not match them, or there would be too many
            hits.

    Example:
        >>> result = headrace.run(Tanimoto(queries="queries.zarr", k=5), "library.zarr", "out")
        >>> result.table().column_names
        ['query', 'rank', 'row', 'score']
    """

    tolerance: ClassVar[Tolerance] = Tolerance(absolute=0, relative=0)
    later_columns: ClassVar[tuple[str, ...]] = ("smiles",)

    queries: Path | str
    """A fingerprint store, a SMILES, CSV, SDF or FPS file, or a .npy file of packed uint8 rows."""
    k: Annotated[int, Field(ge=1)] | Literal["all"] = 10
    """The most hits for each query, or `all` for every one that reaches the threshold."""
    threshold: float = Field(0.0, ge=0, le=1)
    """The lowest score that counts as a hit. The run warns if `k` leaves some of them out."""
    variable: str | None = None
    """The array of fingerprints, where it is neither named `fingerprints` nor the only one."""
    fingerprint: str | None = None
    """How to fingerprint SMILES and SDF queries where the store does not record it, such as morgan or maccs."""
    radius: int | None = None
    """The radius of those fingerprints, for morgan and featmorgan."""

    @field_validator("queries")
    @classmethod
    def _local_queries_are_a_path(cls, queries: Path | str) -> Path | str:
        return queries if isinstance(queries, str) and "://" in queries else Path(queries).expanduser()

    def plan(self, source: Source) -> Plan:
        library = Stored.find(source, self.variable)
        library.refuse_if_empty()
        queries = load_queries(self.queries, library, Kind.asked(self.fingerprint, None, self.radius))
        count, row_bytes = queries.fingerprints.shape
        return Plan(
            inputs={"fingerprints": Input(library.fingerprints)},
            split=("row",),
            constants=query_constants(queries.fingerprints),
            context=queries.ids,
            attrs={
                "score": "bits set in both / bits set in either; 0 for two empty fingerprints",
                "order": "score descending, then row ascending",
                "numbering": "query and row from 0, rank from 1",
                "fingerprint": (library.kind | queries.kind).record(),
                "query_count": count,
            },
            compute_scratch=(row_bytes + 7) / row_bytes if row_bytes % 8 else 0.0,
            kernel_scratch=max(1.0, 9 / row_bytes),  # one query's lists take up to 9 bytes a row
            fixed_scratch_bytes=LEAST_WORKSPACE_BYTES,
            core_bytes_per_second=core_bytes_per_second(count, row_bytes),
            finish_in_slices=True,
            revision=2 if queries.is_revised else 1,
            **(
                self._for_all(library, queries) if self.k == "all" else self._for_best(library, count, self.k)
            ),
        )

    def _for_best(self, library: Stored, count: int, asked: int) -> dict[str, Any]:
        rows = library.fingerprints.shape[0]
        k, kept = min(asked, rows), min(self._kept(asked), rows)
        if count * k > MOST_HITS:
            raise InputError(
                f"{count:,} queries with k = {k:,} make {count * k:,} hits, and one search holds {MOST_HITS:,}. "
                f"Lower k to {MOST_HITS // count:,}, split the queries, or give a threshold with k=all."
            )
        return {
            "outputs": {"hits": TopK(kept)},
            "partial_bytes": functools.partial(_partial_bytes, count, kept),
            "finish_scratch_bytes": library.label_bytes * min(count * k, rows),
        }

    def _for_all(self, library: Stored, queries: Queries) -> dict[str, Any]:
        rows, count = library.fingerprints.shape[0], len(queries.fingerprints)
        sample = Sample.of_store(library, queries.fingerprints)
        needs = functools.partial(_room, count, rows, library.label_bytes)
        return {
            "outputs": {"hits": ByKey(Sum())},
            "partial_bytes": functools.partial(sample.partial_bytes, self.threshold, count),
            "check_room": HitLimit(self.name, sample, count * rows, self.threshold, needs),
        }

    def _kept(self, k: int) -> int:
        """One hit more than k shows that a threshold search was cut short."""
        return k + 1 if self.threshold else k

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        if self.k == "all":
            return {"hits": similar_pairs(batch, self.threshold)}
        rows = batch["fingerprints"], batch.region["row"].start
        queries = batch.constants["queries"], batch.constants["query_bits"]
        return {"hits": best_rows(*rows, *queries, self._kept(self.k), self.threshold)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        if self.k == "all":
            return {"hits": similar_pairs(batch, self.threshold)}
        search = CudaSearch(
            batch["fingerprints"], batch.region["row"].start, self._kept(self.k), self.threshold
        )
        return {"hits": search.best(batch.constants["queries"], batch.constants["query_bits"])}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        count = len(plan.constants["query_bits"])
        hits = AllHits(merged["hits"], count) if self.k == "all" else BestHits(merged["hits"], self.k)
        table, found = HitTable(hits, Stored.find(source, self.variable), plan.context), hits.found
        facts, warnings = {"hits": hits.count, "queries_without_hits": int((found == 0).sum())}, []
        if self.k != "all":
            facts["queries_with_k_hits"] = int((found >= self.k).sum())
            cut_short = int((found > self.k).sum())
            if cut_short:
                warnings.append(
                    f"The hits of {cut_short:,} of {len(found):,} queries were cut short: more than k = {self.k:,} "
                    f"compounds score {self.threshold:g} or more. Raise k, or use k=all for every hit."
                )
        return Finished(BlockTable(hits.count, table.blocks), facts, warnings)


def _room(queries: int, rows: int, label_bytes: int, hits: int) -> Room:
    host_bytes = _SORTED_HIT_BYTES * hits // queries + label_bytes * min(hits, rows)
    return Room(host_bytes, 0, hits * (DISK_COPIES * _HIT_BYTES + _TABLE_HIT_BYTES))


def _partial_bytes(queries: int, kept: int, rows: int) -> int:
    return queries * min(kept, rows) * _HIT_BYTES
