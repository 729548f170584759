import errno
import itertools
import os
from pathlib import Path

import pytest

from headrace.errors import DamagedChunkError, HeadraceError, StorageError, TransientError
from headrace.storage.zarr.chunk_reader import ZarrReader
from support import runs

pytestmark = pytest.mark.usefixtures("flushing")

KINDS = list(runs.KINDS)


def test_a_disk_that_fills_at_any_moment_gives_a_clear_error_and_a_resumable_run(
    store, tmp_path, monkeypatch
):
    fsync = os.fsync
    for room in itertools.count(0, 13):
        out, calls = tmp_path / f"out{room}", itertools.count()

        def filling(descriptor, calls=calls, room=room):
            if next(calls) >= room:
                raise OSError(errno.ENOSPC, "full")
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            try:
                runs.run(KINDS, store, out)
                break
            except HeadraceError as error:
                message = str(error)
        assert "No space left on device" in message
        assert str(out) in message
        finished = runs.markers(out)
        runs.run(KINDS, store, out)
        runs.assert_right(KINDS, store, out)
        assert finished.items() <= runs.markers(out).items()
    assert room > 50


@pytest.mark.parametrize("limit_bytes", [0, 300, 1500, 4000, 100_000])
def test_a_write_that_the_system_cuts_short_is_reported_and_resumed(limit_bytes, forks, store, out):
    error = forks.run(KINDS, store, out, {"file_limit": limit_bytes})["error"]
    assert error.startswith("StorageError: Cannot write")
    assert "File too large" in error
    runs.run(KINDS, store, out)
    runs.assert_right(KINDS, store, out)


def test_a_read_only_output_is_refused_and_resumes_once_mended(forks, store, out):
    out.mkdir(0o555)
    assert "InputError: Cannot write" in forks.run(KINDS, store, out / "new", {"unprivileged": True})["error"]
    out.chmod(0o755)
    with pytest.raises(KeyboardInterrupt):
        runs.run(KINDS, store, out, progress=runs.stop_after(2), prefetch=0)
    for folder in (out, out / ".headrace", next(out.glob(".headrace/parts/*"))):
        folder.chmod(0o555)
        error = forks.run(KINDS, store, out, {"unprivileged": True})["error"]
        folder.chmod(0o755)
        assert "Cannot write" in error
        assert "permissions" in error
    assert runs.run(KINDS, store, out).card["parts_resumed"] >= 2
    runs.assert_right(KINDS, store, out)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc to name a descriptor")
def test_nothing_is_published_before_what_it_vouches_for_is_durable(store, out, monkeypatch):
    """A power cut keeps only what was flushed: a file's bytes, and its name by a flush of its folder."""
    flushed, unflushed_names, faults = set(), set(), []
    fsync = os.fsync

    def flush(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        names = {name for name in set(unflushed_names) if name.parent == path}
        fsync(descriptor)
        flushed.add(path)
        unflushed_names.difference_update(names)

    def watching(move):
        def moved(source, target):
            source, target = Path(source), Path(target)
            pending = {name for name in set(unflushed_names) if name.parent.name != "temporary"}
            vouches = target.suffix == ".part" or (
                target.name == "run.json" and '"complete"' in source.read_text()
            )
            is_object = "c" in target.relative_to(out).parts
            if vouches or is_object or target.suffix == ".parquet":
                faults.extend([f"{target} was not flushed"] * (source not in flushed))
            if target.suffix == ".part":  # A part holds two rows of chunks.
                own = {str(2 * int(target.stem) + i) for i in (0, 1)}
                faults.extend(f"{target} came before {name}" for name in pending if name.parent.name in own)
            if vouches and target.name == "run.json":
                faults.extend(f"the card came before {name}" for name in pending)
            move(source, target)
            if vouches or is_object or target.suffix == ".parquet" or target == out / "array.zarr":
                unflushed_names.add(target)

        return moved

    monkeypatch.setattr(os, "fsync", flush)
    monkeypatch.setattr(os, "replace", watching(os.replace))
    monkeypatch.setattr(os, "rename", watching(os.rename))
    runs.run(KINDS, store, out)
    assert len(flushed) > 4 * runs.PARTS
    assert (faults, unflushed_names) == ([], set())


def failing(monkeypatch, error, times):
    """Makes the first reads of row 8 fail. Returns the list of the attempts at it."""
    read, attempts = ZarrReader.read_decoded, []

    def flaky(self, chunks, buffer):
        if 4 in chunks[:, 0]:
            attempts.append(1)
            if len(attempts) <= times:
                raise error
        return read(self, chunks, buffer)

    monkeypatch.setattr(ZarrReader, "read_decoded", flaky)
    return attempts


def test_a_passing_fault_is_tried_again(store, out, monkeypatch):
    failing(monkeypatch, TransientError("The store timed out."), 2)
    assert "Trying part 2 again" in runs.run(["table"], store, out).card["warnings"][0]
    runs.assert_right(["table"], store, out)


def test_a_fault_that_does_not_pass_ends_the_run_after_three_attempts(store, out, monkeypatch):
    attempts = failing(monkeypatch, TransientError("The store timed out."), 3)
    with pytest.raises(StorageError, match=r"timed out.*Part 2 failed 3 times"):
        runs.run(["table"], store, out)
    assert (len(attempts), runs.status(out)) == (3, "failed")
    assert runs.run(["table"], store, out).card["parts_resumed"] == runs.PARTS - 1


def test_wrong_input_is_not_tried_again(store, out, monkeypatch):
    attempts = failing(monkeypatch, DamagedChunkError("Chunk c/4/0 is damaged."), 3)
    with pytest.raises(DamagedChunkError):
        runs.run(["table"], store, out)
    assert len(attempts) == 1
