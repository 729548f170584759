import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace.errors import InputError
from headrace.workloads.ecology import calc
from headrace.workloads.ecology.formulas.operations import FUNCTIONS, OPERATIONS
from headrace.workloads.ecology.formulas.parsing import parse
from support.kernels_on_host import run_kernels_on_host
from support.nvrtc import compile_cuda
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, close, cube, scene


def parsed(text):
    return parse(text, lambda name: False, lambda name: False)


def on_host(text, **values):
    formula = parsed(text)
    with np.errstate(all="ignore"):
        return formula.on_host([np.float64(values[name]) for name in formula.variables])


RANDOM = np.random.default_rng(0)
VALUES = {"a": RANDOM.normal(size=50), "b": RANDOM.uniform(1, 9, 50), "q": RANDOM.integers(-99, 99, 50)}
NUMBERS = st.recursive(
    st.sampled_from(["a", "b", "q", "2", "0.3", "pi", "(q & 12)", "(q >> 2 | 1)", "(~q ^ q << 3)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*"]), inner)
        | st.builds("({} {} (1 + abs({})))".format, inner, st.sampled_from(["/", "//", "%"]), inner)
        | st.builds("{}({})".format, st.sampled_from(["-", "sin", "tanh", "floor", "sign", "arctan"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["minimum", "maximum", "hypot"]), inner, inner)
        | st.builds("(sqrt(abs({})) ** 1.5)".format, inner)
        | st.builds(
            "where(({} {} a) | ~(b > 5), {}, b)".format, inner, st.sampled_from(["<", ">=", "!="]), inner
        )
    ),
    max_leaves=12,
)


@given(NUMBERS)
@settings(max_examples=150)
def test_a_formula_gives_what_numpy_gives(text):
    close(on_host(f"{text} + a", **VALUES), eval(f"{text} + a", vars(np) | VALUES), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(
    "text",
    ["1 / a", "a / a", "1 // a", "1 % a", "a ** -1", "n ** a", "1 ** n", "n > a", "where(n > 0, 1, 2)", "min(a, n)",
     "n & 1", "(a + 0.5) & 1", "a or n", "not n", "1 << a - 1"],
)  # fmt: skip
def test_nan_passes_through_and_division_by_zero_is_nan(text):
    assert np.isnan(on_host(text, a=[0], n=[np.nan])).all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("where(isnan(n), a, n)", [1, 2, 3]),
        ("1 < a <= 2", [0, 1, 0]),
        ("a > 1 and not a == 3 or a == 1", [1, 1, 0]),
        ("(a > 1) + (a > 2)", [0, 1, 2]),
        ("max(a, 2, 5 - a * 2)", [3, 2, 3]),
        ("a & 2 == 0", [1, 0, 0]),
    ],
)
def test_truths_are_ones_and_zeros(text, expected):
    assert on_host(text, a=[1, 2, 3], n=[np.nan] * 3).tolist() == expected


@pytest.mark.parametrize(
    "text",
    ["open('ran', 'w')", "__import__('os').mkdir('ran')", "a.real", "a[0]", "(lambda: a)()", "[a for a in a]",
     "f'{a}'", "(b := a)", "a; a", "a if a else a", "sqrt(a, out=a)", "sqrt(*a)", "a @ a", "a in a", "'x' * a",
     "1j * a", "a\0", "", "sqrt(a, a)", "a > 0 & a < 1", "1 + 1", "-" * 9000 + "a", "(" * 500 + "a" + ")" * 500,
     "a+" * 9000 + "a", "(0 < " * 40 + "a" + " < 1)" * 40],
    ids=lambda text: repr(text[:20]),
)  # fmt: skip
def test_anything_else_is_refused_and_nothing_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="formula"):
        parsed(text)
    assert not list(tmp_path.iterdir())


def test_no_text_of_a_formula_reaches_the_compiler():
    assert parsed("asm + 1  # } trap(); {").in_cuda() == parsed("a+1").in_cuda()


