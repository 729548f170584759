"""Sizes and durations, as people write and read them."""

import re

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "m": 60, "min": 60, "h": 3600}


def parse_bytes(size: str | int) -> int:
    """Bytes in ``"256MiB"``, ``"1.5GB"`` or a plain number."""
    match = _QUANTITY.fullmatch(str(size).lower())
    if not match or match[2] not in _BYTES or float(match[1]) * _BYTES[match[2]] < 1:
        raise ValueError(f"{size!r} is not a size; write one like 256MiB or 2GB")
    return round(float(match[1]) * _BYTES[match[2]])


def parse_seconds(duration: str | float) -> float:
    """Seconds in ``"60s"``, ``"5min"`` or a plain number."""
    match = _QUANTITY.fullmatch((duration if isinstance(duration, str) else f"{duration:f}").lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"{duration!r} is not a duration; write one like 60s or 5min")
    return float(match[1]) * _SECONDS[match[2]]


def format_bytes(count: float) -> str:
    """A size for people to read, to three or four figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{4 if count >= 999.5 else 3}g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def exact_bytes(count: int) -> str:
    """A size that `parse_bytes` reads back exactly."""
    for unit, size in (("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if count % size == 0:
            return f"{count // size}{unit}"
    return f"{count}B"


def format_rate(bytes_per_second: float) -> str:
    units = (("TB/s", 1e12), ("GB/s", 1e9), ("MB/s", 1e6))
    unit, size = next((pair for pair in units if bytes_per_second >= 0.9995 * pair[1]), ("kB/s", 1e3))
    return f"{bytes_per_second / size:.3g} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"
