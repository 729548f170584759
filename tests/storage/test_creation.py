"""A new store appears whole, or leaves the old one as it was."""

from pathlib import Path

import pytest
import zarr

from headrace.storage.creation import new_store


def test_an_interrupt_while_replacing_a_store_keeps_the_old_one(tmp_path, monkeypatch):
    out, rename = tmp_path / "a.zarr", Path.rename
    with new_store(out) as folder:
        zarr.create_group(folder, attributes={"age": "old"})

    def interrupted(path, target):
        if path.suffix == ".unfinished":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), new_store(out, overwrite=True) as folder:
        zarr.create_group(folder, attributes={"age": "new"})
    assert zarr.open_group(out).attrs["age"] == "old"
    assert list(tmp_path.iterdir()) == [out]
