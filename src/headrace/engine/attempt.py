"""One attempt at a prepared job: stream the parts that are missing, gather the results."""

import functools
import math
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from headrace.engine import publish
from headrace.engine.card import Card, describe_job, describe_progress
from headrace.engine.executors.choose import Workers
from headrace.engine.executors.runner import submit_parts
from headrace.engine.metrics.record import PartReport
from headrace.engine.metrics.summary import Metrics
from headrace.engine.planning.grid import Coverage, volume
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Prepared
from headrace.engine.resume import format_1
from headrace.engine.resume.basis import Basis, read_bases, write_bases
from headrace.engine.resume.checks import parts_with_lost_objects
from headrace.engine.resume.folder import CARD, OutputFolder, read_json
from headrace.engine.resume.markers import Markers
from headrace.engine.resume.update import WARNING_START, Update, take_over, with_copied_stores
from headrace.engine.verdict import judge
from headrace.errors import DeviceFaultError, DeviceMemoryError, InputError
from headrace.storage.writing.durable import sync, writing
from headrace.units import format_bytes
from headrace.urls import redact

Progress = Callable[[int, int], None]
"""Called with the input bytes that are committed, and those of the whole job."""

_NOTHING_TO_DO = "Nothing has changed, so the results and these figures are those of the earlier run. "


