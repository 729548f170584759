"""Similarity search of a fingerprint library."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from headrace.errors import InputError
from headrace.formats.compounds.fingerprints import Kind
from headrace.outputs import Partial, TopK
from headrace.source import Source
from headrace.workload import Batch, BlockTable, Finished, Input, Plan, Tolerance, Workload
from headrace.workloads.molecular.fingerprints.best_cpu import best_rows, padded
from headrace.workloads.molecular.fingerprints.best_cuda import LEAST_WORKSPACE_BYTES, QUAD_BYTES, CudaSearch
from headrace.workloads.molecular.fingerprints.hit_table import ID_BYTES, HitTable
from headrace.workloads.molecular.fingerprints.sets import MOST_HITS, Stored, load_queries

_HIT_BYTES = 16
_CORE_BYTES_PER_SECOND = 1e10  # of one query against the library
_PAIR_OVERHEAD_BYTES = 32  # starting and judging a pair take as long as counting this many bytes


class Tanimoto(Workload):
    """The k compounds most similar to each query, by Tanimoto score.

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

    queries: Path | str
    """A fingerprint store, a SMILES, CSV, SDF or FPS file, or a .npy file of packed uint8 rows."""
    k: int = Field(10, ge=1)
    """The most hits for each query."""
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
        rows, row_bytes = library.fingerprints.shape
        if not rows:
            raise InputError(
                f"{source.location} holds no fingerprints. Import some with `headrace import molecules`."
            )
        queries = load_queries(self.queries, library, Kind.asked(self.fingerprint, None, self.radius))
        count, k = len(queries.fingerprints), min(self.k, rows)
        if count * k > MOST_HITS:
            raise InputError(
                f"{count:,} queries with k = {k:,} make {count * k:,} hits, and one search holds {MOST_HITS:,}. "
                f"Lower k to {MOST_HITS // count:,}, or split the queries."
            )
        kept = min(self._kept, rows)
        row_seconds = (count + 1) * (row_bytes + _PAIR_OVERHEAD_BYTES) / _CORE_BYTES_PER_SECOND
        return Plan(
            inputs={"fingerprints": Input(library.fingerprints)},
            split=("row",),
            outputs={"hits": TopK(kept)},
            constants={
                "queries": padded(queries.fingerprints, QUAD_BYTES),
                "query_bits": np.bitwise_count(queries.fingerprints).sum(axis=1, dtype=np.int32),
            },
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
            core_bytes_per_second=row_bytes / row_seconds,
            partial_bytes=functools.partial(_partial_bytes, count, kept),
            finish_scratch_bytes=0 if library.ids is None else ID_BYTES * min(count * k, rows),
            finish_in_slices=True,
            revision=2 if queries.is_revised else 1,
        )

    @property
    def _kept(self) -> int:
        """One hit more than k shows that a threshold search was cut short."""
        return self.k + 1 if self.threshold else self.k

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        rows = batch["fingerprints"], batch.region["row"].start
        queries = batch.constants["queries"], batch.constants["query_bits"]
        return {"hits": best_rows(*rows, *queries, self._kept, self.threshold)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        search = CudaSearch(batch["fingerprints"], batch.region["row"].start, self._kept, self.threshold)
        return {"hits": search.best(batch.constants["queries"], batch.constants["query_bits"])}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        table = HitTable(merged["hits"], self.k, Stored.find(source, self.variable), plan.context)
        found = table.found
        facts = {
            "hits": table.rows,
            "queries_without_hits": int((found == 0).sum()),
            "queries_with_k_hits": int((found >= self.k).sum()),
        }
        cut_short, warnings = int((found > self.k).sum()), []
        if cut_short:
            warnings.append(
                f"The hits of {cut_short:,} of {len(found):,} queries were cut short: more than k = {self.k:,} "
                f"compounds score {self.threshold:g} or more. Raise k to get every hit, or raise the threshold."
            )
        return Finished(BlockTable(table.rows, table.blocks), facts, warnings)


def _partial_bytes(queries: int, kept: int, rows: int) -> int:
    return queries * min(kept, rows) * _HIT_BYTES
