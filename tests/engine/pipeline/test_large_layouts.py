"""Halos, staged copies, shards and budgets."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
import xarray as xr
import zarr

import headrace
from headrace.api.run import check_job
from headrace.errors import BudgetError, StorageError
from headrace.job import make_job
from headrace.storage.writing import tables
from headrace.storage.zarr.chunk_reader import ZarrReader
from headrace.units import MiB
from support.rasters import after, cube, noise
from support.workloads import RowSums, Views, write_array


@pytest.fixture
def reads(monkeypatch):
    """How often each chunk of each array is read."""
    counts = Counter()

    def counted(read):
        def counting(self, chunks, out, **options):
            counts.update((self._fetcher.location, *chunk) for chunk in chunks.tolist())
            return read(self, chunks, out, **options)

        return counting

    for method in ("read_decoded", "read_encoded"):
        monkeypatch.setattr(ZarrReader, method, counted(getattr(ZarrReader, method)))
    return counts


@pytest.fixture(scope="module")
def by_date(tmp_path_factory):
    """64 MiB, one date per chunk."""
    values, store = noise((64, 512, 512), 0.1), tmp_path_factory.mktemp("dates") / "dates.zarr"
    encoding = {"v": {"chunks": (1, 512, 512)}}
    cube(values, after(np.arange(64) * 5)).to_zarr(store, encoding=encoding, consolidated=False)
    return values, store


def composite(store, out, **settings):
    return headrace.run("composite", store, out, params={"variable": "v", "statistics": ["max"]}, **settings)


@pytest.mark.slow
def test_one_date_per_chunk_at_four_times_the_budget_is_staged_and_read_once(
    by_date, tmp_path, device, reads
):
    (values, store), budget = by_date, 16 * MiB
    composite(store, tmp_path / "warm", device=device)  # Imports and compiling are no buffers.
    reads.clear()
    tracemalloc.start()
    result = composite(store, tmp_path / "out", device=device, host_memory=budget, device_memory=budget)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result.dataset()["max"], np.nanmax(values, axis=0))
    assert peak < budget * (2 if device == "test" else 1)  # The test device's memory is host memory too.
    assert result.card["peak_device_bytes"] <= budget
    assert [count for key, count in reads.items() if key[0] == f"{store}/v"] == [1] * 64
    assert "staged first" in result.card["warnings"][0]
    assert (
        sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if "report" not in path.name)
        < 8 * MiB
    )
    again = composite(store, tmp_path / "out", device=device).card
    assert again["parts_resumed"] == again["parts_total"]


def test_a_column_of_chunks_that_fits_is_not_staged(by_date, tmp_path, reads):
    assert len(composite(by_date[1], tmp_path / "out", device="cpu").card["passes"]) == 1
    assert {count for key, count in reads.items() if key[0].endswith("dates.zarr/v")} == {1}


@pytest.mark.parametrize("chunks", [(256, 256), (1024, 1024), (64, 40_000), (1, 512, 512)])
def test_halos_add_at_most_thirty_percent_at_default_settings(tmp_path, device, chunks):
    zarr.create_array(
        tmp_path / "in.zarr", shape=(3, 40_000, 40_000)[-len(chunks) :], chunks=chunks, dtype="f4"
    )
    settings = {"device": device, "host_memory": "16GiB", "device_memory": "16GiB"}
    card = check_job(make_job("focal", tmp_path / "in.zarr", tmp_path / "out", {"window": [5, 5]}, settings))
    assert 1 < card["passes"][0]["amplification"] <= 1.3
    assert card["parts_total"] > 1


def test_the_planned_amplification_is_what_is_read(tmp_path, reads):
    store = write_array(tmp_path / "in.zarr", noise((90, 70)), (8, 8))
    card = headrace.run(
        "focal", store, tmp_path / "out", params={"window": [3, 19]}, batch_size="4KiB", part_size="9KiB"
    ).card
    own = [count for key, count in reads.items() if key[0] == str(store)]
    assert card["passes"][0]["amplification"] == pytest.approx(sum(own) / len(own))


@pytest.mark.slow
def test_many_small_output_chunks_are_sharded_and_other_readers_agree(tmp_path, device):
    tensorstore = pytest.importorskip("tensorstore")
    values = noise((2101, 6))
    store = write_array(tmp_path / "in.zarr", values, (2, 6), shards=(600, 6))
    result = headrace.run(Views(), store, tmp_path / "out", device=device, part_size="16KiB")
    path = tmp_path / "out" / "views.zarr" / "tile"
    assert zarr.open_array(path).chunks == (2, 6)
    assert 1 < len(list((path / "c").iterdir())) < 10
    np.testing.assert_array_equal(result.dataset()["tile"], values)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), values)


def test_a_very_long_table_is_a_folder_of_ordered_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FILE_ROWS", 10)
    store = write_array(tmp_path / "in.zarr", np.arange(45.0), (3,))
    result = headrace.run(RowSums(), store, tmp_path / "out", part_size="48B")
    assert len(list((tmp_path / "out" / "rowsums.parquet").iterdir())) == 4
    assert result.table()["total"].to_pylist() == list(range(45))


def test_a_chunk_declared_as_a_tebibyte_is_refused_from_its_metadata(tmp_path, device):
    zarr.create_array(tmp_path / "in.zarr", shape=(2**20, 2**20), chunks=(2**20, 2**20), dtype="u1")
    with pytest.raises(BudgetError, match=r"a chunk of 'data', \(1048576, 1048576\), is 1 TiB"):
        headrace.run("stats", tmp_path / "in.zarr", tmp_path / "out", device=device)
    with pytest.raises(BudgetError, match="1 TiB"):
        headrace.batches(tmp_path / "in.zarr", device=device)
    assert not (tmp_path / "out").exists()


def test_settings_that_were_given_are_refused_rather_than_changed(by_date, tmp_path):
    with pytest.raises(BudgetError, match="Raise --host-memory, or lower --batch-size"):
        headrace.run(
            "stats", by_date[1], tmp_path / "out", device="cpu", batch_size="32MiB", host_memory="16MiB"
        )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_rechunk_keeps_what_xarray_sees(tmp_path, zarr_format):
    dataset = cube(
        noise((20, 300, 200), 0.1), after(np.arange(20)), packed=noise((20, 300, 200), 0.1, seed=1)
    )
    dataset = dataset.assign_coords(x=np.arange(200.0), crs=0, label=("time", list("abcdefghijklmnopqrst")))
    encoding = {
        "v": {"chunks": (1, 300, 200), "_FillValue": -9999.0},
        "packed": {"chunks": (1, 300, 200), "dtype": "i2", "scale_factor": 0.01, "_FillValue": -32768},
    }
    dataset.assign_attrs(title="t").to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format, encoding=encoding)
    options = {"chunks": {"time": -1, "y": 64, "x": 50}, "codec": "lz4", "host_memory": "6MiB"}
    headrace.rechunk(tmp_path / "in.zarr", out := tmp_path / "out.zarr", **options)
    before, copied = xr.open_zarr(tmp_path / "in.zarr", chunks=None), xr.open_zarr(out, chunks=None)
    assert copied["v"].encoding["chunks"] == copied["packed"].encoding["chunks"] == (20, 64, 50)
    assert copied.attrs["title"] == "t"
    xr.testing.assert_equal(copied, before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "out.zarr"]


def test_rechunk_keeps_a_bare_array_bare_and_leaves_nothing_when_it_fails(tmp_path):
    values = noise((600, 600))
    store = write_array(tmp_path / "in.zarr", values, (100, 600))
    assert headrace.rechunk(store, tmp_path / "out.zarr", chunks={1: 128})["chunks"] == {"data": [100, 128]}
    copied = zarr.open_array(tmp_path / "out.zarr")
    assert copied.chunks == (100, 128)
    np.testing.assert_array_equal(copied[...], values)

    def fail(done, total):
        raise StorageError("stop")

    with pytest.raises(StorageError):
        headrace.rechunk(store, tmp_path / "other.zarr", progress=fail)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "out.zarr"]
    for options, message in [
        ({"chunks": {"z": 1}}, "no dimension 'z'"),
        ({"codec": "zip"}, "no codec"),
        ({}, "exists"),
    ]:
        with pytest.raises(headrace.InputError, match=message):
            headrace.rechunk(store, tmp_path / "out.zarr", **options)


@pytest.mark.parametrize("side", [1018, 1021, 1024])
def test_a_staged_copy_has_sizeable_chunks_whatever_the_stored_ones(tmp_path, side):
    for name, lead in {"cube": (400,), "mask": ()}.items():
        shape, chunks = (*lead, 4000, 4000), (1, side, side)[1 - len(lead) :]
        zarr.create_array(tmp_path / "in.zarr", name=name, shape=shape, chunks=chunks, dtype="f4")
    workload = headrace.over_tiles(halo=1)(lambda cube, mask: cube.sum(axis=0) * mask)
    settings = {"device": "cpu", "host_memory": "1GiB"}
    card = check_job(make_job(workload, tmp_path / "in.zarr", tmp_path / "out", settings=settings))
    assert 32**2 <= np.prod(card["passes"][-1]["inputs"][0]["chunks"]) < side**2
