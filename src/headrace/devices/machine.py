"""Choosing devices, and the facts about a machine that planning needs."""

import ctypes
import functools
import importlib
import importlib.util
import os
import threading
from dataclasses import dataclass

from headrace.devices import nvcomp
from headrace.devices.cpu import CpuDevice
from headrace.devices.host import free_host_bytes, processor_name, usable_cores
from headrace.devices.interface import Device
from headrace.errors import InputError, install_command


@dataclass(frozen=True)
class Machine:
    kind: str
    """`cpu`, `cuda` or `test`."""
    devices: tuple[str, ...]
    """The label of each device to use."""
    name: str
    reason: str
    """Why this kind of device was chosen."""
    cores: int
    free_host_bytes: int
    free_device_bytes: int = 0
    decode_obstacle: str = ""
    """Why chunks cannot be decoded on the device, or nothing."""
    workers: int = 0
    """The worker processes of a running cluster, which this describes as a whole; 0 for this machine."""


def find_machine(device: str = "auto", turn: int | None = None) -> Machine:
    """This machine, with the devices that the `device` setting asks for; for a worker, the one whose turn it is."""
    kind, _, listed = device.partition(":")
    indexes = [int(index) for index in dict.fromkeys(listed.split(",")) if index]
    cores, free = usable_cores(), free_host_bytes()
    if kind == "test":
        labels = tuple(f"test:{index}" for index in _taken(indexes or [0], turn))
        return Machine(kind, labels, "simulated device", "asked for", cores, free, free // 2)
    obstacle = "asked for" if kind == "cpu" else gpu_obstacle()
    if obstacle and kind == "cuda":
        raise InputError(f"The device {device!r} cannot be used: {obstacle}. Or run with --device cpu.")
    if obstacle:
        return Machine("cpu", ("cpu",), processor_name(), obstacle, cores, free, 0, "the device is the CPU")
    reachable = _gpu_count()
    # A process reaches only one of the MIG instances that it is given, but workers can reach one each.
    count = max(reachable, sum(name.startswith("MIG-") for name in _visible_names()))
    if any(index >= count for index in indexes):
        raise InputError(f"There is no device {device!r}: the visible GPUs are numbered 0 to {count - 1}.")
    indexes = _taken(indexes or list(range(count if turn is None else reachable)), turn)
    if indexes[0] >= reachable:
        raise InputError(
            f"This process cannot reach {device!r}, which is not the first MIG instance. "
            f"Put {_visible_names()[indexes[0]]} first in CUDA_VISIBLE_DEVICES."
        )
    labels = tuple(f"cuda:{index}" for index in indexes)
    reason = "asked for" if kind == "cuda" else "a GPU is present"
    on_device = open_device(labels[0]).free_bytes()  # type: ignore[attr-defined]
    return Machine("cuda", labels, _gpu_name(indexes[0]), reason, cores, free, on_device, nvcomp.obstacle())


def visible_name(label: str) -> str:
    """How CUDA_VISIBLE_DEVICES names a GPU of this process: by number, UUID or MIG id."""
    kind, _, index = label.partition(":")
    if kind != "cuda":
        return label
    return names[int(index)] if (names := _visible_names()) else index


def worker_environment(label: str) -> dict[str, str]:
    """What makes a child process see this device alone."""
    return {"CUDA_VISIBLE_DEVICES": visible_name(label)} if label.startswith("cuda") else {}


def _visible_names() -> list[str]:
    return [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]


def _taken(indexes: list[int], turn: int | None) -> list[int]:
    return indexes if turn is None else [indexes[turn % len(indexes)]]


@functools.cache
def driver_version() -> int:
    """The newest CUDA that the NVIDIA driver supports, such as 13000; 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


@functools.cache
def gpu_obstacle() -> str:
    """Why no GPU can be used, and what to do about it; or nothing."""
    if not driver_version():
        return "no NVIDIA driver was found (`headrace doctor` says more)"
    if not importlib.util.find_spec("cupy"):
        extra = "cuda13" if driver_version() >= 13000 else "cuda12"
        return f"CuPy is not installed; install it with: {install_command(extra)}"
    try:
        return "" if _gpu_count() else "no GPU is visible; check CUDA_VISIBLE_DEVICES"
    except Exception as error:  # CuPy's import and its first call fail in many ways.
        return f"CuPy cannot reach a GPU ({' '.join(str(error).split()):.200}); see `headrace doctor`"


def _gpu_count() -> int:
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount())


@functools.cache
def _gpu_name(index: int) -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())


_lock = threading.Lock()
_devices: dict[str, Device] = {"cpu": CpuDevice()}
_PLUG_INS = {
    "cuda": ("headrace.devices.cuda", "CudaDevice"),
    "test": ("headrace.testing.device", "LateDevice"),
}


def open_device(label: str) -> Device:
    """The process's one `Device` for a label such as `cpu` or `cuda:0`."""
    with _lock:
        if label not in _devices:
            kind, _, index = label.partition(":")
            module, name = _PLUG_INS[kind]
            _devices[label] = getattr(importlib.import_module(module), name)(int(index))
        return _devices[label]
