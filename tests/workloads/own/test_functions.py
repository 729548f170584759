import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import headrace
from headrace.errors import InputError, WorkloadError
from support.rasters import noise
from support.workloads import write_array


@headrace.over_rows
def spread(values, xp, ddof: int = 0):
    """Spread of each row."""
    return {"std": values.std(axis=1, ddof=ddof), "ends": xp.stack([values[:, 0], values[:, -1]], axis=1)}


@headrace.over_tiles(halo=1, boundary="reflect")
def ridge(v, xp):
    return xp.roll(v, 1, -1) - 2 * v + xp.roll(v, -1, -1)


@headrace.over_tiles
def warm_days(v, land, *, above: float):
    return ((v > above).sum(axis=0) * land).astype(np.uint16)


@pytest.fixture
def rows(tmp_path):
    values = noise((23, 9))
    return values, write_array(tmp_path / "rows.zarr", values, (4, 5))


@pytest.fixture
def cube(tmp_path):
    variables = {
        "v": (("time", "y", "x"), noise((4, 11, 13))),
        "mask": (("x", "y"), np.eye(13, 11, dtype="u1")),
    }
    dataset = xr.Dataset(variables, {"x": np.arange(13) * 10.0})
    dataset.chunk(time=1, y=4, x=5).to_zarr(tmp_path / "cube.zarr", consolidated=False)
    return dataset, tmp_path / "cube.zarr"


def test_a_function_over_rows_gives_a_table(rows, tmp_path, device):
    values, store = rows
    table = headrace.run(
        spread, store, tmp_path / "out", params={"ddof": 1}, device=device, batch_size=4
    ).table()
    assert table.column_names == ["row", "std", "ends"]
    np.testing.assert_allclose(table["std"], values.std(axis=1, ddof=1), rtol=1e-5)
    np.testing.assert_array_equal(table["ends"].to_pylist(), values[:, [0, -1]])


def test_a_function_over_tiles_may_leave_its_halo_in(cube, tmp_path, device):
    dataset, store = cube
    found = headrace.run(ridge, store, tmp_path / "out", device=device, batch_size="1B").dataset()
    np.testing.assert_allclose(found["ridge"], ndimage.convolve1d(dataset["v"], [1, -2, 1]), atol=1e-5)
    np.testing.assert_array_equal(found["x"], dataset["x"])


def test_a_function_over_tiles_may_reduce_whole_dimensions_and_take_other_arrays(cube, tmp_path, device):
    dataset, store = cube
    found = headrace.run(warm_days(above=0.1, land="mask"), store, tmp_path / "out", device=device).dataset()
    assert found["warm_days"].dtype == np.uint16
    np.testing.assert_array_equal(found["warm_days"], (dataset["v"] > 0.1).sum("time") * dataset["mask"])


def test_parameters_are_checked_like_those_of_a_class(cube, tmp_path):
    for params, message in [
        ({}, "'above' is required"),
        ({"above": "hot"}, "'hot'"),
        ({"abve": 1}, "mean 'above'"),
    ]:
        with pytest.raises(InputError, match=message):
            headrace.run(warm_days, cube[1], tmp_path / "out", params=params)


def test_an_exception_shows_the_users_line_and_the_batch(rows, tmp_path, device):
    (tmp_path / "mine.py").write_text(
        "import headrace\n\n@headrace.over_rows\ndef broken(values):\n    return values.reshape(5, 7, 11)\n"
    )
    with pytest.raises(WorkloadError) as caught:
        headrace.run(
            f"{tmp_path}/mine.py:broken", rows[1], tmp_path / "out", device=device, batch_size=4, prefetch=0
        )
    for expected in ("batch t 0:4", "ValueError", "mine.py, line 5", "return values.reshape(5, 7, 11)"):
        assert expected in str(caught.value)


def test_a_result_of_the_wrong_length_is_named(rows, tmp_path):
    with pytest.raises(WorkloadError, match=r"shape \(9,\), but the batch needs \(23,\)"):
        headrace.run(
            headrace.over_rows(lambda values: values.sum(axis=0)), rows[1], tmp_path / "out", batch_size=99
        )


