"""Having PyTorch work inside a lane. Nothing here imports it: a workload that uses it has done that."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from headrace.errors import DeviceMemoryError
from headrace.workload import Device


@contextmanager
def computing(device: Device, *, has_model: bool) -> Iterator[None]:
    """PyTorch queues its work on CuPy's current stream, so neither waits for the other, and keeps no gradients."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    with ExitStack() as stack, _memory_errors(device):
        if has_model:
            stack.enter_context(torch.no_grad())
        if device.kind == "cuda" and torch.cuda.is_initialized():
            stream = torch.cuda.ExternalStream(device.xp.cuda.get_current_stream().ptr, device.label)
            stack.enter_context(torch.cuda.stream(stream))
        yield


@contextmanager
def loading(device: Device) -> Iterator[None]:
    """A model is whole on the GPU by the end of the block, whichever streams its copies took."""
    with _memory_errors(device):
        yield
    if device.kind == "cuda":
        device.xp.cuda.runtime.deviceSynchronize()


@contextmanager
def _memory_errors(device: Device) -> Iterator[None]:
    """The engine answers headrace's own error with smaller batches."""
    try:
        yield
    except RuntimeError as error:
        if "torch" not in sys.modules or not isinstance(error, sys.modules["torch"].cuda.OutOfMemoryError):
            raise
        raise DeviceMemoryError(
            f"PyTorch ran out of memory on {device.label}. Free the GPU, or lower --batch-size or --prefetch."
        ) from error


@contextmanager
def one_thread() -> Iterator[None]:
    """On the CPU there is a lane for each core, with which PyTorch's own threads would only compete."""
    with ExitStack() as stack:
        torch = sys.modules.get("torch")
        if torch is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def take_arrays(state: Any, owner: object) -> None:
    """Where the state is a module, let it be called with a batch's arrays, for as long as `owner` lives."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(state, torch.nn.Module)
        and not isinstance(state, torch.jit.ScriptModule)
    ):
        hook = state.register_forward_pre_hook(_as_tensors, prepend=True)
        weakref.finalize(owner, hook.remove)  # The user may go on using the module.


def _as_tensors(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    return tuple(
        torch.from_dlpack(each)
        if hasattr(each, "__dlpack__") and not isinstance(each, torch.Tensor)
        else each
        for each in arguments
    )


def as_arrays(value: Any, xp: ModuleType) -> Any:
    """A tensor, or each tensor of a tuple, as an array of `xp` in the same memory. Anything else stays as it is."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, tuple):
        return tuple(as_arrays(item, xp) for item in value)
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
        tensor = tensor.float()
    if tensor.is_cuda and xp.__name__ == "cupy":
        return xp.from_dlpack(tensor)
    return xp.asarray(tensor.cpu().numpy())
