"""Keys, files and shard indexes. A chunk that is there costs four system calls: open, fstat, pread, close."""

import errno
import os
import stat

import numpy as np

from headrace.jit import inner
from headrace.storage.native import checksum
from headrace.storage.native import symbols as c
from headrace.storage.native.job import ABSENT, LEFT, LENGTH, OFFSET, ROW, Job
from headrace.storage.objects.local import STAMP_FACTOR
from headrace.storage.reader import Bytes, Table

AT_FDCWD = -100
# Without O_NONBLOCK, a named pipe in a chunk's place would hang the open.
READING = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_NONBLOCK", 0)
SEARCHING = READING | getattr(os, "O_PATH", 0)
SLASH, ZERO = b"/0"
FILE_TYPE = 0o170000


@inner
def write_key(job: Job, chunks: Table, row: int) -> int:
    """Put the key of the chunk's object in `job.key`, as a C string, and give its length."""
    key, at = job.key, 0
    if job.key_prefix or chunks.shape[1] == 0:
        key[0] = job.key_prefix if job.key_prefix else ZERO
        at = 1
    for axis in range(chunks.shape[1]):
        if at:
            key[at] = job.separator
            at += 1
        number, power = chunks[row, axis] // job.per_object[axis], 1
        while number // power >= 10:
            power *= 10
        while power:
            key[at] = ZERO + number // power % 10
            at += 1
            power //= 10
    key[at] = 0
    return at


@inner
def is_absent(job: Job, folder: int, key_length: int) -> bool:
    """After a call failed on `job.key`: whether nothing is there, not even a dangling link on the way."""
    spare = job.words.ctypes.data
    job.words[0] = 0
    c.memmove(spare, c.errno_location(), 4)
    if job.words[0] != errno.ENOENT:
        return False
    key = job.key
    for end in range(key_length, 0, -1):
        if end == key_length or key[end] == SLASH:
            key[end] = 0
            if end < key_length and c.faccessat(folder, key.ctypes.data, os.F_OK, 0) == 0:
                return True
            if c.readlinkat(folder, key.ctypes.data, spare, 1) >= 0:
                return False
    return True


@inner
def stat_regular(job: Job, file: int) -> bool:
    if c.syscall(c.SYS_FSTAT, file, job.status.ctypes.data, 0, 0):
        return False
    return bool(job.status[c.MODE_BYTE // 8] & FILE_TYPE == stat.S_IFREG)


@inner
def stamp(job: Job) -> int:
    """`headrace.storage.objects.local.stamp_of`, for `job.status`."""
    status = job.status
    value = status[c.SIZE] * STAMP_FACTOR + status[c.MTIME_SECONDS] * 10**9 + status[c.MTIME_NANOSECONDS]
    return value if value else 1


@inner
def read_fully(file: int, target: Bytes, offset: int) -> bool:
    done = 0
    while done < len(target):
        count = c.pread(file, np.int64(target.ctypes.data) + done, len(target) - done, offset + done)
        if count <= 0:
            return False
        done += count
    return True


@inner
def load_index(job: Job, file: int, number: int, index: Bytes, tag: Table) -> bool:
    """Make `index` that of shard `number`, which is open and in `job.status`, unless it is so already."""
    version, inode = stamp(job), job.status[c.INODE]
    if tag[0] == number and tag[1] == version and tag[2] == inode:
        return True
    tag[1] = 0  # No stamp is 0.
    before = job.status[c.SIZE] - len(index)
    if before < 0 or not read_fully(file, index, before if job.index_at_end else 0):
        return False
    if job.index_checksummed and checksum.extend(job, 0, index) != checksum.RESIDUE:
        return False
    tag[0], tag[1], tag[2] = number, version, inode
    return True


@inner
def _index_word(job: Job, index: Bytes, word: int) -> int:
    """Signed, so the empty marker is -1 and no other value past 2**63 passes for an offset or a length."""
    value = 0
    for i in range(8):
        value = value << 8 | int(np.int64(index[8 * word + (i if job.index_big_endian else 7 - i)]))
    return value


@inner
def look_up(job: Job, index: Bytes, chunks: Table, wants: Table) -> None:
    """Give each want the offset and length that the index of the shard in `job.status` holds for it."""
    first = 0 if job.index_at_end else len(index)
    end = first + job.status[c.SIZE] - len(index)
    for i in range(len(wants)):
        row, entry = wants[i, ROW], 0
        for axis in range(chunks.shape[1]):
            entry = entry * job.per_object[axis] + chunks[row, axis] % job.per_object[axis]
        offset, length = _index_word(job, index, 2 * entry), _index_word(job, index, 2 * entry + 1)
        if offset == -1 and length == -1:
            length = ABSENT
        elif offset < first or length <= 0 or length > end - offset:
            length = LEFT
        wants[i, OFFSET], wants[i, LENGTH] = offset, length
