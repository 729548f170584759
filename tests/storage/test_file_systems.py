"""Cluster mounts that lack `fsync` or `flock` can be written, and a failed write gets advice that fits."""

import errno
import fcntl
import os

import numpy as np
import pytest
import zarr

from headrace.errors import InputError, StorageError
from headrace.storage.writing.creation import new_store
from headrace.storage.writing.durable import remove, write_text, writing
from headrace.storage.writing.locking import locked
from headrace.storage.writing.object_writer import ObjectWriter
from headrace.storage.writing.tiles import TileArray, create_array

pytestmark = pytest.mark.usefixtures("flushing")


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_lock_has_one_holder_at_a_time_with_or_without_flock(tmp_path, monkeypatch, number):
    if number:
        monkeypatch.setattr(fcntl, "flock", failing(number))
    path = tmp_path / "lock"
    for _ in range(2):
        with (
            locked(path, "Busy."),
            pytest.raises(InputError, match=r"^Busy\.") as refusal,
            locked(path, "Busy."),
        ):
            pass
        assert (f"remove {path}.held" in str(refusal.value)) == bool(number)


def test_an_error_in_a_locked_block_is_not_blamed_on_the_lock(tmp_path):
    with pytest.raises(FileNotFoundError), locked(tmp_path / "lock", "Busy."):
        (tmp_path / "absent").read_text()


def test_a_store_is_written_and_replaced_without_fsync_or_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    for age in ("old", "new"):
        with new_store(tmp_path / "a.zarr", overwrite=True) as folder:
            zarr.create_group(folder, attributes={"age": age})
    assert zarr.open_group(tmp_path / "a.zarr").attrs["age"] == "new"
    assert list(tmp_path.iterdir()) == [tmp_path / "a.zarr"]


def test_a_flush_that_really_fails_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(StorageError, match="Input/output error"):
        write_text(tmp_path / "a.txt", "text")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EDQUOT, "under your quota"),
        (errno.EACCES, "Mend the permissions"),
        (errno.EROFS, "mounted for writing"),
        (errno.ESTALE, "When it is back"),
        (errno.EXDEV, "another file system"),
    ],
)
def test_the_advice_fits_the_cause(tmp_path, number, advice):
    with pytest.raises(StorageError, match=f"{os.strerror(number)}.*{advice}") as failure, writing(tmp_path):
        failing(number)()
    assert ("some space" in str(failure.value)) == (number == errno.ENOSPC)


def test_an_object_is_whole_where_the_system_takes_a_few_bytes_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda file, buffers: os.write(file, b"".join(buffers)[:7]))
    array, values = TileArray(("x",), (40,), "int64", (10,), (40,), "zstd"), np.arange(40)
    create_array(zarr.create_group(tmp_path / "store"), "v", array, None, {})
    ObjectWriter(tmp_path / "store" / "v", array, None, tmp_path).write((0,), values).put_in_place()
    assert (zarr.open_array(tmp_path / "store" / "v")[:] == values).all()


def test_removing_many_folders_at_once_follows_no_link(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").touch()
    for number in range(40):
        (tmp_path / f"store/c/{number}/0").mkdir(parents=True)
    (tmp_path / "store/c/link").symlink_to(tmp_path / "mine")
    remove(tmp_path / "store")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "notes"]
