"""Other ways to get a Zarr array onto a device, each given prefetching and pinned memory where it can use them.

A peer is opened outside the timing. Called with row slices, it yields each one's array on the device, which
stays valid until the next is asked for.
"""

import contextlib
import itertools
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zarr
from zarr.core.buffer.cpu import NDBuffer


class Target:
    """A device, and the host memory that all peers stage through: pinned, if the device is a GPU."""

    def __init__(self, device, staging_bytes):
        self.on_gpu = device == "cuda"
        if self.on_gpu:
            import cupy
            import cupyx

            self.xp, self._staging = cupy, cupyx.empty_pinned(staging_bytes, np.uint8)
        else:
            self.xp, self._staging = np, np.ones(staging_bytes, np.uint8)

    def ring(self, count, shape, dtype):
        size = count * int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self._staging[:size].view(dtype).reshape(count, *shape)

    def put(self, values):
        if not self.on_gpu:
            return values
        on_device = self.xp.empty(values.shape, values.dtype)
        on_device.set(values)
        self.wait()
        return on_device

    def wait(self):
        if self.on_gpu:
            self.xp.cuda.get_current_stream().synchronize()

    def consume(self, values):
        """The least that counts as using a batch."""
        return values.view(np.uint32).sum(axis=1, dtype=np.uint32)


def _ahead(start, slices, depth):
    """Keep `depth` reads under way. `start(i, rows)` gives something with `result()`."""
    started = (start(i, rows) for i, rows in enumerate(slices))
    running = deque(itertools.islice(started, depth))
    while running:
        done = running.popleft().result()
        running.extend(itertools.islice(started, 1))
        yield done


@contextlib.contextmanager
def zarr_python(path, target, rows, depth):
    array = zarr.open_array(path, mode="r")
    ring = target.ring(depth + 1, (rows, *array.shape[1:]), array.dtype)

    def read(i, own):
        array.get_basic_selection(own, out=NDBuffer.from_numpy_array(ring[i % len(ring)]))
        return ring[i % len(ring)]

    with zarr.config.set({"async.concurrency": 32}), ThreadPoolExecutor(depth) as threads:
        yield lambda slices: map(target.put, _ahead(lambda *a: threads.submit(read, *a), slices, depth))


@contextlib.contextmanager
def zarrs(path, target, rows, depth):
    pipeline = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}
    with zarr.config.set(pipeline), zarr_python(path, target, rows, depth) as read:
        yield read


@contextlib.contextmanager
def zarr_gpu_mode(path, target, rows, depth):
    with zarr.config.enable_gpu(), ThreadPoolExecutor(depth) as threads:
        array = zarr.open_array(path, mode="r")
        yield lambda slices: _ahead(lambda _, own: threads.submit(array.__getitem__, own), slices, depth)


@contextlib.contextmanager
def tensorstore_ring(path, target, rows, depth):
    import tensorstore

    array = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()
    ring = target.ring(depth + 1, (rows, *array.shape[1:]), array.dtype.numpy_dtype)

    def start(i, own):
        return tensorstore.array(ring[i % len(ring)], copy=False, write=True).write(
            array[own].translate_to[0]
        )

    yield lambda slices: (target.put(ring[i % len(ring)]) for i, _ in enumerate(_ahead(start, slices, depth)))


@contextlib.contextmanager
def dask_array(path, target, rows, depth):
    import dask
    import dask.array

    array = zarr.open_array(path, mode="r")
    blocks = dask.array.from_zarr(array, chunks=(rows, *array.shape[1:]))
    blocks = blocks.map_blocks(target.xp.asarray, meta=target.xp.empty((0, 0), array.dtype))

    def read(slices):
        own = blocks[slices[0].start : slices[-1].stop].to_delayed().ravel()
        return dask.compute(*own, scheduler="threads", num_workers=depth)

    yield read


PEERS = {
    "zarr-python": zarr_python,
    "zarr-python, GPU mode": zarr_gpu_mode,
    "zarrs": zarrs,
    "Dask": dask_array,
    "tensorstore": tensorstore_ring,
}
