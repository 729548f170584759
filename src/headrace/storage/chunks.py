"""The `ChunkReader`."""

import time

import numpy as np
from numpy.typing import NDArray

from headrace.storage.decoding import decode_directly, decode_with_zarr
from headrace.storage.fetching import Fetcher
from headrace.storage.objects import Buffer
from headrace.storage.reader import Bytes, ChunkFormat, Fetched, Table


class Reader:
    def __init__(self, fetcher: Fetcher, format: ChunkFormat, *, strict: bool) -> None:
        self.format, self._fetcher, self._layout = format, fetcher, fetcher.layout

    def read_decoded(self, chunks: Table, out: Bytes) -> Fetched:
        size, layout = self.format.chunk_bytes, self._layout
        fetched = Fetched(np.zeros(len(chunks), np.uint64), 0, 0, 0.0)

        def deliver(row: int, stored: Buffer | None, stamp: int) -> None:
            target = out[row * size : (row + 1) * size]
            fetched.stamps[row] = stamp
            if stored is None:
                fetched.filled += 1
                target.view(self.format.dtype)[:] = layout.fill
                return
            start = time.perf_counter()
            if self.format.direct and layout.chain:
                target[:] = np.frombuffer(decode_directly(layout.chain, stored, size), np.uint8)
            else:
                target.view(layout.dtype).reshape(layout.chunks)[...] = decode_with_zarr(layout, stored)
            fetched.stored_bytes += len(stored)
            fetched.decode_seconds += time.perf_counter() - start

        self._fetcher.fetch(chunks.tolist(), deliver)
        return fetched

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        return np.array(self._fetcher.stamps(chunks.tolist()), np.uint64)

    def key(self, chunk: Table) -> str:
        return self._layout.chunk_name(chunk.tolist())

    def files(self, chunks: Table) -> list[str]:
        return sorted({f"{self._fetcher.location}/{self._layout.object_key(c)}" for c in chunks.tolist()})

    def close(self) -> None:
        """Nothing stays open between calls."""
