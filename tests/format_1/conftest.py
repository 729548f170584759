import shutil

import pytest

from support import format_1


@pytest.fixture
def released(request, tmp_path, monkeypatch):
    """The working folder, with the release's stores, sweeps and saved tunings, and some of its runs.

    A test with the parameter `name` gets the runs and the store of that job. Any other gets every store, and the
    runs of three small jobs.
    """
    jobs, stores = ["rows", "tiles", "top"], None
    if "name" in request.fixturenames:
        name = request.getfixturevalue("name")
        _, store, _ = (format_1.JOBS["right"] | format_1.JOBS["wrong"])[name]
        jobs, stores = [name], [store]
    monkeypatch.chdir(format_1.unpack(tmp_path, jobs, stores))
    yield tmp_path
    shutil.rmtree(tmp_path)
