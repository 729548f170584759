"""Sets of NetCDF files, read by every route, against netCDF4's own masked reading."""

import os

import netCDF4
import numpy as np
import pytest

from headrace.formats.rasters.blocks import index
from headrace.sources.opening import open_source
from support.raster_routes import check_every_route

SEEDS = range(int(os.environ.get("HEADRACE_TEST_SEEDS", 30)))
CLASSIC_TYPES = ["i1", "i2", "i4", "f4", "f8"]
FORMS = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF4", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]


def write_series(
    path, days, stored, dims, form="NETCDF4", unlimited=False, attrs=None, written=..., **storage
):
    with netCDF4.Dataset(path, "w", format=form) as file:
        for dim, size in zip(dims, stored.shape, strict=True):
            file.createDimension(dim, None if dim == "time" and unlimited else size)
        file.createVariable("time", "f8", ("time",))[:] = days
        file["time"].units = "days since 2001-01-01"
        dtype = stored.dtype.newbyteorder(">") if storage.get("endian") == "big" else stored.dtype
        variable = file.createVariable("v", dtype, dims, **storage)
        variable.set_auto_maskandscale(False)
        variable[written] = stored[written]
        variable.setncatts(attrs or {})
    return path


def as_netcdf4_reads(paths):
    """With time first, and in order."""
    days, steps = [], []
    for path in paths:
        with netCDF4.Dataset(path) as file:
            days += file["time"][:].tolist()
            values = file["v"][:].astype(np.float64).filled(np.nan)
            steps += list(np.moveaxis(values, file["v"].dimensions.index("time"), 0))
    return np.array(steps)[np.argsort(days)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_any_series_is_read_as_byte_ranges_and_gives_what_netcdf4_reads(tmp_path, device, seed, monkeypatch):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    form = FORMS[seed % 6]
    dtype = np.dtype(pick(*CLASSIC_TYPES, *(["u1", "u2", "u4", "i8", "u8"] if "CLASSIC" not in form else [])))
    sizes = {dim: int(random.integers(2, 30)) for dim in ("lat", "lon")} | pick({}, {}, {"level": 3})
    others = list(random.permutation(list(sizes)))
    is_chunked = "NETCDF4" in form and random.random() < 0.8
    dims = (*others, "time") if is_chunked and random.random() < 0.3 else ("time", *others)
    chunks = {dim: int(random.integers(1, size + 1)) for dim, size in sizes.items()}
    monkeypatch.setattr(index, "RUN_BYTES", pick(200, 2**19))  # So that plain values make several blocks.
    differ, paths, day = random.random() < 0.4, [], 0
    fill, marks = (
        pick(None, 3, 3),
        pick({}, {"missing_value": [4, 5]}, {"valid_range": [2, 90]}, {"valid_min": 6}),
    )
    for number in range(pick(1, 3)):
        sizes["time"] = int(random.integers(2, 9))
        stored = random.integers(0, 100, [sizes[dim] for dim in dims]).astype(dtype)
        storage = {"fill_value": fill, "unlimited": dims[0] == "time" and (is_chunked or "NETCDF3" in form)}
        storage["unlimited"] &= pick(True, False)
        if "NETCDF4" in form:
            storage["endian"] = pick("native", "big")
        if is_chunked:
            chunks["time"] = pick(1, 2, sizes["time"])
            storage |= {"chunksizes": [chunks[dim] for dim in dims], "zlib": pick(True, True, False)}
            storage["shuffle"] = pick(True, False)
        if (fill or dtype.itemsize > 1) and random.random() < 0.4:
            storage["written"] = tuple(slice(None if dim == "time" else 1) for dim in dims)
        if not fill and dtype.itemsize == 1:
            storage["fill_value"] = False
        attrs = {key: np.array(value).astype(dtype) for key, value in marks.items()}
        if differ:
            attrs |= {"scale_factor": pick(0.1, -3.7), "add_offset": pick(0.0, 273.15)}
        days, day = day + np.arange(sizes["time"]), day + sizes["time"]
        paths.append(
            write_series(tmp_path / f"{'cab'[number]}.nc", days, stored, dims, form, attrs=attrs, **storage)
        )
    assert check_every_route(tmp_path, "v", as_netcdf4_reads(paths), device).direct


VALUES = np.random.default_rng(0).normal(280, 10, (8, 6, 7)).astype("f4")
DIMS = ("time", "lat", "lon")


@pytest.mark.parametrize(
    ("days", "dims", "storage", "reason"),
    [
        (
            range(8),
            DIMS,
            {"fletcher32": True, "zlib": True},
            "has the HDF5 filters fletcher32, shuffle, deflate",
        ),
        (
            range(6),
            ("lat", "time", "lon"),
            {"chunksizes": (2, 2, 2)},
            "has time between two other dimensions",
        ),
        (range(8, 0, -1), DIMS, {"chunksizes": (8, 2, 2)}, "the dates lie out of order"),
    ],
    ids=["checksum", "time in the middle", "backwards"],
)
def test_any_other_variable_is_left_to_netcdf4_with_the_reason(tmp_path, device, days, dims, storage, reason):
    path = write_series(tmp_path / "v.nc", days, VALUES, dims, **storage)
    form = check_every_route(path, "v", as_netcdf4_reads([path]), device)
    assert form.route(on_device=True) == "netCDF4"
    assert reason in form.reason


@pytest.mark.parametrize("dims", [("lat", "time", "lon"), ("lat", "lon", "time")], ids="-".join)
@pytest.mark.parametrize("run_bytes", [12, 100, 2**19])
def test_plain_values_are_cut_along_any_axis(tmp_path, device, dims, run_bytes, monkeypatch):
    monkeypatch.setattr(index, "RUN_BYTES", run_bytes)
    days = range(VALUES.shape[dims.index("time")])
    path = write_series(tmp_path / "v.nc", days, VALUES, dims, "NETCDF3_CLASSIC")
    assert check_every_route(path, "v", as_netcdf4_reads([path]), device).direct


def test_a_variable_that_ends_before_its_dates_do_is_missing_there(tmp_path, device):
    path = write_series(
        tmp_path / "v.nc", range(8), VALUES, DIMS, unlimited=True, written=slice(5), zlib=True
    )
    expected = as_netcdf4_reads([path])
    assert np.isnan(expected[5:]).all()
    check_every_route(path, "v", expected, device)


def test_dates_out_of_order_in_shallow_chunks_and_a_date_that_two_files_share(tmp_path, device):
    write_series(tmp_path / "a.nc", [3, 1, 2, 0], VALUES[[3, 1, 2, 0]], DIMS, chunksizes=(1, 4, 4), zlib=True)
    write_series(tmp_path / "b.nc", range(3, 8), VALUES[3:], DIMS, chunksizes=(3, 4, 4), zlib=True)
    assert check_every_route(tmp_path, "v", VALUES, device).device_kinds


def test_padding_is_not_taken_for_missing_values(tmp_path, device):
    """HDF5 pads the chunks at the edges with the default fill value, which would make integers need a marker."""
    path = write_series(
        tmp_path / "v.nc", range(8), VALUES.astype("i2"), DIMS, chunksizes=(3, 4, 4), zlib=True
    )
    check_every_route(path, "v", VALUES.astype("i2"), device)
    assert "_FillValue" not in open_source(path).variable("v").attrs
