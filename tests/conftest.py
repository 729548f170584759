import gc
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from headrace import pieces
from headrace.codecs.registry import device_decoder
from headrace.kernels import wait_for_kernels
from headrace.sources.compiling import compile_loops
from support import gpu_count

os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
os.environ.pop("PREFECT_API_URL", None)
# In the processes that start from here, idle threads of OpenBLAS and OpenMP sleep where they would spin.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts out ignoring it.
# Once loaded, the compiled loop reads small arrays too. Commands that tests start still read those in Python.
compile_loops()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import lives to the end, so it is never searched for garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not gpu_count():
        pytest.skip("needs a CUDA device and CuPy")
    for kind in (pieces.ZSTD, pieces.ZLIB):
        device_decoder(kind).is_compiled()
    wait_for_kernels()  # Otherwise the host would decode meanwhile.


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test sees the user's saved tunings, or another test's."""
    monkeypatch.setenv("HEADRACE_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def _no_rehearsal(request, monkeypatch):
    """A sweep ends by starting a process, which only the tests of its prediction need."""
    if "rehearsing" not in request.fixturenames:
        monkeypatch.setattr("headrace.tuning.rehearsal.starting_and_ending_seconds", lambda *_, direct: 1.0)


@pytest.fixture
def rehearsing():
    """Sweeps rehearse their command, as they do outside tests."""


@pytest.fixture(autouse=True)
def _no_flushing(request, monkeypatch):
    """Flushing is much of a tiny run's time, and only a power cut would miss it. Commands still flush."""
    if "flushing" not in request.fixturenames and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(os, "fsync", os.fstat)  # It refuses a closed descriptor too.


@pytest.fixture
def flushing():
    """Files are flushed to the disk, as they are outside tests."""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def _manuals_files(tmp_path_factory):
    from support import manual

    return manual.make_files(tmp_path_factory.mktemp("manual"))


@pytest.fixture
def lab(_manuals_files, tmp_path, monkeypatch):
    """The current folder, with small generated files under the names that the manual uses."""
    monkeypatch.chdir(shutil.copytree(_manuals_files, tmp_path / "lab"))
