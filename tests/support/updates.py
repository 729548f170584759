"""Holding an updated folder to a fresh run."""

import itertools
import os
import tempfile

import numpy as np
import xarray

import headrace


def assert_as_fresh(result, workload, store, later_params=(), **options):
    """Every result: values, coordinates and attributes. Merged floats may differ in their last bits.

    A store that an earlier headrace began does not note the `later_params`.
    """
    with tempfile.TemporaryDirectory() as folder:
        fresh = headrace.run(workload, store, folder, device="cpu", **options)
        assert result.card["workloads"] == fresh.card["workloads"]
        for name in (name for each in fresh.card["workloads"] for name in each["results"]):
            stem, _, suffix = name.rpartition(".")
            if suffix == "zarr":
                found, expected = result.dataset(stem), fresh.dataset(stem)
                for dataset, param in itertools.product((found, expected), later_params):
                    dataset.attrs["headrace"]["params"].pop(param, None)
                xarray.testing.assert_identical(found, expected)
                continue
            found, expected = result.table(stem), fresh.table(stem)
            assert found.schema.equals(expected.schema, check_metadata=True)
            for column in expected.column_names:
                values, wanted = (np.array(table[column].to_pylist()) for table in (found, expected))
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(values, wanted, rtol=1e-10)
                else:
                    np.testing.assert_array_equal(values, wanted)


def redone(result):
    """The share of the input that the run really read. The card's forecast must agree."""
    card = result.card
    share = card["input_bytes"] / sum(each["input_bytes"] for each in card["passes"])
    np.testing.assert_allclose(card["update"]["recomputed_share"], share, atol=1e-4)
    return share


def touch_later(path):
    later_ns = path.stat().st_mtime_ns + 10**9
    os.utime(path, ns=(later_ns, later_ns))
