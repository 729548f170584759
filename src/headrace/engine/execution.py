"""One attempt at a prepared job: claim the folder, stream the parts that are missing, gather the results."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from headrace.devices.machine import open_device
from headrace.engine import results
from headrace.engine.card import Card, describe_job, describe_progress
from headrace.engine.driver import Runner, drive
from headrace.engine.ledger import CARD, Ledger, read_json
from headrace.engine.metrics import Metrics
from headrace.engine.partition import Coverage, volume
from headrace.engine.parts import Markers
from headrace.engine.pipeline import Engine
from headrace.engine.preparation import Prepared
from headrace.engine.record import PartReport
from headrace.engine.schedule import Schedule
from headrace.engine.steps import Step
from headrace.errors import HeadraceError, InputError
from headrace.outputs import Tiles
from headrace.storage.durable import sync, write_text, writing
from headrace.units import format_bytes

Progress = Callable[[int, int], None]
"""Called with the input bytes that are committed, and those of the whole job."""
StartRunner = Callable[[Step, Schedule], Runner]

log = logging.getLogger("headrace")


class Attempt:
    """Made by `attempt`, which holds the output folder meanwhile."""

    def __init__(self, prepared: Prepared, started: float) -> None:
        self.prepared, self.ledger = prepared, Ledger(prepared.job.out)
        self.metrics: dict[str, Metrics] = {}
        """By step, for those that had parts to run."""
        self._started, self._schedules = started, list(prepared.schedules)
        self._facts: dict[str, Any] = {}
        self._resumed = 0
        self._earlier_card: Card | None = None
        self.card: Card = {}

    def begin(self) -> None:
        prepared, ledger = self.prepared, self.ledger
        if ledger.manifest() != prepared.found:
            raise InputError(f"Another run has just used {ledger.out}. Run the same command again.")
        if prepared.resumes:
            ledger.clear_temporaries()
            with writing(ledger.out):
                self._forget_lost_arrays()
        else:
            ledger.start_afresh(prepared.manifest)
        total = sum(step.layout.grid.parts_total for step in prepared.steps)
        self._resumed = total - sum(len(self.pending(step)) for step in prepared.steps)
        published = all((ledger.out / name).exists() for name in prepared.manifest.results)
        if self._resumed == total and published and ledger.is_complete():
            self._earlier_card = read_json(ledger.out / CARD)
        else:
            self.write_card("running")

    def pending(self, step: Step) -> list[int]:
        finished = Markers(step).finished()
        return [part for part in range(step.layout.grid.parts_total) if part not in finished]

    def stream(self, start: StartRunner | None = None, progress: Progress | None = None) -> None:
        """Run every missing part; by default on an engine in this process."""
        steps = self.prepared.steps
        sizes = [Coverage(step.work, step.layout.grid).input_bytes for step in steps]
        for number, step in enumerate(steps):
            base, whole = sum(sizes[:number]), volume(tuple(slice(0, n) for n in step.work.extent))

            def tell(left: int, base: int = base, size: int = sizes[number], whole: int = whole) -> None:
                if progress:
                    progress(base + size * (whole - left) // whole, sum(sizes))

            self._stream_step(number, start or self._in_process, tell)

    def gather(self) -> Card:
        """Turn the markers into results. The card says `complete` only once they are durable."""
        if self._earlier_card:
            self.card = self._earlier_card | {"parts_resumed": self._resumed}
            write_text(self.ledger.out / CARD, json.dumps(self.card, indent=1))
            return self.card
        source, steps = self.prepared.source, self.prepared.steps
        for step in steps:
            with writing(self.ledger.out):
                step.temporaries.mkdir(exist_ok=True)
            step = results.with_earlier_results(step, steps, source)
            for member in (member for member in step.work.members if member.final):
                finished = results.finish(step, member, source)
                results.publish(step, member, finished, self.ledger.out)
                self._facts[member.name] = finished.facts
                for warning in finished.warnings:
                    source.warn(warning)
        with writing(self.ledger.out):
            self.ledger.discard(self.ledger.folder / "arrays")  # Only staged copies are left.
        self.ledger.clear_temporaries()
        return self.write_card("complete")

    def write_card(self, status: str, **more: Any) -> Card:
        self.card = {
            **describe_job(self.prepared, self._schedules, self._facts),
            "status": status,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            "parts_resumed": self._resumed,
            **describe_progress(self.metrics, time.perf_counter() - self._started),
            **more,
        }
        write_text(self.ledger.out / CARD, json.dumps(self.card, indent=1))
        return self.card

    def _in_process(self, step: Step, schedule: Schedule) -> Runner:
        return Engine(
            step, schedule, open_device(self.prepared.machine.devices[0]), self.prepared.job.settings
        )

    def _stream_step(self, number: int, start: StartRunner, tell: Callable[[int], None]) -> None:
        prepared, grid = self.prepared, self.prepared.steps[number].layout.grid
        step = prepared.steps[number]
        pending = self.pending(step)
        left = sum(volume(grid.part_region(part)) for part in pending)
        tell(left)
        if not pending:
            return
        if step.stages_a_copy:
            size = format_bytes(Coverage(step.work, grid).input_bytes)
            prepared.source.warn(
                f"All that one batch needs of {step.work.variables[0].name!r} exceeds the memory budget, so a copy in "
                f"smaller tiles is staged first: one more read, and up to {size} in {self.ledger.out} until the run "
                "ends. `headrace rechunk` makes such a copy to keep."
            )
        step = results.with_earlier_results(step, prepared.steps, prepared.source)
        results.make_room(step)
        metrics = self.metrics[step.name] = Metrics()

        def done(report: PartReport) -> None:
            nonlocal left
            metrics.add(report)
            left -= volume(grid.part_region(report.part))
            tell(left)

        begun, scheduler = time.perf_counter(), step.scheduler(prepared.machine, prepared.budget)
        try:
            self._schedules[number] = drive(
                lambda schedule: start(step, schedule),
                scheduler,
                self._schedules[number],
                lambda: self.pending(step),
                done,
                prepared.workers,
            )
        finally:
            metrics.seconds = time.perf_counter() - begun
            metrics.lanes = self._schedules[number].lanes * max(len(metrics.workers), 1)
        counts = metrics.total().counts
        if (
            len(pending) == grid.parts_total
            and counts["chunks"]
            and counts["filled_chunks"] == counts["chunks"]
        ):
            prepared.source.warn(
                f"No chunk of {', '.join(v.name for v in step.work.variables)} was found, so every value is the fill "
                "value. Check that the store was copied whole; a Zarr v2 store with nested folders must also "
                "declare its dimension_separator. --strict makes an absent chunk an error."
            )

    def _forget_lost_arrays(self) -> None:
        """Markers vouch for objects. Where the user has removed a store, its parts are done again."""
        steps, out = self.prepared.steps, self.ledger.out
        for step in sorted(steps, key=lambda step: step.stages_a_copy):
            stores = [step.store(member.name) for member in step.work.members if member.outputs(Tiles)]
            needed = not step.stages_a_copy or any(
                self.pending(other) for other in steps if not other.stages_a_copy
            )
            if needed and not all(store.exists() or (out / store.name).exists() for store in stores):
                (out / CARD).unlink(missing_ok=True)
                self.ledger.discard(Markers(step).folder)
            for store in stores if self.pending(step) else ():
                if (out / store.name).exists():  # It must not look finished while parts of it are not.
                    (out / CARD).unlink(missing_ok=True)
                    store.parent.mkdir(exist_ok=True)
                    (out / store.name).rename(store)
                    sync(out)


@contextmanager
def attempt(prepared: Prepared, started: float | None = None) -> Iterator[Attempt]:
    """`started`, on the `time.perf_counter` clock, is when the work that the card should count began."""
    own = Attempt(prepared, started or time.perf_counter())
    with own.ledger.claim():
        own.begin()
        try:
            yield own
        except BaseException as error:
            if own.card.get("status") == "running":
                with suppress(HeadraceError):  # The disk may be full; the card then still says `running`.
                    own.write_card(
                        "failed" if isinstance(error, Exception) else "interrupted", error=str(error)
                    )
            raise
