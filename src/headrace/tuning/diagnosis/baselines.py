"""Trials that do not choose the winner: the serial baseline, and scaling over workers."""

import math
from typing import Any

from headrace.tuning.search.trials import Point, Trial
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.timer import WAVES
from headrace.units import exact_bytes


def time_baseline(evaluator: LiveEvaluator, best: Point, rate: float) -> Trial | None:
    """One reader, one batch at a time, decoded on the host. Its batch is the winner's, where time allows."""
    schedule = evaluator.space.schedule(best)
    device_decoding_gain = 8 if best.decode == "device" else 1
    slowest_rate = rate / (best.workers * max(schedule.readers, schedule.lanes) * device_decoding_gain)
    affordable_bytes = 2 ** round(slowest_rate * 2 * evaluator.seconds / WAVES).bit_length()
    size = best.batch_size if schedule.batch_bytes <= affordable_bytes else exact_bytes(affordable_bytes)
    point = evaluator.space.rule_of_thumb(
        {"batch_size": size, "prefetch": 0, "readers": 1, "workers": 1, "decode": "host"}, best.params
    )
    if evaluator.time_budget.left_seconds < 3 * evaluator.seconds or not evaluator.space.fits(point):
        return None
    trial = evaluator.run(point, "baseline", "the serial baseline", evaluator.seconds)
    return trial if trial.status == "ok" else None


def time_scaling(evaluator: LiveEvaluator, best: Point, rate: float) -> dict[str, Any] | None:
    """Strong scaling shares one sample among more workers; weak scaling gives each a sample of its own."""
    space, counts = evaluator.space, evaluator.space.worker_counts()
    if len(counts) < 2:
        return None
    schedule = space.schedule(best)
    batches_per_worker = max(
        math.ceil(rate / best.workers * evaluator.seconds / schedule.batch_bytes), WAVES * schedule.lanes
    )
    given = {
        name: value for name, value in best.settings().items() if name != "readers" or name in space.lists
    }
    curves: dict[str, list[tuple[int, float]]] = {"strong": [], "weak": []}
    for count in counts:
        point = space.rule_of_thumb(given | {"workers": count}, best.params)
        for kind, batches in (
            ("strong", batches_per_worker * counts[-1]),
            ("weak", batches_per_worker * count),
        ):
            likely_seconds = (batches / count + schedule.lanes) * schedule.batch_bytes * best.workers / rate
            if space.fits(point) and evaluator.time_budget.left_seconds > 2 * likely_seconds:
                trial = evaluator.run(point, "scaling", f"{kind} scaling", evaluator.seconds, batches=batches)
                if trial.status == "ok":
                    curves[kind].append((count, trial.input_bytes / trial.seconds))
    return {kind: _relative(curve) for kind, curve in curves.items()} if any(curves.values()) else None


def _relative(curve: list[tuple[int, float]]) -> list[dict[str, float]]:
    return [
        {
            "workers": count,
            "bytes_per_second": rate,
            "speedup": rate / curve[0][1],
            "efficiency": rate / curve[0][1] * curve[0][0] / count,
        }
        for count, rate in curve
    ]
