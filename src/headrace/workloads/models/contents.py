"""The size and a digest of the numbers that a model holds, whatever library it is from."""

import contextlib
import hashlib
import pickle
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from headrace.workload import Workload

_LONG_TEXT = 256
"""Longer text is taken for a serialised model, as LightGBM's is. Shorter text may be a path or a host's name."""
_SKIPPED = "skipped"


class Contents(pickle.Pickler):
    """Pickling is the one walk that reaches into every library's objects. Nothing is written."""

    def __init__(self, state: Any, *, with_digest: bool) -> None:
        super().__init__(_Nowhere(), protocol=4)
        self.size_bytes = 0
        self.is_partial = False
        """Whether some object could not be looked into."""
        self.settings: list[str] = _whole_numbers(state)
        """What else decides its answers, such as an estimator's number of neighbours."""
        self.training_layers: list[str] = []
        """The kinds of PyTorch layers that are in training mode, and so answer at random or by their batch."""
        self._hash = hashlib.sha256() if with_digest else None
        self._seen: dict[int, Any] = {}
        try:
            self.dump(state)
        except Exception:
            self.is_partial = True

    @property
    def digest(self) -> str | None:
        return self._hash.hexdigest() if self._hash else None

    def persistent_id(self, thing: Any) -> str | None:
        """Count what holds numbers. Any answer but None keeps the walk out of the thing."""
        if isinstance(thing, float):
            self._add(repr(thing).encode())
        elif isinstance(thing, bytes | bytearray):
            self._add(thing)
        elif isinstance(thing, str) and len(thing) > _LONG_TEXT:
            self._add(thing.encode(errors="replace"))
        elif _is_tensor(thing) or (isinstance(thing, np.ndarray) and not thing.dtype.hasobject):
            if id(thing) not in self._seen:
                self._seen[id(thing)] = thing  # Held, so that no other array gets its id.
                self._add_array(thing)
        elif not isinstance(thing, ModuleType | Workload):
            return None
        return _SKIPPED

    def reducer_override(self, thing: Any) -> Any:
        if thing is _holding:
            return NotImplemented
        if isinstance(thing, type | BuiltinFunctionType):
            return _holding, ()
        if isinstance(thing, FunctionType):
            return _holding, (), _captured(thing)
        if _is_torch_model(thing):  # Exported and scripted ones do not pickle.
            self.settings += _layers(thing)
            self.training_layers += _training_layers(thing)
            return _holding, (), [*thing.parameters(), *thing.buffers()]
        if _is_estimator(thing):
            with contextlib.suppress(AttributeError):  # A user's own estimator may not keep its parameters.
                self.settings.append(_settings(thing))
        try:
            reduced = thing.__reduce_ex__(4)
        except Exception:
            self.is_partial = True
            return _holding, ()
        return (_holding, ()) if isinstance(reduced, str) else (_holding, *reduced[1:5])

    def _add(self, content: Any) -> None:
        self.size_bytes += len(content)
        if self._hash:
            self._hash.update(content)

    def _add_array(self, array: Any) -> None:
        self.size_bytes += array.nbytes
        if not self._hash:
            return
        if _is_tensor(array):
            array = array.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
        # The bytes between a record's fields hold anything.
        for values in [array[name] for name in array.dtype.names] if array.dtype.names else [array]:
            self._hash.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class _Nowhere:
    def write(self, content: Any) -> None:
        return


def _holding() -> None:
    """Stands for every class and function, so that the walk needs none of them to be importable."""


def _captured(function: FunctionType) -> list[Any]:
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            values.append(cell.cell_contents)
    return values


def _whole_numbers(state: Any) -> list[str]:
    """Those in plain lists and tables, as a file of settings gives them. In other objects they may be counters."""
    found, waiting, seen = [], [state], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, int):
            found.append(str(value))
        elif isinstance(value, list | tuple | dict) and id(value) not in seen:
            seen.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value
    return found


def _is_estimator(thing: Any) -> bool:
    return "sklearn.base" in sys.modules and isinstance(thing, sys.modules["sklearn.base"].BaseEstimator)


def _settings(estimator: Any) -> str:
    """Its other attributes are left out, since some count its calls."""
    parameters = estimator.get_params(deep=False)
    chosen = [(name, value) for name, value in parameters.items() if name not in ("n_jobs", "verbose")]
    return _plain([estimator, chosen, getattr(estimator, "feature_names_in_", None)])


def _plain(value: Any) -> str:
    """Text that is the same in every process. Objects go by their names."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return f"[{', '.join(map(_plain, value))}]"
    if isinstance(value, dict):
        return _plain(list(value.items()))
    if isinstance(value, str | int | float | np.generic):
        return str(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _layers(network: Any) -> list[str]:
    if isinstance(network, sys.modules["torch"].export.ExportedProgram):
        return [str(node.target) for node in network.graph.nodes]
    return [getattr(layer, "original_name", type(layer).__name__) for layer in network.modules()]


def _training_layers(network: Any) -> list[str]:
    if isinstance(network, sys.modules["torch"].export.ExportedProgram):
        return []
    kinds = (kind for kind, layer in zip(_layers(network), network.modules(), strict=True) if layer.training)
    return [kind for kind in kinds if "Dropout" in kind or "BatchNorm" in kind]


def _is_tensor(thing: Any) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].Tensor)


def _is_torch_model(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module | torch.export.ExportedProgram)
