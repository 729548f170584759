"""Making a new store that appears only when it is whole."""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

from headrace.errors import InputError, choices
from headrace.storage.durable import sync, sync_tree, writing

STORE_FORMAT = 1
"""Recorded as `format` in the `headrace` attribute of every store that headrace makes."""

CODECS = ("zstd", "lz4", "none")
ZSTD_LEVEL = 1
BLOSC_LEVEL = 5


def compressors(codec: str = "zstd") -> list[Any]:
    """A chain that the device route reads. The crc32c comes last, so it is checked before decoding."""
    if codec not in CODECS:
        raise InputError(f"There is no codec {codec!r}. {choices(codec, CODECS)}")
    if codec == "lz4":
        return [BloscCodec(cname="lz4", clevel=BLOSC_LEVEL, shuffle="shuffle"), Crc32cCodec()]
    return [ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()] if codec == "zstd" else []


@contextmanager
def new_store(out: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder in which to write a Zarr v3 store; on success it is flushed and becomes `out`."""
    out = out.expanduser().absolute()
    _check_replaceable(out, overwrite)
    unfinished, old, lock = (out.with_name(f".{out.name}.{end}") for end in ("unfinished", "old", "lock"))
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        guard = filelock.FileLock(lock)
        try:
            guard.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {out}. Wait for it, or choose another --out."
            ) from None
        try:
            for leftover in (unfinished, old):
                shutil.rmtree(leftover, ignore_errors=True)
            unfinished.mkdir()
            yield unfinished
            _mark(unfinished)
            sync_tree(unfinished)
            if out.exists():
                out.rename(old)
            unfinished.rename(out)
            sync(out.parent)
        finally:
            if old.exists() and not out.exists():  # Stopped between the two renames.
                old.rename(out)
            for leftover in (unfinished, old):
                shutil.rmtree(leftover, ignore_errors=True)
            lock.unlink(missing_ok=True)
            guard.release()


def consolidate(store: Path) -> None:
    """xarray warns about a store without consolidated metadata, and zarr-python about writing it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zarr.consolidate_metadata(store)


def _mark(folder: Path) -> None:
    node = zarr.open(folder, mode="r+")
    own: Any = node.attrs.get("headrace", {})
    node.attrs["headrace"] = {**own, "format": STORE_FORMAT}


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        ours = "headrace" in json.loads((out / "zarr.json").read_bytes())["attributes"]
    except (OSError, ValueError, KeyError):
        ours = False
    if not ours:
        raise InputError(f"{out} exists, and headrace did not write it. Choose another --out.")
    if not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
