"""What the machine can do when nothing is decoded: the link, the page cache and the disk."""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from headrace.devices.host import usable_cores
from headrace.jit import entry
from headrace.storage.native import symbols as c
from headrace.storage.native.files import AT_FDCWD, READING


def chunk_files(store):
    return [path for path in (Path(store) / "c").rglob("*") if path.is_file()]


def evict(files):
    """Drop files from the page cache."""
    for path in files:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def read_rate(files):
    """Bytes per second with a thread per core, each reading into a buffer of its own."""
    own, largest = threading.local(), max(path.stat().st_size for path in files)

    def read(path):
        if not hasattr(own, "buffer"):
            own.buffer = np.empty(largest, np.uint8)
        descriptor = os.open(path, os.O_RDONLY)
        count = os.preadv(descriptor, [own.buffer], 0)
        os.close(descriptor)
        return count

    with ThreadPoolExecutor(usable_cores()) as threads:
        start = time.perf_counter()
        return sum(threads.map(read, files)) / (time.perf_counter() - start)


@entry
def _read_files(paths, buffer):
    total_bytes = 0
    for row in range(len(paths)):
        file = c.openat(AT_FDCWD, paths[row].ctypes.data, READING)
        total_bytes += c.pread(file, buffer.ctypes.data, len(buffer), 0)
        c.close(file)
    return total_bytes


def file_rate(files):
    """Files per second with a thread per core, each of which only opens, reads and closes, and holds no GIL."""
    names = [os.fsencode(path) for path in files]
    paths = np.array(names, f"S{max(map(len, names)) + 1}").view(np.uint8).reshape(len(names), -1)
    buffers = np.ones((usable_cores(), 2 * os.stat(files[0]).st_size), np.uint8)  # noqa: PTH116
    _read_files(paths[:0], buffers[0])
    with ThreadPoolExecutor(len(buffers)) as threads:
        start = time.perf_counter()
        total_bytes = sum(threads.map(_read_files, np.array_split(paths, len(buffers)), buffers))
        seconds = time.perf_counter() - start
    assert total_bytes > len(files)
    return len(files) / seconds


def link_rate(target, size_bytes):
    """Bytes per second from pinned memory to the GPU."""
    pinned, rates = target.ring(1, (size_bytes,), np.uint8)[0], []
    for _ in range(5):
        start = time.perf_counter()
        target.put(pinned)
        rates.append(size_bytes / (time.perf_counter() - start))
    return statistics.median(rates)
