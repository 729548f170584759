"""PyTorch models for `predict`: each maps (rows, features) to (rows,) or (rows, outputs)."""

import copy
import importlib
import io
import sys
import warnings
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from headrace.errors import InputError, blame
from headrace.units import MiB
from headrace.workload import Device
from headrace.workloads.models.features import Features, blocks
from headrace.workloads.models.model import Answer, Model
from headrace.workloads.models.pytorch import as_arrays

SUFFIXES = (".pt", ".pt2", ".pth")
_LAYER_BYTES = {"cpu": 2 * MiB, "cuda": 256 * MiB}
"""The model gets as many rows at once as make its widest layer this large."""
_LAYERS_HELD = 4
_EXPORT = 'torch.export.export(model.eval(), (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])'


def is_network(model: Any) -> bool:
    """Whether a model, or the file that holds it, is PyTorch's."""
    if isinstance(model, Path):
        return model.suffix.lower() in SUFFIXES
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def load_network(model: Any) -> Model:
    with warnings.catch_warnings(action="ignore"):  # Of formats that PyTorch means to drop.
        network = _read(model) if isinstance(model, Path) else model
    if not is_network(network):
        raise InputError(
            f"{model} holds a {type(network).__name__}, perhaps weights without their network. Load them into it, "
            f'and save it with torch.export.save({_EXPORT}, "model.pt2").'
        )
    return Network(network if isinstance(model, Path) else _copied(network))


def _torch() -> ModuleType:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise InputError("This model needs PyTorch. Install it with: pip install torch") from error


def _read(path: Path) -> Any:
    torch, names = _torch(), set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        return torch.jit.load(path, map_location="cpu")
    if names and "data.pkl" not in names:
        with path.open("rb") as file:
            return torch.export.load(file)
    return torch.load(path, map_location="cpu", weights_only=False)


class Network(Model):
    """`network` is an exported program or a module, which nobody else holds."""

    route, dtype = "pytorch", "float32"

    def __init__(self, network: Any, label: str = "cpu") -> None:
        torch = _torch()
        self.title, self._network, self._fixed_rows = type(network).__name__, network, 0
        if isinstance(network, torch.export.ExportedProgram):
            example = _example_input(network)
            from torch.export.passes import move_to_device_pass  # The graph names devices, as its weights do.

            self._module, self._dtype = move_to_device_pass(network, label).module(), example.dtype
            self._fixed_rows, count = (size if isinstance(size, int) else 0 for size in example.shape)
            self.feature_count = count or None
        else:
            self._module = network.to(label).eval()
            floats = (weights.dtype for weights in network.parameters() if weights.is_floating_point())
            self._dtype = next(floats, torch.float32)
        weights = list(self._module.parameters())
        self._widest: int = max((each.shape[0] for each in weights if each.ndim), default=1)
        self.row_seconds = 1e-7 + sum(each.numel() for each in weights) * 5e-11
        self.scratch_bytes = _LAYERS_HELD * _LAYER_BYTES["cpu"]
        self.dtype = "float64" if self._dtype == torch.float64 else "float32"

    def count_outputs(self, feature_count: int) -> int:
        torch, rows = _torch(), self._fixed_rows or 3
        try:
            with torch.no_grad():
                result = self._module(torch.ones(rows, feature_count, dtype=self._dtype))
        except Exception as error:
            raise InputError(
                f"The model cannot take rows of {feature_count} features. Name those that it was trained on. "
                f"{blame(error)}"
            ) from error
        if not isinstance(result, torch.Tensor) or result.ndim > 2 or result.shape[:1] != (rows,):
            found = f"the shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result)
            raise InputError(
                f"For {rows} rows the model gives {found}, but predict needs one tensor of (rows,) or "
                "(rows, outputs). Wrap the model, or write a workload with a setup of its own."
            )
        return int(result.numel() // rows)

    def gpu_row_bytes(self, feature_count: int) -> int:
        return 4 * (feature_count + _LAYERS_HELD * self._widest)

    def on(self, device: Device) -> Model:
        if not _torch().cuda.is_available():
            raise InputError(
                "This build of PyTorch cannot use the GPU. Install one for CUDA, or add --device cpu."
            )
        return Network(_copied(self._network), device.label)

    def answer(self, features: Features, outputs: int) -> Answer:
        torch, xp = _torch(), features.xp
        layer_bytes = _LAYER_BYTES["cpu" if xp is np else "cuda"]
        rows_each = self._fixed_rows or max(layer_bytes // (4 * max(self._widest, features.count)), 2)
        results = []
        for block in blocks(len(features), rows_each):
            values = torch.from_dlpack(features[block].unpacked())
            result = self._call(values.to(self._dtype))
            if not features.is_packed:  # A sum is finite only if all its terms are, and reads them once.
                is_whole = torch.isfinite(values.sum(dim=1, keepdim=True))
                result = torch.where(is_whole, result.to(getattr(torch, self.dtype)), torch.nan)
            results.append(result)
        return Answer(as_arrays(torch.cat(results).T, xp))

    def _call(self, values: Any) -> Any:
        """An export holds either for one number of rows, or for any from 2."""
        rows, least = len(values), self._fixed_rows or 2
        if rows < least:
            values = _torch().cat([values, values[:1].expand(least - rows, -1)])
        return self._module(values.contiguous()).reshape(len(values), -1)[:rows]


def _example_input(program: Any) -> Any:
    """The type and the shape of the only input, in which a free length is a symbol."""
    names = program.graph_signature.user_inputs
    examples = [
        node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names
    ]
    if len(examples) != 1 or len(getattr(examples[0], "shape", ())) != 2:
        raise InputError(
            "The exported model must take one tensor, of (rows, features). For any other, write a workload "
            "with a setup of its own."
        )
    if isinstance(examples[0].shape[0], int) and examples[0].shape[0] < 256:
        raise InputError(
            f"The model was exported for exactly {examples[0].shape[0]} rows at a time, which would be very slow. "
            f"Export it for any number: {_EXPORT}"
        )
    return examples[0]


def _copied(network: Any) -> Any:
    """Moving a network changes it. `deepcopy` gives a broken copy of an exported program."""
    torch, buffer = _torch(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if not isinstance(network, torch.export.ExportedProgram):
            return copy.deepcopy(network)
        torch.export.save(network, buffer)
        buffer.seek(0)
        return torch.export.load(buffer)
