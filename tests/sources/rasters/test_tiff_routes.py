"""Sets of TIFFs that GDAL and tifffile write, read by every route, against GDAL's own masked reading."""

import os

import numpy as np
import pytest
import rasterio
import tifffile

from support.raster_routes import check_every_route
from support.rasters import write_raster

SEEDS = range(int(os.environ.get("HEADRACE_TEST_SEEDS", 40)))
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]
BANDS = ["one", "joined", "named", "dated", "one"]


def as_gdal_reads(path):
    with rasterio.open(path) as file:
        values = file.read(masked=True).astype(np.float64).filled(np.nan)
        scales, offsets = (np.reshape(factors, (-1, 1, 1)) for factors in (file.scales, file.offsets))
        return values * scales + offsets


def any_values(random, shape, dtype):
    """They use every byte of the type, and repeat enough to compress."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return random.choice(random.normal(0, 1e4, 9).astype(dtype), shape)
    return random.choice(np.frombuffer(random.bytes(9 * dtype.itemsize), dtype), shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_set_of_tiffs_is_read_as_byte_ranges_and_gives_what_gdal_reads(tmp_path, device, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    dtype, bands = TYPES[seed % 10], BANDS[seed // 10 % 5]
    shape = (1 if bands == "one" else pick(2, 3), *random.integers(2, 90, 2))
    tiles = {"tiled": True, "blockxsize": pick(16, 48), "blockysize": pick(16, 32)}
    shared = {"interleave": pick("pixel", "band"), **pick(tiles, tiles, {"blockysize": pick(1, 7, 100)})}
    is_compressed, is_sparse, differ = (random.random() < share for share in (0.8, 0.3, 0.3))
    nodata, paths = pick(None, 0, 7), []
    for day in (1, 2, 3):
        options = {"endianness": pick("little", "big"), "bigtiff": pick("YES", "NO"), "sparse_ok": is_sparse}
        if is_compressed:
            options["compress"] = pick("deflate", "deflate", "deflate", "zstd", "lzw" if seed % 3 else "zstd")
            takes_floats = dtype[0] == "f" and options["endianness"] == "little"
            options["predictor"] = pick(1, 2, 3 if takes_floats else 2)
        values, properties = any_values(random, shape, dtype), {}
        options["nodata"] = pick(0, 7) if differ else nodata
        values[:, random.random(shape[1:]) < 0.2] = options["nodata"] or 0
        if is_sparse and (is_compressed or "tiled" in shared):
            values[:, :32] = options["nodata"] or 0
        else:
            options["sparse_ok"] = False
        if differ:
            properties = {"scales": [pick(0.1, -3.0, 1.0)] * shape[0], "offsets": [pick(0, 0.3)] * shape[0]}
        if bands == "named":
            properties["descriptions"] = ["red", "nir", "blue"][: shape[0]]
        if bands == "dated":
            properties["descriptions"] = [f"2020-0{day}-1{band}" for band in range(shape[0])]
        name = f"v_{'abc'[day - 1]}/v.tif" if bands == "dated" else f"v_2020-01-0{day}.tif"
        paths.append(write_raster(tmp_path / name, values, properties=properties, **shared, **options))

    read = np.array([as_gdal_reads(path) for path in paths])
    expected = {"one": read[:, 0], "joined": read, "named": read[:, -1], "dated": np.concatenate(read)}[bands]
    name = ["nir", "blue"][shape[0] - 2] if bands == "named" else "v"
    assert check_every_route(tmp_path, name, expected, device).direct


@pytest.mark.parametrize("compress", ["deflate", "lzw", "zstd", "none"])
@pytest.mark.slow
def test_large_cogs_with_a_missing_date(tmp_path, device, compress):
    """Their tiles fill LZW's table many times over, and are longer than one read."""
    random, shape = np.random.default_rng(0), (600, 1100)
    for name in ("v_20200101", "v_20200103", "w_20200102"):
        values = (random.normal(300, 5, shape) * (np.arange(1100) < 900)).astype("f4")
        write_raster(tmp_path / f"{name}.tif", values, "COG", compress=compress, predictor="YES", nodata=0)
    first, last = (as_gdal_reads(tmp_path / f"v_2020010{day}.tif")[0] for day in (1, 3))
    form = check_every_route(tmp_path, "v", [first, np.full(shape, np.nan), last], device)
    assert (form.direct, bool(form.device_kinds)) == (True, compress != "lzw")


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "planarconfig": "separate"},
        {"compression": "zlib", "predictor": True, "rowsperstrip": 3},
        {"compression": "zlib", "rowsperstrip": 400},
        {"compression": "zlib", "tile": (64, 32), "planarconfig": "separate"},
    ],
    ids=str,
)
def test_tiffs_of_another_writer(tmp_path, device, options):
    values = any_values(np.random.default_rng(0), (3, 400, 500), "u2")
    stored = values if "planarconfig" in options else values.transpose(1, 2, 0)
    tifffile.imwrite(tmp_path / "v.tif", stored, photometric="rgb", **options)
    np.testing.assert_array_equal(as_gdal_reads(tmp_path / "v.tif"), values)
    assert check_every_route(tmp_path, "v", values, device).direct


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"compress": "packbits"}, "v_20200102.tif is compressed with PACKBITS"),
        ({"nbits": 7}, "has values of 7 bits"),
        ({"mask": np.eye(40, dtype=bool)}, "a mask or an alpha band"),
        ({"blockxsize": 32}, "differ in the shape or the order of their blocks"),
        ({"dtype": "i2"}, "the files differ in type"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_any_other_tiff_is_left_to_gdal_with_the_reason(tmp_path, device, options, reason):
    values, options = np.random.default_rng(0).integers(0, 100, (40, 40), "u1"), dict(options)
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    paths = [
        write_raster(tmp_path / "v_20200101.tif", values, **tiles),
        write_raster(
            tmp_path / "v_20200102.tif", values.astype(options.pop("dtype", "u1")), **tiles | options
        ),
    ]
    form = check_every_route(tmp_path, "v", [as_gdal_reads(path)[0] for path in paths], device)
    assert form.route(on_device=True) == "GDAL"
    assert reason in form.reason
