"""One sweep from start to end: start up, search, examine the winner, and write it all down."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NoReturn

from headrace.devices.machine import open_device
from headrace.engine.card import Card, describe_job
from headrace.engine.command import run_command
from headrace.engine.executors.choose import Workers
from headrace.engine.metrics.record import Span
from headrace.engine.metrics.summary import describe_metrics
from headrace.engine.prepare import Planned, Prepared
from headrace.engine.resume.folder import OutputFolder
from headrace.errors import HeadraceError, StorageError
from headrace.job import make_workloads
from headrace.storage.writing.durable import remove, writing
from headrace.tuning import forecast, gain, rehearsal
from headrace.tuning.diagnosis import advice
from headrace.tuning.diagnosis.baselines import time_baseline, time_scaling
from headrace.tuning.diagnosis.counters import count_kernels
from headrace.tuning.diagnosis.probes import Probes
from headrace.tuning.lock import sole_use
from headrace.tuning.restrictions import flag_of, restrictions_of, save_tuning
from headrace.tuning.search.space import StepSpace
from headrace.tuning.search.strategy import Decision, search
from headrace.tuning.search.trials import Point
from headrace.tuning.sweep import Sweep, input_bytes, too_short
from headrace.tuning.sweep_files import SweepFiles
from headrace.tuning.timing.evaluator import (
    FAR_BEHIND,
    FIRST_LOOK_SHARE,
    LONGEST_TRIAL_SHARE,
    LiveEvaluator,
    trial_seconds,
)
from headrace.tuning.timing.runner import TrialRunner
from headrace.tuning.timing.time_budget import TimeBudget
from headrace.tuning.timing.timer import WAVES, Timing
from headrace.tuning.timing.warm_up import WarmUp, run_warm_up
from headrace.tuning.variants import Variants
from headrace.tuning.vary import time_varied
from headrace.units import format_bytes

Progress = Callable[[float, float], None]
"""Called with the seconds spent, and those of the budget."""
Timeline = Mapping[str, list[Span]]

_CEILING_TRIALS = 10
_JOB_FIELDS = (
    "format",
    "store",
    "source",
    "workloads",
    "hardware",
    "versions",
    "device_reason",
    "passes",
    "warnings",
)


def find_best_settings(
    sweep: Sweep, planned: Planned, progress: Progress | None = None
) -> tuple[Card, Timeline]:
    """The content of `tuning.json`, and the spans of the winner's last trial."""
    time_budget = TimeBudget(sweep.budget_seconds)
    with ExitStack() as held:
        with time_budget.paused():
            workers = held.enter_context(closing(sweep.workers(planned)))
            machine = workers.machine()
            sweep.check(planned, machine)
            held.enter_context(OutputFolder(sweep.job.out).claim())
            waited_seconds = 0.0 if machine.workers else held.enter_context(sole_use(machine))
            _clear(sweep)
            held.callback(_clear, sweep)
            held.callback(workers.close)  # The workers must have stopped writing first.
            # The sweep that was waited for held memory that is free now.
            prepared = sweep.prepare(planned, workers.machine() if waited_seconds else machine)
            tuner = _Tuner(sweep, planned, prepared, workers, time_budget, progress)
        return tuner.run(waited_seconds)


def _clear(sweep: Sweep) -> None:
    with writing(sweep.scratch):
        remove(sweep.scratch)