class Attempt:
    """One try at a job. Use it while `output.claim()` is held.

    `started` is when the card's time began, on `time.perf_counter`.
    """

    def __init__(self, prepared: Prepared, started: float) -> None:
        self.prepared, self.output = prepared, OutputFolder(prepared.job.out)
        self.metrics: dict[str, Metrics] = {}
        """By step, for those that had parts to run."""
        self.card: Card = {}
        name = uuid.uuid4().hex[:12]
        self._steps = [replace(step, attempt=name) for step in prepared.steps]
        self._started, self._schedules = started, list(prepared.schedules)
        self._finished: dict[str, set[int]] = {step.name: set() for step in self._steps}
        self._facts: dict[str, Any] = {}
        self._last_streamed: Step | None = None
        """With the results of its earlier passes, which gathering then need not merge again."""
        self._resumed = 0
        self._warn = prepared.source.warn

    def begin(self) -> None:
        prepared, output = self.prepared, self.output
        if output.manifest() != prepared.found:
            raise InputError(f"Another run has just used {output.out}. Run the same command again.")
        output.clear_temporaries()
        output.keeps_results = prepared.manifest.updating
        if prepared.update:
            self._switch_to_update(prepared.update)
        elif prepared.resumes:
            if output.keeps_results:  # Later on, new markers would hide an edit since the update stopped.
                output.refuse_users_files(prepared.manifest.results, updating=True)
            self._migrate()
        else:
            output.start_afresh(prepared.manifest)
            # If a power cut loses this file, the next attempt writes it, or the next update does all again.
            write_bases(output.working / "parts", self._bases(), durably=False)
            self.write_card("running")
            return
        for step in self._steps:
            self._read_markers(step)
        with writing(output.out):
            if output.is_complete():  # An update may have been killed just before it removed these.
                output.discard(output.working / "arrays")
            for step in sorted(self._steps, key=lambda step: step.stages_a_copy):
                self._reconcile(step)
            self._resumed = sum(map(len, self._finished.values()))
            if not prepared.update:
                self._renew_bases()
            if output.is_complete() and all(
                (output.out / name).exists() for name in prepared.manifest.results
            ):
                self.card = _with_nothing_to_do(read_json(output.out / CARD) or {}, self._resumed)
                return
            output.withdraw()
        self.write_card("running")

    def _migrate(self) -> None:
        found, manifest = self.prepared.found, self.prepared.manifest
        if found and found.format == 1:
            for step in self._steps:
                self._forget(step, format_1.parts_with_infinite_means(step))
        if manifest != found:  # The one found has an older format, or was written by another Python.
            self.output.write_manifest(manifest)

    def _bases(self) -> dict[str, Basis]:
        return {step.name: self.prepared.basis_of(step) for step in self._steps}

    def _renew_bases(self) -> None:
        """The input of a missing part may have changed since the run began, and older runs have no bases."""
        parts = self.output.working / "parts"
        if any(map(self._count_pending, self._steps)) or not read_bases(parts):
            write_bases(parts, self._bases())

    def _switch_to_update(self, update: Update) -> None:
        """From here on the folder holds an unfinished run of the new input, beside the earlier results."""
        found, draft = self.prepared.found, self._steps[0].temporaries / "update"
        assert found
        with writing(self.output.out):
            (draft / "arrays").mkdir(parents=True)
            write_bases(draft / "parts", self._bases())
            for kept in update.kept.values():
                if kept.parts:
                    take_over(kept, self.output, found, draft)
        self.output.switch(draft, self.prepared.manifest)

    def pending(self, step: Step) -> list[int]:
        finished = self._finished[step.name]
        return [part for part in range(step.layout.grid.parts_total) if part not in finished]

    def _count_pending(self, step: Step) -> int:
        return step.layout.grid.parts_total - len(self._finished[step.name])

    def stream(self, workers: Workers, progress: Progress | None = None) -> None:
        """Run every missing part."""
        prepared, steps = self.prepared, self._steps
        workers.start(prepared.machine, min(prepared.workers, max(map(self._count_pending, steps))))
        sizes = [Coverage(step.work, step.layout.grid).input_bytes for step in steps]

        def report_progress(number: int, positions_left: int) -> None:
            if progress:
                positions = math.prod(steps[number].work.extent)
                step_bytes = sizes[number] * (positions - positions_left) // positions
                progress(sum(sizes[:number]) + step_bytes, sum(sizes))

        for number in range(len(steps)):
            self._stream_step(number, workers, functools.partial(report_progress, number))

    def gather(self) -> Card:
        """Turn the markers into results. The card says `complete` only once they are durable."""
        if self.card["status"] == "complete":
            return self._save(self.card)
        if missing := sum(map(self._count_pending, self._steps)):
            raise InputError(
                f"{missing} parts of the run in {self.output.out} are missing. Stream them first."
            )
        updating = self.prepared.manifest.updating
        target = self._steps[0].temporaries / "results" if updating else self.output.out
        for step in self._steps:
            with writing(self.output.out):
                step.temporaries.mkdir(parents=True, exist_ok=True)
                was_streamed = step.name in self.metrics
                for member in step.work.members:
                    if not was_streamed and member.final and step.store(member.name).exists():
                        publish.create_member_outputs(step, member)
                if updating:
                    target.mkdir(exist_ok=True)
                    step = with_copied_stores(step)
            self._warn_of_findings(step)
            if self._last_streamed and self._last_streamed.name == step.name:
                step = replace(step, work=self._last_streamed.work)
            else:
                step = publish.with_earlier_results(step, self._steps, self.prepared.source)
            for name, finished in publish.publish_all(step, self.prepared.source, target).items():
                self._facts[name] = finished.facts
                for warning in finished.warnings:
                    self._warn(warning)
        if updating:
            return self._end_update(target)
        self._clear_away()
        self._disown_unwritten_results()
        return self.write_card("complete")

    def _end_update(self, results: Path) -> Card:
        """Until the manifest says that the update is over, the same command does all of this again."""
        self.output.refuse_users_files(self.prepared.manifest.results, updating=True)
        self.output.replace_results(results, self.prepared.manifest.results)
        self._disown_unwritten_results()
        card = self.write_card("complete")
        self.output.write_manifest(replace(self.prepared.manifest, updating=False))
        self._clear_away()
        return card

    def _clear_away(self) -> None:
        """Of the arrays, only staged copies and second names of results are left."""
        with writing(self.output.out):
            self.output.discard(self.output.working / "arrays")
        self.output.clear_temporaries()

    def _warn_of_findings(self, step: Step) -> None:
        for number, variable in enumerate(step.work.variables):
            if step.formats[variable.location].finishes:
                for warning in variable.opener.warnings(Markers(step).findings(number)):
                    self._warn(warning)

    def _disown_unwritten_results(self) -> None:
        """Only now is it known whether a `finish` beside tiles gives a table."""
        manifest = self.prepared.manifest
        written = [name for name in manifest.results if (self.output.out / name).exists()]
        if written != manifest.results:
            self.prepared = replace(self.prepared, manifest=replace(manifest, results=written))
            self.output.write_manifest(self.prepared.manifest)

    def abandon(self, error: BaseException) -> bool:
        """Say in the card why the run stops, and return whether the card in the folder now says so."""
        if self.card.get("status") != "running":
            return False
        self.output.clear_temporaries()
        if isinstance(error, Exception):
            self.write_card("failed", error=redact(str(error)))
        else:
            self.write_card("interrupted", error="")
        if self.output.has_results():  # The earlier results keep their trace.
            self.metrics.clear()
        return True

    def write_card(self, status: str, **more: Any) -> Card:
        update = self.prepared.update
        card = {
            **describe_job(self.prepared, self._schedules, self._facts),
            "status": status,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            "parts_resumed": self._resumed,
            **({"update": update.for_card(self._steps)} if update else {}),
            **describe_progress(self.metrics, time.perf_counter() - self._started),
            **more,
        }
        return self._save(card | judge(card))

    def _save(self, card: Card) -> Card:
        self.output.write_card(card)
        self.card = card
        return card

    def _read_markers(self, step: Step) -> None:
        found = Markers(step).finished(self._finished[step.name])
        self._finished[step.name] = {part for part in found if part < step.layout.grid.parts_total}

    def _stream_step(self, number: int, workers: Workers, report_left: Callable[[int], None]) -> None:
        step, grid = self._steps[number], self._steps[number].layout.grid
        pending = self._count_pending(step)
        finished = sum(volume(grid.part_region(part)) for part in self._finished[step.name])
        left = math.prod(grid.extent) - finished
        report_left(left)
        if not pending:
            return
        if step.stages_a_copy and not step.work.members[0].stages_an_output:  # A chain has said so already.
            self._warn(_staging_notice(step))
        self._last_streamed = None  # Two steps' constants are never held at once.
        step = self._last_streamed = publish.with_earlier_results(step, self._steps, self.prepared.source)
        publish.create_outputs(step)
        metrics = self.metrics[step.name] = Metrics()

        def done(report: PartReport) -> None:
            nonlocal left
            self._finished[step.name].add(report.part)
            metrics.add(report)
            left -= volume(grid.part_region(report.part))
            report_left(left)

        begun = time.perf_counter()
        try:
            while self._count_pending(step):
                self._run_pending_parts(number, step, workers, done)
        finally:
            metrics.seconds = time.perf_counter() - begun
            metrics.lanes = self._schedules[number].lanes * max(len(metrics.workers), 1)
        if left:  # Some parts were committed by a worker that did not live to say so.
            report_left(0)
        counts = metrics.total().counts
        if pending == grid.parts_total and 0 < counts["chunks"] == counts["filled_chunks"]:
            self._warn(emptiness_notice(step))

    def _run_pending_parts(
        self, number: int, step: Step, workers: Workers, done: Callable[[PartReport], None]
    ) -> None:
        """Run the step's missing parts; or, after a fault that can be worked around, change its schedule."""
        schedule, prepared, markers = self._schedules[number], self.prepared, Markers(step)
        try:
            with closing(workers.runner(step, schedule)) as runner:
                submit_parts(
                    runner, self.pending(step), done, workers.window(schedule), self._warn, markers.has
                )
        except DeviceMemoryError as error:
            smaller = step.scheduler(prepared.machine, prepared.budget).halved(schedule)
            if not smaller:
                raise
            self._schedules[number] = smaller
            self._warn(f"{error} Trying {smaller.lanes} batches of {format_bytes(smaller.batch_bytes)}.")
        except DeviceFaultError as error:
            if schedule.decode != "device":
                raise
            self._decode_on_host(number)
            workers.renew()
            cause = str(error).partition(". Run the same")[0]
            self._warn(f"{cause}. The remaining parts run in a fresh process, with host decoding.")
        self._read_markers(step)

    def _decode_on_host(self, first: int) -> None:
        prepared = self.prepared
        for number, step in list(enumerate(self._steps))[first:]:
            if self._schedules[number].decode == "device":
                settings = prepared.job.settings.replace(decode="host")
                schedule = prepared.schedule(step, settings)
                self._schedules[number] = replace(
                    schedule, decode_reason="the device faulted while it decoded"
                )

    def _reconcile(self, step: Step) -> None:
        """Markers vouch for objects: where a store has been removed, its parts are done again.

        Results of a step that has parts to do leave the output folder, so that none looks finished.
        """
        output, out = self.output, self.output.out
        stores = [step.store(member) for member in step.layout.arrays]
        # A staged copy is discarded once the steps that read it are done.
        needed = not step.stages_a_copy or any(map(self._count_pending, self._steps))
        if needed and not all(self._where(store).exists() for store in stores):
            output.withdraw()
            output.discard(Markers(step).folder)
            self._finished[step.name] = set()
        if needed:
            self._forget_parts_with_lost_objects(step)
        if not self._count_pending(step) or output.keeps_results:
            return
        output.withdraw()
        for store in (store for store in stores if (out / store.name).exists()):
            store.parent.mkdir(exist_ok=True)
            (out / store.name).rename(store)
            sync(out)
        for member in step.work.members:
            for name in member.results:
                if name in self.prepared.manifest.results:
                    output.discard(out / name)

    def _where(self, store: Path) -> Path:
        """An unfinished store, or the result that it has become."""
        return store if store.exists() or self.output.keeps_results else self.output.out / store.name

    def _forget_parts_with_lost_objects(self, step: Step) -> None:
        finished = self._finished[step.name]
        if not finished:
            return
        for member in step.layout.arrays:
            store = self._where(step.store(member))
            lost = parts_with_lost_objects(step, member, store, finished)
            if lost:
                self.output.refuse_users_files([store.name])
                self._warn(f"Chunks of {store.name} were lost, so {len(lost)} of its parts are done again.")
                self._forget(step, lost)

    def _forget(self, step: Step, parts: set[int]) -> None:
        """Remove the markers of these parts, so that they are done again."""
        if not parts:
            return
        markers = Markers(step)
        with writing(markers.folder):
            self.output.withdraw()
            for part in parts:
                markers.path(part).unlink()
            sync(markers.folder)
        self._finished[step.name] -= parts


def _with_nothing_to_do(card: Card, parts: int) -> Card:
    """The card of a complete run, for a later one that finds all of it done."""
    return {key: value for key, value in card.items() if key != "update"} | {
        "parts_resumed": parts,
        "verdict": _NOTHING_TO_DO + card.get("verdict", "").removeprefix(_NOTHING_TO_DO),
        "warnings": [text for text in card.get("warnings", ()) if not text.startswith(WARNING_START)],
    }


def _staging_notice(step: Step) -> str:
    size = format_bytes(Coverage(step.work, step.layout.grid).input_bytes)
    return (
        f"All that one batch needs of {step.work.variables[0].name!r} exceeds the memory budget, so a copy in "
        f"smaller tiles is staged first: one more read, and up to {size} in {step.folder.parent} until the run "
        "ends. `headrace rechunk` makes such a copy to keep."
    )


def emptiness_notice(step: Step) -> str:
    return (
        f"No chunk of {', '.join(v.name for v in step.work.variables)} was found, so every value is the fill "
        "value. Check that the store was copied whole; a Zarr v2 store with nested folders must also "
        "declare its dimension_separator. --strict makes an absent chunk an error."
    )
