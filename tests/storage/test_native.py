"""The compiled loop: fuzzed with bounds checks, and its checksum."""

import os
import subprocess
import sys

import numpy as np
import pytest

from headrace.codecs.crc32c import crc32c
from headrace.jit import entry
from headrace.storage.native import checksum, symbols
from headrace.storage.native.job import JOB
from support import ROOT


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_mutated_frames_and_indexes_end_as_they_do_in_python():
    assert len(run_python("-m", "storage.fuzz", "150", NUMBA_BOUNDSCHECK="1").splitlines()) == 5


@pytest.mark.skipif("crc32c" in symbols.missing, reason="google-crc32c's wheel exports no C function here")
def test_the_folded_checksum_equals_the_librarys_at_any_length_and_alignment():
    extend = entry(lambda jobs, crc, data: checksum.extend(jobs[0], crc, data))
    data, jobs = np.random.default_rng(0).integers(0, 256, 70_000, np.uint8), np.zeros(1, JOB)
    for end in (*range(1100), 65_536, 70_000):
        cut = end % 67
        assert extend(jobs, crc32c(data[:cut].tobytes()), data[cut:end]) == crc32c(data[:end].tobytes())
