"""Which stores a list, a pattern or a folder stands for, and what they are called."""

import pytest

from headrace.each.listing import list_stores, shortest_names
from headrace.errors import InputError
from headrace.job import make_job
from headrace.urls import Location


def names(tmp_path, files, store, **source):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    places = [tmp_path / name for name in store.split()]
    source = {name: tmp_path / value for name, value in source.items()}
    return [each.name for each in list_stores(make_job("stats", places, tmp_path / "out", source=source))]


@pytest.mark.parametrize(
    ("files", "store", "expected"),
    [
        ("r10.xtc r2.xtc md.tpr md.gro notes.txt ligand.sdf .r3.xtc", ".", "r2.xtc r10.xtc"),
        ("b/md.xtc b/md.tpr a/md.xtc a/md.log", ".", "a/md.xtc b/md.xtc"),
        ("a.zarr/zarr.json a.zarr/x/zarr.json deep/b/.zgroup top.pdb", ".", "a.zarr b"),
        ("north/1.tif north/2.tif south/2020/1.tif lone.tif lone.tif.aux.xml", ".", "lone.tif north south"),
        ("a.smi b.sdf.gz README.txt", ".", "a.smi b.sdf.gz"),
        ("a.pdb b.pdb", ".", "a.pdb b.pdb"),
        ("a.zarr/zarr.json old/.headrace/lock old/x.zarr/zarr.json out/y.zarr/zarr.json", ".", "a.zarr"),
        ("a.zarr/zarr.json a.zarr/x/zarr.json", "a.zarr", "a.zarr"),
        ("a.zarr/zarr.json b.zarr/zarr.json out/a.zarr/x.zarr/zarr.json", "**/*.zarr", "a.zarr b.zarr"),
        ("north/1.tif south/1.tif", "south north", "south north"),
        ("md.tpr b.xtc a.xtc", "md.tpr b.xtc a.xtc", "b.xtc a.xtc"),
        ("a[1].xtc a1.xtc", "a[1].xtc", "a[1].xtc"),
    ],
)
def test_the_stores_are_those_that_a_user_means(tmp_path, files, store, expected):
    assert names(tmp_path, files, store) == expected.split()


@pytest.mark.parametrize("store", [".", "*.pdb"])
def test_the_topology_is_no_store(tmp_path, store):
    assert names(tmp_path, "a.pdb top.pdb", store, topology="top.pdb") == ["a.pdb"]


@pytest.mark.parametrize(
    ("store", "words"),
    [("a.xtc a.xtc", "named twice"), ("*.dcd", "Nothing matches"), ("logs", "holds no stores")],
)
def test_a_list_that_cannot_be_meant_is_refused(tmp_path, store, words):
    with pytest.raises(InputError, match=words):
        names(tmp_path, "a.xtc logs/md.log", store)


def test_a_name_holds_no_secret_and_leads_nowhere_else():
    urls = ["https://me:secret@host/a/../x%20y.zarr?token=secret", "https://host/b/x%20y.zarr/", "/c/\udcff"]
    assert shortest_names(list(map(Location, urls))) == ["a/x y.zarr", "b/x y.zarr", "c/\\udcff"]
