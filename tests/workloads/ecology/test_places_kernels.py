"""The device's share of `zonal` and `sample`. Nothing here needs a library of the `geo` extra."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.formats.places.map_grid import MapAxis, MapGrid
from headrace.formats.places.polygons import Rings
from headrace.workloads.ecology import sample, zonal
from headrace.workloads.ecology.places import tallies as zonal_tallies
from headrace.workloads.ecology.places.areas import CellAreas
from headrace.workloads.ecology.places.coverage import tally_spans
from headrace.workloads.ecology.places.outlines import make_outlines
from support import ROOT
from support.nvrtc import compile_cuda
from support.places import on_utm
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import close, noise

ROWS, COLUMNS = 40, 150
BOXES = np.array([[-3, -3, 200, 50], [2.25, 3.5, 140.75, 30.1], [7.1, 7.2, 7.3, 7.9], [300, 0, 301, 1]])
"""Left, top, right and bottom, in pixels."""
HEIGHTS, WIDTHS = np.linspace(1, 2, ROWS), np.linspace(3, 1, COLUMNS)


def box_rings():
    x, y = BOXES[:, [0, 2, 2, 0, 0]].ravel(), -BOXES[:, [1, 1, 3, 3, 1]].ravel()
    numbers = np.arange(len(BOXES))
    return Rings(x, y, numbers.repeat(5), numbers, np.zeros(len(BOXES), bool))


def box_shares():
    def overlaps(low, high, size):
        return (np.minimum(high, np.arange(size) + 1) - np.maximum(low, np.arange(size))).clip(0)

    return [
        np.outer(overlaps(top, bottom, ROWS), overlaps(left, right, COLUMNS))
        for left, top, right, bottom in BOXES
    ]


def statistics(values, shares, areas):
    kept = ~np.isnan(values) & (shares > 0)
    if not kept.any():
        return [0, *[np.nan] * 5]
    values, weights = values[kept].astype(float), (shares * areas)[kept]
    mean = np.average(values, weights=weights)
    std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return [shares[kept].sum(), values @ shares[kept], mean, std, values.min(), values.max()]


@pytest.mark.parametrize("weights", ["none", "area"])
@pytest.mark.parametrize("zones", ["boxes.gpkg", "parcels"])
def test_zonal_weights_by_share_and_area_under_a_mask_of_bits(run, write, monkeypatch, zones, weights):
    monkeypatch.setattr(
        zonal, "read_zones", lambda *_, **__: SimpleNamespace(ids=np.arange(len(BOXES)), path="a")
    )
    monkeypatch.setattr(zonal, "rings_on", lambda *_: box_rings())
    monkeypatch.setattr(zonal, "cell_areas", lambda _: CellAreas(HEIGHTS, WIDTHS))
    values, random = noise((3, ROWS, COLUMNS), 0.2), np.random.default_rng(0)
    flags, parcels = random.integers(0, 64, values.shape, np.uint16), random.integers(0, 3, (ROWS, COLUMNS))
    store = write(on_utm(None, 1, 0, 0, v=values, qa=flags, parcels=parcels), y=16, x=100)
    params = {"variable": "v", "zones": zones, "weights": weights, "mask": "qa", "drop_bits": 4}
    table = run("zonal", store, {"batch_size": 1}, **params)[1].table().to_pandas()
    shares = [1.0 * (parcels == zone) for zone in range(3)] if zones == "parcels" else box_shares()
    areas = np.outer(HEIGHTS, WIDTHS) if weights == "area" else 1
    expected = [
        statistics(layer, own, areas) for layer in np.where(flags & 16, np.nan, values) for own in shares
    ]
    close(table[["count", "sum", "mean", "std", "min", "max"]], expected, 1e-9, 1e-9)


def test_sample_takes_each_points_pixel_from_variables_in_unlike_chunks(run, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows, columns = random.integers(ROWS, size=60), random.integers(COLUMNS, size=60)
    monkeypatch.setattr(sample, "read_points", lambda *_, **__: SimpleNamespace(columns={"n": np.arange(60)}))
    monkeypatch.setattr(sample, "locate", lambda *_: (rows, columns))
    values, heights = (
        noise((5, ROWS, COLUMNS), 0.1),
        random.integers(999, size=(ROWS, COLUMNS), dtype=np.int16),
    )
    dataset = on_utm(None, v=values, height=heights).transpose("x", "time", "y")
    encoding = {"v": {"chunks": (32, 2, 16)}, "height": {"chunks": (50, 7)}}
    dataset.to_zarr(tmp_path / "in.zarr", encoding=encoding, consolidated=False)
    table = run("sample", tmp_path / "in.zarr", {"batch_size": "16KiB"}, points="any.csv")[1].table()
    np.testing.assert_array_equal(table["v"], values[:, rows, columns].T.ravel())
    np.testing.assert_array_equal(table["height"], heights[rows, columns].repeat(5))


@pytest.mark.parametrize("source", [zonal_tallies.CUDA, zonal_tallies.SPANS_CUDA], ids=["zones", "spans"])
def test_the_kernels_compile_with_areas(source):
    assert "error" not in compile_cuda(source, BY_AREA=1, VALUE="double")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_span_kernel_gives_the_cpus_tallies_under_sanitizers(tmp_path):
    (tmp_path / "span_tallies.cu").write_text(zonal_tallies.SPANS_CUDA.text(BY_AREA=1))
    main, program = Path(ROOT, "tests/support/span_tallies_on_host.cpp"), tmp_path / "program"
    checks = ["-fsanitize=address,bounds", "-fno-sanitize-recover=all", "-fno-strict-aliasing"]
    subprocess.run(["g++", "-std=c++17", "-w", *checks, f"-I{tmp_path}", main, "-o", program], check=True)
    grid = MapGrid("v", MapAxis("y", -np.arange(ROWS + 1.0)), MapAxis("x", np.arange(COLUMNS + 1.0)), None)
    region = slice(0, ROWS), slice(0, COLUMNS)
    ((spans, shares),) = make_outlines(box_rings(), len(BOXES), grid).spans(np.arange(3), *region)
    values, areas = noise((3, ROWS * COLUMNS), 0.2), np.outer(HEIGHTS, WIDTHS).ravel()
    expected = np.tile(zonal_tallies.EMPTY_TALLY, (3, 3, 1))
    tally_spans(values, areas, spans, shares, expected)
    given = [np.array([len(spans), 3, *values.shape]), values, areas, spans, shares]
    quiet = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    found = subprocess.check_output([program], input=b"".join(each.tobytes() for each in given), env=quiet)
    close(np.frombuffer(found).reshape(3, 3, 5), expected, 1e-10, 1e-10)
