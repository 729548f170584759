"""xarray and zarr objects as a job's input."""

import cftime
import numpy as np
import pytest
import xarray as xr
import zarr

import headrace
from headrace.errors import InputError, StorageError
from support.rasters import after, cube, noise

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")


@pytest.fixture
def dataset():
    made = cube(noise((8, 6, 5), missing=0.1), after(np.arange(8) * 100.5))
    made = made.assign_coords(y=np.arange(6.0), x=np.arange(5.0), label=("time", list("abcdefgh")))
    made = made.assign_coords(crs=((), 0, {"grid_mapping_name": "latitude_longitude"}))
    made["v"].encoding["grid_mapping"] = "crs"
    return made


def trend(store, out, **settings):
    return headrace.run("trend", store, out, device="cpu", **settings)


def in_memory(dataset, **options):
    store = zarr.storage.MemoryStore()
    dataset.to_zarr(store, **options)
    return zarr.open_group(store, mode="r")


OBJECTS = {
    "Dataset": lambda dataset, path: dataset,
    "DataArray": lambda dataset, path: dataset["v"],
    "unnamed": lambda dataset, path: dataset["v"].rename(None),
    "Fortran order": lambda dataset, path: dataset["v"].copy(data=np.asfortranarray(dataset["v"])),
    "ragged Dask chunks": lambda dataset, path: dataset.chunk(time=(3, 4, 1), y=4, x=2),
    "lazy": lambda dataset, path: xr.open_zarr(path, chunks=None, decode_coords="all"),
    "zarr group in a folder": lambda dataset, path: zarr.open_group(path, mode="r"),
    "zarr array in a folder": lambda dataset, path: zarr.open_group(path, mode="r")["v"],
    "zarr group in memory": lambda dataset, path: in_memory(dataset),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_gives_the_result_of_the_store_that_xarray_writes(dataset, tmp_path, kind):
    dataset.to_zarr(tmp_path / "a.zarr")
    expected = trend(tmp_path / "a.zarr", tmp_path / "stored").dataset()
    result = trend(OBJECTS[kind](dataset, tmp_path / "a.zarr"), tmp_path / "out")
    xr.testing.assert_equal(result.dataset(), expected)
    (described,) = result.card["passes"][0]["inputs"]
    assert described["route"] == (
        "host" if "folder" in kind else "zarr-python" if "zarr" in kind else "xarray"
    )
    assert bool(result.card["command"]) == ("folder" in kind)


@pytest.mark.parametrize("how", ["decoded", "zarr 2", "zarr 3"])
def test_packed_values_are_unpacked_exactly_once(tmp_path, how):
    values = xr.Dataset({"v": ("x", [1.0, np.nan, 2.5, 4.0])})
    values["v"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    group = in_memory(values, zarr_format=2 if how == "zarr 2" else 3)
    store = group if "zarr" in how else xr.open_zarr(group.store)
    (row,) = headrace.run("stats", store, tmp_path, device="cpu").table().to_pylist()
    assert (row["count"], row["sum"]) == (3, 7.5)


@pytest.mark.parametrize(
    "attrs", [{"scale_factor": 1e-4, "add_offset": -0.1}, {"_FillValue": 0}, {"missing_value": [0, 2]}]
)
def test_attributes_that_outlived_a_computation_change_no_value(tmp_path, attrs):
    computed = xr.DataArray(np.array([0, 1, 0, 2], "u1"), dims="x", attrs=attrs)
    result = headrace.run("stats", computed, tmp_path, device="cpu")
    assert result.table()["mean"].to_pylist() == [float(computed.mean())]
    (warning,) = result.card["warnings"]
    assert next(iter(attrs)) in warning


def test_attributes_that_would_change_nothing_give_no_warning(tmp_path):
    attrs = {"scale_factor": np.float32(1), "add_offset": 0.0, "_FillValue": np.float32("nan")}
    result = headrace.run("stats", xr.DataArray([1.0, 2], dims="x", attrs=attrs), tmp_path, device="cpu")
    assert result.card["warnings"] == []


def test_months_of_another_calendar_are_grouped_by_their_bounds(tmp_path):
    starts = [cftime.Datetime360Day(2001 + month // 12, month % 12 + 1, 1) for month in range(25)]
    made = cube(np.arange(24.0), starts[1:])  # Each month is stamped at its end.
    made = made.assign_coords(edges=(("time", "end"), np.column_stack([starts[:-1], starts[1:]])))
    made["time"].encoding["bounds"] = "edges"
    result = headrace.run("composite", made, tmp_path, params={"period": "year"}, device="cpu")
    np.testing.assert_array_equal(result.dataset()["mean"].squeeze(), [5.5, 17.5])


def test_odd_coordinates_are_no_obstacle(dataset, tmp_path):
    dataset["time"].attrs["units"] = "days"
    stacked = dataset["v"].stack(pixel=("y", "x"))
    (row,) = headrace.run("stats", stacked, tmp_path, device="cpu").table().to_pylist()
    assert row["count"] == stacked.count()


def test_the_same_values_resume_and_others_are_refused(dataset, tmp_path):
    first = trend(dataset, tmp_path)
    assert trend(dataset.copy(deep=True), tmp_path).card["written"] == first.card["written"]
    with pytest.raises(InputError, match=r"verify\(out, store="):
        headrace.verify(tmp_path)
    assert headrace.verify(tmp_path, store=dataset).ok
    dataset["v"][7, 5, 4] = 100
    with pytest.raises(InputError, match=r"v changed at \[0:8, 0:6, 0:5\]"):
        trend(dataset, tmp_path)


def test_a_result_that_an_object_still_reads_is_not_overwritten(dataset, tmp_path):
    smooth = headrace.run("focal", dataset["v"][0], tmp_path, device="cpu").dataset()["mean"] * 2
    expected = smooth.to_numpy()
    with pytest.raises(InputError, match="is a result in"):
        headrace.run("focal", smooth, tmp_path, device="cpu", overwrite=True)
    np.testing.assert_array_equal(smooth, expected)
    headrace.run("focal", smooth.compute(), tmp_path, device="cpu", overwrite=True)


def test_batches_and_rechunk_take_an_object(tmp_path):
    values = xr.DataArray(noise((700, 500)).astype(">f4"), dims=("y", "x"), name="dem")
    found = [batch.data for batch in headrace.batches(values, device="cpu", batch_size=350)]
    assert len(found) == 2
    np.testing.assert_array_equal(np.concatenate(found), values)
    headrace.rechunk(values, tmp_path / "a.zarr", chunks={"y": 64})
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "a.zarr")["dem"][:], values)


def test_a_sweep_of_an_object_serves_the_next_run(dataset, tmp_path):
    headrace.tune("stats", dataset, tmp_path, device="cpu", budget="1s", prefetch=1, readers=1)
    card = headrace.run("stats", dataset * 2, tmp_path, device="cpu", prefetch=1, readers=1).card
    assert card["settings_sources"]["batch_size"] == "saved tuning"


def test_what_cannot_be_read_is_refused_with_the_next_step(dataset, tmp_path):
    def broken(block):
        raise OSError("the disk is gone")

    with pytest.raises(InputError, match=r"type ndarray.*xarray\.DataArray"):
        trend(np.zeros(3), tmp_path)
    with pytest.raises(InputError, match="Select from the object itself"):
        trend(dataset, tmp_path, source={"nodata": 0})
    lazy = dataset["v"].chunk()
    with pytest.raises(StorageError, match=r"xarray could not give .* the disk is gone"):
        trend(lazy.copy(data=lazy.data.map_blocks(broken, meta=np.empty((0, 0, 0), "f4"))), tmp_path)


@pytest.mark.slow
def test_dask_workers_read_a_lazy_object(dataset, tmp_path):
    result = trend(dataset.chunk(y=2), tmp_path / "two", workers=2, part_size=1)
    assert result.card["parts_total"] > 1
    xr.testing.assert_equal(result.dataset(), trend(dataset, tmp_path / "one").dataset())


@pytest.mark.slow
def test_an_object_that_cannot_reach_workers_is_refused_with_the_next_step(tmp_path):
    import dask.array

    with pytest.importorskip("h5py").File(tmp_path / "open.h5", "w") as file:
        lazy = dask.array.from_array(file.create_dataset("a", data=np.ones((8, 8))), chunks=(2, 8))
        with pytest.raises(InputError, match=r"input 'a' cannot be sent to workers.* to_zarr"):
            headrace.run("stats", xr.DataArray(lazy, name="a"), tmp_path / "out", workers=2, part_size=1)
