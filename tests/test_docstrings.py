"""Every public function and class says what it takes, gives and raises, and has an example that runs."""

import ast
import doctest
import inspect
import itertools
import pkgutil
import re
import sys

import numpy as np
import pytest
import xarray as xr

import headrace
import headrace.molecular
import headrace.testing
from headrace.workloads import BUILT_IN
from support import fingerprints, molecules, trajectories
from support.rasters import after, noise, scene

IMPORTERS = [f"headrace.importers.{kind}:import_{kind}" for kind in ("molecules", "raster", "trajectory")]
EXPORTED = [
    *(
        f"headrace:{name}"
        for name in headrace.__all__
        if not getattr(headrace, name).__module__.startswith("headrace.api")
    ),
    *(f"headrace.testing:{name}" for name in headrace.testing.__all__),
    *(f"headrace.molecular:{name}" for name in ("Frames", "Pairs", "System", "TrajectoryWorkload")),
    "headrace.outputs:Reduction",
    "headrace.workload:Room",
    "headrace.workload:BlockTable",
]
PUBLIC = [*EXPORTED, *BUILT_IN.values(), *IMPORTERS]


def section(thing, title):
    found = re.search(rf"^{title}:\n((?: .*\n?|\n)+)", inspect.cleandoc(thing.__doc__), re.MULTILINE)
    return found[1] if found else ""


def described_arguments(thing):
    """Those under `Args`, and the fields of a class that have a docstring of their own."""
    names = set(re.findall(r"^    \**(\w+): \S", section(thing, "Args"), re.MULTILINE))
    if hasattr(thing, "model_fields"):
        return names | {name for name, field in thing.model_fields.items() if field.description}
    if inspect.isclass(thing):
        body = ast.parse(inspect.getsource(thing)).body[0].body
        for field, following in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                names.add(field.target.id)
    return names


def arguments(thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    return set() if is_error else set(getattr(thing, "model_fields", inspect.signature(thing).parameters))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_its_arguments_result_and_errors(name):
    thing = pkgutil.resolve_name(name)
    assert arguments(thing) - described_arguments(thing) == set()
    titles = ["Example"]
    if inspect.isfunction(thing):
        titles += ["Returns", "Raises"]
    elif name in BUILT_IN.values():
        titles += ["Result", "Raises"]
    assert [title for title in titles if not section(thing, title)] == []


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The generated inputs that the examples name."""
    folder, dims = tmp_path_factory.mktemp("examples"), ("time", "y", "x")
    boxes = np.broadcast_to(np.eye(3, dtype=np.float32) * 40, (9, 3, 3))
    trajectories.write_store(folder / "md.zarr", trajectories.tumbling(9, 30), box=boxes, masses=np.ones(30))
    molecules.Peptide(frames=2, waters=0).write(folder / "peptide.zarr")
    fingerprints.write_store(folder / "library.zarr", fingerprints.random_fingerprints(50))
    fingerprints.write_store(folder / "queries.zarr", fingerprints.random_fingerprints(2, seed=1))
    values, months = noise((12, 6, 7)) + 5, {"time": after(15 + 30 * np.arange(12))}
    parcels = dims[1:], np.arange(42).reshape(6, 7) // 14
    datasets = {
        "dem.zarr": scene(dem=values[0]),
        "elevation.zarr": xr.Dataset(
            {"elevation": (("lat", "lon"), values[0])},
            {"lat": 47.0 + np.arange(6), "lon": 3.0 + np.arange(7)},
        ),
        "scenes.zarr": xr.Dataset(
            {"red": (dims, values), "nir": (dims, 2 * values), "parcels": parcels}, months
        ),
        "climate.zarr": xr.Dataset(
            {"prec": (dims, values), "tmin": (dims, values), "tmax": (dims, values + 9)}, months
        ),
    }
    for name, dataset in datasets.items():
        dataset.to_zarr(folder / name, consolidated=False)
    return folder


@pytest.mark.parametrize("name", [*EXPORTED, "headrace:rechunk", *BUILT_IN.values()])
def test_an_example_runs_and_prints_what_it_shows(name, stores, tmp_path, monkeypatch):
    """An example may use `np`, `headrace`, the names that it exports, and those of its own module."""
    for store in stores.iterdir():
        (tmp_path / store.name).symlink_to(store)
    monkeypatch.chdir(tmp_path)
    thing = pkgutil.resolve_name(name)
    names = vars(sys.modules[thing.__module__]) | {key: getattr(headrace, key) for key in headrace.__all__}
    names |= {"headrace": headrace, "np": np, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, None)
    if "sklearn" in "".join(line.source for line in example.examples):
        pytest.importorskip("sklearn")
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
