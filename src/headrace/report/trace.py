"""Spans as a timeline in the Trace Event format, which Perfetto opens."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from headrace.engine.metrics.record import Span
from headrace.report.folder import replace_file

TRACE = "trace.json"

_TRACK_ORDER = ("reader", "upload", "lane", "writer", "flusher", "commit")
_START = attrgetter("start")


def write_trace(out: str | Path, spans: Mapping[str, Sequence[Span]]) -> Path:
    """Write `trace.json`: a process for each worker and a thread for each track, timed from the first span."""
    origin = min((min(map(_START, own)) for own in spans.values() if own), default=0.0)
    events, thread = [], len(spans)  # Perfetto wants every thread's number to be unlike any other number.
    for process, (worker, own) in enumerate(spans.items(), 1):
        events.append(_about("process_name", process, 0, worker))
        for track, on_track in _tracks(own):
            thread += 1
            events.append(_about("thread_name", process, thread, track))
            events += _slices(on_track, f'"ph":"X","pid":{process},"tid":{thread}', origin)
    head = f'{{"displayTimeUnit":"ms","otherData":{{"unix_seconds":{origin!r}}},"traceEvents":[\n'
    return replace_file(Path(out) / TRACE, [head.encode(), ",\n".join(events).encode(), b"\n]}\n"])


def _about(kind: str, process: int, thread: int, name: str) -> str:
    return json.dumps({"name": kind, "ph": "M", "pid": process, "tid": thread, "args": {"name": name}})


def _tracks(spans: Sequence[Span]) -> list[tuple[str, list[Span]]]:
    """In the order in which data flows, with `reader 2` before `reader 10`."""
    tracks = defaultdict(list)
    for span in spans:
        tracks[span.track].append(span)

    def place(track: str) -> tuple[int, str, int]:
        kind = re.sub(r"\W*\d+$", "", track)
        return (*_TRACK_ORDER, kind).index(kind), kind, len(track)

    return [(track, tracks[track]) for track in sorted(sorted(tracks), key=place)]


def _slices(spans: list[Span], where: str, origin: float) -> Iterator[str]:
    """Formatted by hand, because every run waits for this and `json.dumps` is slower."""
    heads = {stage: f'{{"name":{json.dumps(stage)},{where}' for stage in {span.stage for span in spans}}
    free_us = 0
    for stage, _, start, end, part, batch, size_bytes in sorted(spans, key=_START):
        start_us, end_us = int((start - origin) * 1e6), int((end - origin) * 1e6)
        # A stream's clock and the host's differ by microseconds, and Perfetto drops slices that overlap.
        start_us = start_us if start_us > free_us else free_us
        free_us = end_us if end_us > start_us else start_us
        yield (
            f'{heads[stage]},"ts":{start_us},"dur":{free_us - start_us},'
            f'"args":{{"part":{part},"batch":{batch},"bytes":{size_bytes}}}}}'
        )
