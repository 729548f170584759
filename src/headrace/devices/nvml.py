"""What NVIDIA's management library says of a GPU. It only reads, and a card that will not say gives None."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_INTERVAL_SECONDS = 0.1  # The card itself averages over about this long.
_THROTTLING = {
    0x04: "the power limit",
    0x08: "a hardware slowdown",
    0x20: "its temperature",
    0x40: "its temperature",
    0x80: "the power supply's brake",
}


@dataclass(frozen=True)
class Reading:
    utilization_percent: float | None
    memory_utilization_percent: float | None
    sm_clock_mhz: float | None
    max_sm_clock_mhz: float | None
    power_watts: float | None
    power_limit_watts: float | None
    temperature_celsius: float | None
    link: str | None
    throttling: tuple[str, ...]


class Gauge:
    """Reads one card. `nvml` is the module `pynvml`."""

    def __init__(self, nvml: Any, bus: str) -> None:
        nvml.nvmlInit()
        self._nvml, self._handle = nvml, nvml.nvmlDeviceGetHandleByPciBusId(bus)
        self._lock, self._due = threading.Lock(), 0.0
        self._max_clock_mhz = self._ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)
        self._limit_watts = _watts(self._ask(nvml.nvmlDeviceGetEnforcedPowerLimit))
        generation = self._ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration)
        width = self._ask(nvml.nvmlDeviceGetCurrPcieLinkWidth)
        self._link = f"PCIe {generation} x{width}" if generation and width else None

    def read(self) -> Reading | None:
        """None if the last reading is still fresh, so that short parts do not pay for one each."""
        with self._lock:
            if time.perf_counter() < self._due:
                return None
            self._due = time.perf_counter() + _INTERVAL_SECONDS
        nvml = self._nvml
        rates = self._ask(nvml.nvmlDeviceGetUtilizationRates)
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return Reading(
            rates and rates.gpu,
            rates and rates.memory,
            self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            self._max_clock_mhz,
            _watts(self._ask(nvml.nvmlDeviceGetPowerUsage)),
            self._limit_watts,
            self._ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
            self._link,
            tuple(dict.fromkeys(reason for bit, reason in _THROTTLING.items() if reasons & bit)),
        )

    def _ask(self, query: Callable[..., Any], *args: int) -> Any:
        try:
            return query(self._handle, *args)
        except self._nvml.NVMLError:
            return None


def read_gpu(label: str) -> Reading | None:
    gauge = _gauge(label) if label.startswith("cuda:") else None
    return gauge.read() if gauge else None


def bus_of(label: str) -> str:
    """A GPU's PCI address, which unlike its number does not depend on CUDA_VISIBLE_DEVICES."""
    import cupy

    return str(cupy.cuda.Device(int(label.partition(":")[2])).pci_bus_id)


@functools.cache
def _gauge(label: str) -> Gauge | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        return Gauge(pynvml, bus_of(label))
    except pynvml.NVMLError:
        return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1e3
