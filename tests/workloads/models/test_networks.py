"""PyTorch models: in `predict`, and in a workload's own `setup`."""

import gc
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import headrace
from headrace.testing import check_workload
from headrace.workloads.models.contents import Contents
from support.rasters import close, noise
from support.workloads import write_array

torch = pytest.importorskip("torch")
VALUES = noise((601, 6))


def network(outputs=1):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 32), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(32, outputs)
    return torch.nn.Sequential(*layers)


def expected(model, values=VALUES):
    return model.eval()(torch.from_numpy(values)).detach().numpy()


def exported(model, rows=None):
    shapes = None if rows else [{0: torch.export.Dim("rows")}]
    return torch.export.export(model.eval(), (torch.ones(rows or 4, 6),), dynamic_shapes=shapes)


def scripted(model, path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(model).save(path)


SAVERS = {
    "free.pt2": lambda model, path: torch.export.save(exported(model), path),
    "fixed.pt2": lambda model, path: torch.export.save(exported(model, 256), path),
    "scripted.pt": scripted,
    "whole.pt": torch.save,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVERS)
def test_predict_runs_a_saved_network_for_any_number_of_rows(name, tmp_path, device):
    SAVERS[name](network(3), tmp_path / name)
    values = VALUES.copy()
    values[5, 2] = np.nan
    store, params = write_array(tmp_path / "in.zarr", values, (300, 6)), {"model": tmp_path / name}
    result = headrace.run("predict", store, tmp_path / "out", params=params, device=device, batch_size=300)
    close(result.table()["prediction"].to_pylist(), expected(network(3), values), atol=1e-5)
    assert headrace.verify(tmp_path / "out").ok


def test_predict_maps_with_a_module_and_leaves_it_as_it_was(tmp_path, device):
    model, layers = network(), xr.DataArray(VALUES[:600].T.reshape(6, 20, 30), dims=("band", "y", "x"))
    maps = headrace.run("predict", layers, tmp_path, params={"model": model}, device=device).dataset()
    assert model.training
    close(maps["prediction"], expected(model)[:600].reshape(20, 30), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: network().state_dict(), "weights without their network"),
        (lambda: torch.nn.Linear(7, 1), "cannot take rows of 6 features"),
        (lambda: torch.nn.LSTM(6, 2), "needs one tensor"),
        (lambda: exported(network(), 4), "exactly 4 rows"),
    ],
)
def test_a_network_that_cannot_work_is_refused(model, message, tmp_path):
    made = model()
    (torch.export.save if isinstance(made, torch.export.ExportedProgram) else torch.save)(
        made, tmp_path / "m.pt2"
    )
    with pytest.raises(headrace.InputError, match=message):
        headrace.run("predict", xr.DataArray(VALUES), tmp_path / "out", params={"model": tmp_path / "m.pt2"})


class Score(headrace.Workload):
    weights: Path

    def plan(self, source):
        x = source.variable()
        return headrace.Plan({"x": headrace.Input(x, "f4")}, x.dims[:1], {"score": headrace.Rows("f4")})

    def setup(self, device):
        return torch.load(self.weights, device.label, weights_only=False).eval()

    def compute(self, batch):
        x = torch.from_dlpack(batch["x"])
        if batch.xp is np:
            assert x.data_ptr() == batch["x"].ctypes.data
        else:
            assert x.data_ptr() == batch["x"].data.ptr
            assert torch.cuda.current_stream().cuda_stream == batch.xp.cuda.get_current_stream().ptr
            torch.cuda._sleep(10**7)
        return {"score": batch.state(x)[:, 0]}


def test_a_float32_network_runs_on_the_lanes_stream_without_a_copy_and_verifies(tmp_path, device):
    torch.save(network(), tmp_path / "net.pt")
    store, score = write_array(tmp_path / "in.zarr", VALUES, (50, 6)), Score(weights=tmp_path / "net.pt")
    threads = torch.get_num_threads()
    result = headrace.run(score, store, tmp_path / "out", device=device, batch_size=50)
    assert torch.get_num_threads() == threads
    close(result.table()["score"], expected(network())[:, 0], atol=1e-5)
    assert headrace.verify(tmp_path / "out", workload=score).ok
    assert check_workload(score, store, device=device)


def test_a_module_takes_a_batchs_arrays_and_is_left_as_it_was(tmp_path, device):
    on_cpu = network().eval()

    @headrace.over_rows(
        setup=lambda device: on_cpu if device.kind == "cpu" else network().eval().to(device.label)
    )
    def score(x, state):
        return state(x)

    result = headrace.run(
        score, write_array(tmp_path / "in.zarr", VALUES, (50, 6)), tmp_path / "out", device=device
    )
    close(result.table()["score"].to_pylist(), expected(on_cpu), atol=1e-5)
    gc.collect()
    with pytest.raises(TypeError, match="must be Tensor"):
        on_cpu(VALUES)


@pytest.mark.parametrize("form", [lambda model: model, exported], ids=["module", "exported"])
@pytest.mark.slow
def test_networks_with_equal_weights_and_other_layers_are_told_apart(form):
    other = network()
    other[2] = torch.nn.Tanh()
    first, again, changed = (
        Contents(form(model), with_digest=False).settings for model in (network(), network(), other)
    )
    assert first == again != changed


@pytest.mark.parametrize("is_training", [True, False])
def test_a_network_that_is_left_in_training_mode_gives_a_warning(is_training, tmp_path):
    @headrace.over_rows(setup=lambda device: network().train(is_training))
    def score(x, state):
        return state(x)

    found = headrace.run(score, xr.DataArray(VALUES), tmp_path, device="cpu").card["warnings"]
    assert ["Dropout is in training mode" in warning for warning in found] == [True] * is_training
