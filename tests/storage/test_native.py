"""The compiled loop: fuzzed with bounds checks, and without a place for its cache."""

import os
import subprocess
import sys

from headrace.storage.native.jit import entry
from support import ROOT


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def test_mutated_frames_and_indexes_end_as_they_do_in_python():
    assert len(run_python("-m", "storage.fuzz", "150", NUMBA_BOUNDSCHECK="1").splitlines()) == 5


def test_code_is_compiled_even_where_no_folder_can_cache_it(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # How Numba tries a folder.
    compiled = entry(lambda number: number + 1)
    assert (compiled(1), compiled.stats.cache_path) == (2, None)
