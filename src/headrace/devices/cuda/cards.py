"""What the NVIDIA driver says of its cards, and which CUDA extra suits them.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import ctypes
import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

Capability = tuple[int, int]

OLDEST_FOR_KERNELS: Capability = (6, 0)
"""Older cards cannot add doubles atomically, as several of the kernels do."""
OLDEST_FOR_CUDA_13: Capability = (7, 5)
OLDEST_FOR_NVCOMP: Capability = (7, 0)

_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG instance of one."""

    name: str
    capability: Capability
    uuid: str
    """The same in every process, whatever number Slurm or CUDA_VISIBLE_DEVICES gives the card."""

    def __str__(self) -> str:
        return f"{self.name} (compute capability {dotted(self.capability)})"


def dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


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
def visible_cards() -> tuple[Card, ...]:
    """The cards that this process can reach, in CUDA's order. It starts the driver, but opens no context."""
    if driver_version() < 12000:
        return ()
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_read_card(driver, index) for index in range(count.value))


def open_first_card() -> None:
    """Make the context that CuPy will use. It takes most of a second, and holds no GIL."""
    if visible_cards() and visible_cards()[0].capability >= OLDEST_FOR_CUDA_13:
        driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        driver.cuDeviceGet(ctypes.byref(device), 0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


def suitable_extra(driver: int, cards: Sequence[Card]) -> str:
    """`cuda13` or `cuda12`; or nothing, if the driver is too old for both."""
    if driver < 12000:
        return ""
    needs_cuda_12 = any(OLDEST_FOR_KERNELS <= card.capability < OLDEST_FOR_CUDA_13 for card in cards)
    return "cuda12" if driver < 13000 or needs_cuda_12 else "cuda13"


def _read_card(driver: ctypes.CDLL, index: int) -> Card:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, device)
    driver.cuDeviceGetUuid_v2(identifier, device)  # The first version does not tell MIG instances apart.
    return Card(name.value.decode(), (major.value, minor.value), str(uuid.UUID(bytes=identifier.raw)))


if __name__ == "__main__":
    print(suitable_extra(driver_version(), visible_cards()))
