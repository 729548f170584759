"""What the stages record about their own work. It is always on, and its size is bounded."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

STAGES = ("read", "decode", "upload", "assemble", "compute", "download", "write", "commit")
_SPAN_LIMIT = 20_000
_SAMPLE_LIMIT = 2048
_EPOCH_SECONDS = time.time() - time.perf_counter()


class Span(NamedTuple):
    stage: str
    track: str
    """The thread or stream, such as `reader 3`, `upload 3` or `lane 0`."""
    start: float
    """Seconds since 1970, so that workers share a timeline."""
    end: float
    part: int
    batch: int
    size_bytes: int


def _tally() -> defaultdict[str, float]:
    return defaultdict(int)


@dataclass
class Record:
    """Of a batch, a part or a worker. One thread at a time writes to it."""

    part: int = -1
    batch: int = -1
    counts: defaultdict[str, float] = field(default_factory=_tally)
    """Batches, chunks and bytes."""
    seconds: defaultdict[str, float] = field(default_factory=_tally)
    """Each stage's spans, summed over threads and streams."""
    held_seconds: defaultdict[str, float] = field(default_factory=_tally)
    """How long batches were held up by each stage. Batches pile up before the bottleneck."""
    samples: list[dict[str, float]] = field(default_factory=list)
    """`seconds` of single batches; thinned out in a long run."""
    spans: list[Span] = field(default_factory=list)
    """The first ones only, in a long run."""

    def span(self, stage: str, track: str, start: float, end: float, size_bytes: int = 0) -> None:
        """`start` and `end` are on the `time.perf_counter` clock."""
        self.seconds[stage] += end - start
        times = start + _EPOCH_SECONDS, end + _EPOCH_SECONDS
        self.spans.append(Span(stage, track, *times, self.part, self.batch, size_bytes))

    def add(self, other: "Record") -> None:
        for name in ("counts", "seconds", "held_seconds"):
            own = getattr(self, name)
            for key, value in getattr(other, name).items():
                own[key] += value
        self.samples += other.samples
        if len(self.samples) > _SAMPLE_LIMIT:
            del self.samples[1::2]
        if len(self.spans) < _SPAN_LIMIT:
            self.spans += other.spans


@dataclass(frozen=True)
class PartReport:
    """The small descriptor that a finished part sends back."""

    part: int
    worker: str
    device: str
    record: Record
    peak_device_bytes: int
