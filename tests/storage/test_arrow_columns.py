import numpy as np
import pyarrow as pa
import pytest

from headrace.storage.writing.arrow_columns import arrow_column, column_values

NUMBERS = np.random.default_rng(0).integers(0, 100, (19, 6))
TEXTS = ["", "aspirin", "Ångström", "分子", "a\0b"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "M8[ns]"])
@pytest.mark.parametrize("view", [np.s_[:, 0], np.s_[:0, 0], np.s_[::-2, 1]])
def test_a_column_is_what_arrow_would_make(dtype, view):
    values = (NUMBERS % 3 if dtype == "?" else NUMBERS).astype(dtype)[view]
    column = arrow_column(values)
    column.validate(full=True)
    assert column.equals(pa.array(values))
    back = column_values(pa.chunked_array([column]))
    assert back.dtype == values.dtype
    np.testing.assert_array_equal(back, values)


def test_further_axes_become_lists_whatever_their_order_in_memory():
    values = np.asfortranarray(NUMBERS.reshape(19, 2, 3).astype("f4"))
    column = arrow_column(values)
    assert column.to_pylist() == values.tolist()
    np.testing.assert_array_equal(column_values(pa.chunked_array([column.slice(5)])), values[5:])


def test_nan_stays_a_number_and_a_null_becomes_nan():
    assert arrow_column(np.array([np.nan, 1])).null_count == 0
    np.testing.assert_array_equal(column_values(pa.chunked_array([[None, 1.0]])), [np.nan, 1])


@pytest.mark.parametrize("dtype", ["O", "T", "U"])
@pytest.mark.parametrize("repeats", [0, 1, 3000])
def test_text_is_kept(dtype, repeats):
    column = arrow_column(np.array(TEXTS * repeats, dtype))
    column.validate(full=True)
    assert column.equals(pa.array(TEXTS * repeats, pa.string()))


def test_other_objects_get_the_type_that_arrow_finds():
    assert arrow_column(np.array([1, None], object)).equals(pa.array([1, None]))
    assert arrow_column(np.array(["a", None], object)).equals(pa.array(["a", None]))


@pytest.mark.parametrize("texts", [["ALA", "GLY"], ["", "CA", "a\0b", "HG12"], [""]])
def test_names_in_ascii_are_kept_in_any_order_in_memory(texts):
    column = arrow_column(np.array(texts * 3)[::-1])
    column.validate(full=True)
    assert column.to_pylist() == (texts * 3)[::-1]