class _Tuner:
    def __init__(
        self,
        sweep: Sweep,
        planned: Planned,
        prepared: Prepared,
        workers: Workers,
        time_budget: TimeBudget,
        progress: Progress | None,
    ) -> None:
        self.sweep, self.planned, self.prepared, self.time_budget = sweep, planned, prepared, time_budget
        self._progress = progress or (lambda spent, budget: None)
        self.variants = Variants(sweep, planned, prepared)
        self.files = SweepFiles(sweep, planned, prepared.machine, self.variants.candidates)
        self._report_progress()
        step = self.variants.step(self.variants.default)
        space = StepSpace(step, prepared.machine, sweep.job.settings, sweep.lists, variants=self.variants)
        workers.start(prepared.machine, max(space.worker_counts()))
        self.warm_up = run_warm_up(TrialRunner(prepared, workers), space, sweep.budget_seconds)
        if self.warm_up.least_trial_seconds > sweep.budget_seconds:
            raise self._too_short()
        trial_runner = TrialRunner(prepared, workers, self.warm_up.uncached)
        self.evaluator = self._make_evaluator(trial_runner, space, self.warm_up)

    def _make_evaluator(self, trial_runner: TrialRunner, space: StepSpace, warm_up: WarmUp) -> LiveEvaluator:
        # A sweep that goes on must start from the same points as before.
        self._likely_rates = self.files.earlier_card.get("likely_rates") or warm_up.likely_rates()
        budget_seconds, listed = self.sweep.budget_seconds, len(space.listed)
        most_seconds = budget_seconds * min(LONGEST_TRIAL_SHARE / 2, 0.5 / listed)
        most_in_flight_bytes = {
            route: rate * most_seconds / (WAVES + 1)
            for route, rate in self._likely_rates.items()
            # No trial costs more than two runs of the whole job.
            if rate * most_seconds < 2 * input_bytes(space.step)
        }
        space = StepSpace(
            space.step, space.machine, space.settings, space.lists, most_in_flight_bytes, self.variants
        )
        seconds, earlier = trial_seconds(budget_seconds, listed), self.files.earlier_trials
        return LiveEvaluator(
            trial_runner,
            space,
            self.time_budget,
            seconds,
            self._likely_rates["host"],
            earlier,
            self._after_trial,
        )

    def run(self, waited_seconds: float) -> tuple[Card, Timeline]:
        def card(status: str) -> Card:
            job = describe_job(self.prepared, self.prepared.schedules, {})
            return {name: job[name] for name in _JOB_FIELDS} | {
                "status": status,
                "budget_seconds": self.sweep.budget_seconds,
                "seconds": self.time_budget.spent_seconds,
                "startup_seconds": self.planned.seconds + self.time_budget.paused_seconds - waited_seconds,
                "lock_wait_seconds": waited_seconds,
                "trials_total": len(self.evaluator.trials),
                "trials_resumed": len(self.files.earlier_trials),
                "likely_rates": self._likely_rates,
            }

        with self.time_budget.paused():
            self.files.begin(card("running"))
        try:
            decision = search(self.evaluator.space, self.evaluator) or self._no_winner()
            if decision.ended_early:
                self._end_soon()
            decision = gain.against_the_defaults(self.evaluator, decision)
            timing = self._timing_of(decision.best)
            findings = self._diagnose(decision, timing)
            findings = card("complete") | findings
            findings |= gain.describe_payback(findings, timing.job_bytes)
            findings["verdict"] = advice.write_verdict(findings)
            findings["advice"] = advice.rank_advice(findings, self.probes.diagnosis)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(HeadraceError):
                self.files.end(card(status) | {"error": str(error)}, self.evaluator.trials)
            raise
        self._progress(self.sweep.budget_seconds, self.sweep.budget_seconds)
        timeline = {name: worker.record.spans for name, worker in timing.metrics.workers.items()}
        return self.files.end(findings, self.evaluator.trials), timeline

    def _end_soon(self) -> None:
        """With nothing to gain, the diagnosis gets the rest of the first look's time, and enough for the ceilings."""
        evaluator, budget_seconds = self.evaluator, self.sweep.budget_seconds
        evaluator.seconds = evaluator.short_seconds
        least_seconds = self.time_budget.spent_seconds + _CEILING_TRIALS * evaluator.seconds
        aim_seconds = FIRST_LOOK_SHARE * budget_seconds - 2 * evaluator.seconds
        self.time_budget.budget_seconds = min(budget_seconds, max(aim_seconds, least_seconds))

    def _diagnose(self, decision: Decision, timing: Timing) -> Card:
        """Examine the winner, in the order of what a user would miss most, since the budget may end at any point."""
        evaluator, best, rate = self.evaluator, decision.best, decision.ranking.typical_rate(decision.best)
        settings = self.sweep.job.settings.replace(**best.settings())
        with self.time_budget.paused():  # None of this shrinks with the budget.
            planned = self.variants.planned(best.params)
            self.prepared = self.sweep.prepare(planned, self.prepared.machine, settings)
            saving = self._save(best)
            self._warn(decision)
            with planned.warnings_set_aside(silent=True):  # They would be old or untrue.
                opening_seconds = forecast.opening_seconds(evaluator, planned, self.prepared)
                more_seconds = forecast.gathering_seconds(evaluator.sample(best), planned.source, timing)
            varied = time_varied(self.sweep, evaluator, best, rate)
        baseline = time_baseline(evaluator, best, rate)
        evaluator.space.unload_others(best)
        self.probes = Probes(evaluator, best, timing)
        self.probes.ceilings()
        more_seconds += forecast.other_passes_seconds(evaluator, self.prepared, rate)
        scaling = time_scaling(evaluator, best, rate)
        self._report_progress()
        self.probes.comparisons()
        working_seconds = timing.job_bytes / rate + more_seconds + self.warm_up.staging_seconds
        prediction = self._prediction(timing, opening_seconds + working_seconds)
        serial_rate = baseline.bytes_per_second if baseline else None
        return {
            **self._describe_ranking(decision),
            **gain.describe_gain(evaluator, decision),
            "saving": saving,
            "bytes_per_second": rate,
            "bottleneck": advice.find_bottleneck(
                self.probes.diagnosis, timing.bottleneck, timing.steady_bytes_per_second
            ),
            "baseline": baseline and _rated(baseline.point, serial_rate),
            "serial_speedup": rate / serial_rate if serial_rate else None,
            "vary": varied,
            "prediction": prediction,
            "measured": describe_metrics([timing.metrics], timing.metrics.seconds),
            "diagnosis": advice.describe_diagnosis(self.probes.diagnosis, rate, self.warm_up.cache),
            "scaling": scaling,
            "counters": self._counters(best) if self.sweep.counters else None,
            **self._command(best, working_seconds, prediction["seconds"]),
        }

    def _describe_ranking(self, decision: Decision) -> Card:
        trials, ranking = self.evaluator.trials, decision.ranking
        overflowed = any(trial.status in ("out_of_memory", "over_budget") for trial in trials)
        fitted = [trial.batch_bytes for trial in trials if trial.bytes_per_second]
        return {
            "best": decision.best.keywords(),
            "spread": ranking.spread(decision.best),
            "ties": [_rated(point, ranking.typical_rate(point)) for point in decision.ties],
            "ended_early": decision.ended_early,
            "cut_short": decision.cut_short,
            "largest_batch_bytes": max(fitted) if overflowed else None,
            "untimed": decision.untimed,
        }

    def _prediction(self, timing: Timing, seconds: float) -> Card:
        """Of a call of `headrace.run` in a process that has already made one."""
        size, price = sum(map(input_bytes, self.prepared.steps)), self.sweep.price_per_hour
        return {
            "seconds": seconds,
            "input_bytes": size,
            "bytes_per_second": size / seconds,
            "price_per_hour": price,
            "cost": None if price is None else price * seconds / 3600,
            "basis": f"From trials of {format_bytes(timing.input_bytes)} of the job's {format_bytes(size)}.",
        }

    def _command(self, best: Point, working_seconds: float, call_seconds: float) -> Card:
        """The command with the winner, and its time. This comes last, since the sweep's workers make room for it."""
        sweep, machine = self.sweep, self.prepared.machine
        job = replace(
            sweep.job,
            workloads=make_workloads(sweep.job.workloads, dict(best.params)),
            settings=sweep.job.settings.replace(**best.settings()),
        )
        if job.reads_an_object:  # No command can name it.
            return {"command": "", "command_kind": "call", "command_seconds": call_seconds}
        with self.time_budget.paused():
            self.evaluator.trial_runner.workers.close()
            if not machine.workers:
                open_device(machine.devices[0]).expect(None)
            seconds = None
            try:
                rehearsed = rehearsal.Rehearsal(sweep, job, self.warm_up.uncached)
                seconds = working_seconds + rehearsal.starting_and_ending_seconds(
                    rehearsed, direct=sweep.direct
                )
            except HeadraceError as error:
                self.planned.source.warn(
                    f"The predicted time leaves out the command's start, since a rehearsal of it failed. {error}"
                )
        return {
            "command": run_command(job) + (" --direct" if sweep.direct else ""),
            "command_kind": "direct" if sweep.direct else "prefect",
            "command_seconds": seconds,
        }

    def _counters(self, best: Point) -> Card:
        with self.time_budget.paused():
            counted = count_kernels(self.evaluator.space, best)
        if counted["note"]:
            self.planned.source.warn(counted["note"])
        return counted

    def _timing_of(self, best: Point) -> Timing:
        """The winner's last timing; a new one if the budget ended before the winner was confirmed."""
        if best in self.evaluator.timings:
            return self.evaluator.timings[best]
        with self.evaluator.trial_runner.open_timer(
            self.evaluator.sample(best), self.evaluator.space.schedule(best), best.workers
        ) as timer:
            return timer.time(self.evaluator.seconds)

    def _save(self, best: Point) -> Card:
        """Save the winner for the runs that it cannot slow, and say which those are."""
        lists = self.sweep.lists
        if any(len(values) > 1 for values in lists.values()):
            return _not_saved("only the listed values were tried")
        fixed = {name: values[0] for name, values in lists.items()}
        if not self._was_judged(self.evaluator.space.untuned):
            return _not_saved("they were not compared with the rule of thumb, which takes a longer --budget")
        restrictions = restrictions_of(
            replace(self.sweep.job, settings=self.sweep.job.settings.replace(**fixed))
        )
        try:
            save_tuning(self.planned, self.prepared.machine, restrictions, best.keywords())
        except StorageError as error:
            self.planned.source.warn(
                f"Later runs will not pick up this tuning. {error} HEADRACE_HOME moves it."
            )
            return _not_saved("they could not be saved")
        flags = ", ".join(map(flag_of, restrictions))
        runs = f"Later runs with the same {flags}" if restrictions else "Later runs"
        return {"saved": True, "restrictions": restrictions, "text": f"{runs} pick these settings up."}

    def _was_judged(self, point: Point) -> bool:
        """Whether a trial timed this point, or found that it is far slower or cannot be used."""
        space = self.evaluator.space
        trials = [
            trial for trial in self.evaluator.trials if space.effect(trial.point) == space.effect(point)
        ]
        return any(trial.status != "dropped" or trial.detail == FAR_BEHIND for trial in trials)

    def _warn(self, decision: Decision) -> None:
        warn, space = self.planned.source.warn, self.evaluator.space
        if decision.untimed:
            warn(
                f"The budget did not reach {decision.untimed} of the {len(space.listed)} combinations. Raise --budget."
            )
        for trial in self.evaluator.trials:
            if trial.status == "mismatch":
                what = "Settings" if trial.point.params == self.variants.default else "Values of a Tunable"
                warn(f"{what} change this job's results, so some were ruled out. {trial.detail}")
                break
        if "device" in space.lists.get("decode", ()) and all(p.decode == "host" for p in space.listed):
            reason = space.unbounded(replace(decision.best, decode="device")).decode_reason
            warn(f"Every trial decoded on the host: {reason}.")
        sizes = {space.unbounded(point).batch_bytes for point in space.listed}
        if len(sizes) < len(space.lists.get("batch_size", ())):
            warn(
                "Some batch sizes come to the same, since a batch is whole chunks and at most one part (--part-size)."
            )

    def _no_winner(self) -> NoReturn:
        for trial in self.evaluator.trials:
            if trial.status != "dropped":
                raise HeadraceError(f"No trial succeeded. {trial.detail}")
        raise self._too_short()

    def _too_short(self) -> HeadraceError:
        return too_short(
            self.sweep.budget_seconds, 10 * max(self.warm_up.least_trial_seconds, self.sweep.budget_seconds)
        )

    def _after_trial(self) -> None:
        self.files.note(self.evaluator.trials)
        self._report_progress()

    def _report_progress(self) -> None:
        self._progress(
            min(self.time_budget.spent_seconds, self.sweep.budget_seconds), self.sweep.budget_seconds
        )


def _not_saved(reason: str) -> Card:
    return {
        "saved": False,
        "restrictions": {},
        "text": f"Later runs do not pick these settings up: {reason}.",
    }


def _rated(point: Point, bytes_per_second: float | None) -> Card:
    return {"settings": point.keywords(), "bytes_per_second": bytes_per_second}
