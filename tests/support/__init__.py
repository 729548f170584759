"""Helpers that tests share."""

import functools
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("HEADRACE_TEST_DATA", ROOT.parent / "shared" / "data"))


def reference_data(relative):
    """A real input or answer that is kept outside the repository. The test skips without it."""
    if not (DATA / relative).exists():
        pytest.skip("reference data is absent; HEADRACE_TEST_DATA names its folder")
    return DATA / relative


@functools.cache
def gpu_count():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()
    except Exception:
        return 0