@pytest.mark.slow
def test_a_function_from_a_file_runs_on_dask_workers(rows, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import headrace\n\n@headrace.over_rows\ndef total(values, scale=1):\n    return values.sum(1) * scale\n"
    )
    settings = {"device": "cpu", "workers": 2, "part_size": "1B", "params": {"scale": 2}}
    result = headrace.run(f"{tmp_path}/mine.py:total", rows[1], tmp_path / "out", **settings)
    np.testing.assert_allclose(result.table()["total"], rows[0].sum(axis=1) * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py:a", "", "no file"),
        ("mine.py:totl", "import headrace\ntotal = headrace.over_rows(lambda x: x)", "mean 'total'"),
        ("mine.py:a", "x = 1\nimport nowhere_at_all", "line 2"),
        ("mine.py:a", "def (", "SyntaxError"),
        ("mine.py", "", "Say which workload"),
    ],
)
def test_a_workload_that_cannot_be_loaded_is_refused(rows, tmp_path, name, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=message):
        headrace.run(f"{tmp_path}/{name}", rows[1], tmp_path / "out")


def test_an_entry_point_gives_a_workload_a_short_name(rows, tmp_path, monkeypatch):
    (tmp_path / "lab_tools.py").write_text(
        "import headrace\n@headrace.over_rows\ndef peak(x):\n    return x.max(1)\n"
    )
    (info := tmp_path / "lab_tools-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab-tools\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[headrace.workloads]\npeak = lab_tools:peak\n")
    monkeypatch.syspath_prepend(tmp_path)
    np.testing.assert_array_equal(
        headrace.run("peak", rows[1], tmp_path / "out").table()["peak"], rows[0].max(axis=1)
    )


def test_a_function_that_works_in_place_spoils_no_other_workload(rows, tmp_path, device):
    def zeroed(values):
        values *= 0
        return values[:, 0]

    result = headrace.run([headrace.over_rows(zeroed), spread], rows[1], tmp_path / "out", device=device)
    assert len(result.card["passes"]) == 1
    np.testing.assert_allclose(result.table("spread")["std"], rows[0].std(axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda values: values[:, 0] if values.min() < 0 else values[:, 0].astype(int), "Give it one type"),
        (lambda values: values[:, 0].astype(str), "return real numbers"),
        (lambda values: {"row": values[:, 0]}, "cannot be named 'row'"),
    ],
)
def test_a_result_that_could_not_be_stored_as_it_is_is_refused(rows, tmp_path, function, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.run(headrace.over_rows(function), rows[1], tmp_path / "out")


def test_arrays_without_dimension_names_line_up_by_their_last_axes(tmp_path):
    for name, values in {"v": noise((5, 6, 7)), "land": np.eye(6, 7)}.items():
        write_array(tmp_path / "in.zarr", values, (3,) * values.ndim, name=name, dimension_names=None)
    found = headrace.run(
        warm_days(above=0), tmp_path / "in.zarr", tmp_path / "out", batch_size="1B"
    ).dataset()
    np.testing.assert_array_equal(found["warm_days"], (noise((5, 6, 7)) > 0).sum(axis=0) * np.eye(6, 7))


def test_a_lone_input_that_is_named_like_a_coordinate_says_what_it_gets(tmp_path):
    @headrace.over_rows
    def double(x):
        return 2 * x

    data = xr.Dataset({"dem": ("x", [5.0, 7.0])}, {"x": [0.0, 1.0]})
    result = headrace.run(double, data, tmp_path / "unsaid", device="cpu")
    assert "gets the coordinate 'x'" in result.card["warnings"][0]
    for name in ("x", "dem"):
        result = headrace.run(double, data, tmp_path / name, params={"x": name}, device="cpu")
        assert result.table()["double"].to_pylist() == (2 * data[name]).values.tolist()
        assert result.card["warnings"] == []


def test_a_bare_function_is_told_its_decorators(tmp_path):
    with pytest.raises(headrace.InputError, match="Wrap a function in"):
        headrace.run(lambda x: x, xr.DataArray([1.0]), tmp_path)