def test_variables_are_decoded_and_meet_by_dimension_name(maps, write):
    packed = np.uint16([[[0, 60000], [3, 4]], [[5, 6], [7, 8]]])
    data = cube(packed, after([0, 1]), w=packed[::-1]).assign_coords(y=[10.0, 20.0], x=[0, 1])
    data["v"].attrs = {"scale_factor": 0.1, "_FillValue": 0}
    other = scene(height=np.int16([[1, 2], [3, 4]])).assign_coords(y=[20.0, 10.0], x=[0, 1])
    names = {"dem": f"{write(other.transpose())}/height"}
    found = maps(
        "calc", write(data, y=1), formula="y + w * w - v / dem", variables=names, output="z", units="m"
    )
    expected = xr.decode_cf(data).pipe(
        lambda d: d.w.astype(float) ** 2 + d.y - d.v / other.height.sortby("y")
    )
    close(found["z"], expected)
    assert (found["z"].dims, found["z"].units) == (("time", "y", "x"), "m")


def test_a_layer_goes_by_the_name_that_sample_and_export_give_it(maps, write, tmp_path, device):
    bio, dem = np.arange(12.0).reshape(3, 2, 2), np.float32([[1, 2], [3, 4]])
    data = scene(dem=dem).assign(bio=(("bioclim", "y", "x"), bio)).assign_coords(bioclim=[1, 5, 12])
    found = maps("calc", write(data, bioclim=1), formula="dem + bio_12 / (bio_1 + 10)")
    close(found["value"], dem + bio[2] / (bio[0] + 10))
    assert "bioclim" not in found.coords
    params = {"variable": "bio", "window": 1, "statistics": "max", "formula": "max_12 - max_5"}
    chained = headrace.run(
        "focal,calc", write(data), tmp_path / "c", params=params, chain=True, device=device
    )
    close(chained.dataset()["value"], bio[2] - bio[1])


def test_a_float32_equals_the_number_that_it_was_written_as(maps, write):
    found = maps("calc", write(scene(v=np.float32([0.1, -0.1, 0.2]))), formula="(v == 0.1) + (-0.1 == v)")
    assert found["value"].values.tolist() == [[1, 1, 0]]


def test_slips_are_named(write, refusal, run):
    store = write(scene(nir=[1, 2]).assign_coords(x=[0, 1]))
    assert "nir" in refusal("calc", store, formula="nri * 2")
    assert "coordinate" in refusal("calc", store, formula="nir", output="x")
    assert "with **" in run("calc", store, formula="nir ^ 2")[1].card["warnings"][0]


ODD = [np.nan, np.inf, -np.inf, 0, 1, -1, 2, 0.5, -2.5, 0.1, 7, -12, 64, 2.0**53]
OPERATORS = "+ - * / // % ** << >> & | ^ < <= > >= == != and or"
TERMS = [
    *(f"a {operator} b" for operator in OPERATORS.split()),
    *("-a", "~a", "not a", "a ** 2 + 1e999", "a * -0.1"),
    *(f"{name}({', '.join('aba'[: OPERATIONS[each].operands])})" for name, each in FUNCTIONS.items()),
]
EVERY_OPERATION = " + ".join(f"where(term == {number}, {text}, 0)" for number, text in enumerate(TERMS))


def check_every_operation(maps, write):
    a, b = np.array(list(itertools.product(ODD, ODD))).T
    data = xr.Dataset(
        {"a": (("term", "x"), np.tile(a, (len(TERMS), 1))), "b": ("x", b), "qa": ("x", np.float32(b))}
    )
    store = write(data.assign_coords(term=range(len(TERMS))))
    found = maps("calc", store, formula=EVERY_OPERATION, mask="qa", drop_bits=[60])["value"].values
    for row, text in zip(found, TERMS, strict=True):
        expected = np.where(np.isfinite(b) & (np.trunc(b) >= 0), on_host(text, a=a, b=b), np.nan)
        np.testing.assert_allclose(row, expected, rtol=1e-13, err_msg=text)


def test_every_operation_meets_odd_values_alike_on_every_device(maps, write):
    assert set(OPERATIONS) <= set(parsed(EVERY_OPERATION).instructions)
    check_every_operation(maps, write)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_the_kernel_of_every_operation_compiles_and_is_right_on_the_host(maps, write, monkeypatch, tmp_path):
    macros = calc.kernel_macros(parsed(EVERY_OPERATION), [np.dtype(t) for t in "ddf"], np.dtype("f"))
    assert "error" not in compile_cuda(calc.CUDA, **macros)
    launched = run_kernels_on_host(calc.Calc, monkeypatch, tmp_path)
    check_every_operation(maps, write)
    assert set(launched) == {"calc", "masked"}
