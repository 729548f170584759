"""Turning settings into a schedule that fits the budget: what the user fixed stays, and the rest gives way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from headrace.codecs.registry import device_decoder
from headrace.devices.machine import Machine
from headrace.engine.planning.grid import TOLERABLE_AMPLIFICATION, Box, Coverage, evened
from headrace.engine.planning.memory import (
    Budget,
    Formats,
    constant_bytes,
    kept_bytes,
    lane_bytes,
    merging_bytes,
    partial_bytes,
    stamp_bytes,
)
from headrace.engine.planning.notices import batch_size_notices
from headrace.engine.planning.part_layout import Layout
from headrace.engine.planning.passes import Pass
from headrace.engine.sinks.reductions import PARTIAL_COPIES
from headrace.errors import BudgetError
from headrace.settings import TUNED, Route, Settings
from headrace.storage.reader import STEP_BYTES, ChunkFormat
from headrace.units import GiB, KiB, MiB, format_bytes, parse_bytes

ASKED_FOR = "asked for"
SLAB_BYTES = 64 * MiB
"""Each slab costs half a millisecond of the GIL, so smaller ones cannot carry 30 GB/s."""
_DECODING_SLAB_BYTES = 16 * MiB  # A core decodes this in 30 ms; more would leave others idle at the end.
_LANE_SLAB_BYTES = 8 * MiB  # For a lane that reads for itself. There is one such lane for each core.
_RULE_OF_THUMB = {"cpu": (8 * MiB, None), "host": (512 * MiB, 5), "device": (GiB, 5)}
"""Batch bytes and prefetch, by route. The CPU computes a batch on every core."""
_COMPACT_RULE = (2 * GiB, 7, 256 * MiB)
"""Batch bytes, prefetch and slab bytes where every chunk reaches the device in under half its decoded size, as
XTC frames do. Their values pass so quickly that the waits between stages would otherwise leave readers idle."""
_FEWEST_BATCHES = {"host": 12, "device": 8}
"""The fewest batches into which a GPU's job is cut, by route. The first batch's reading and the last one's
writing overlap with nothing, but the GPU's decoder takes about as long for a small batch as for a large one."""
_SMALL_BATCH_BYTES = 32 * MiB
"""For a GPU. Below this, fewer batches in flight are better than smaller ones."""
_PARTS_HELD = 3


@dataclass(frozen=True)
class Schedule:
    """How one worker runs one pass."""

    batch: Box
    prefetch: int
    readers: int
    decode: Route
    decode_reason: str
    slab_bytes: int
    """Decoded bytes that a reader takes at once."""
    # What follows from the above.
    lanes: int = 1
    """Batches in flight."""
    writers: int = 0
    batch_bytes: int = 0
    most_chunks: tuple[int, ...] = ()
    """The most chunks in one batch, for each of the pass's fetches."""
    amplification: float = 1.0
    host_bytes: int = 0
    device_bytes: int = 0
    notices: tuple[str, ...] = field(default=(), compare=False)
    """Warnings for the user: each says how a setting that they gave was changed."""

    @property
    def slabs(self) -> int:
        """An upload takes a twentieth as long as filling its slab, so a few spare ones are enough."""
        return self.readers + max(self.readers // 4, 1)

    def group_chunks(self, form: ChunkFormat) -> int:
        block_bytes = form.block_bytes if self.decode == "device" else 0
        return max(self.slab_bytes // max(form.chunk_bytes, block_bytes), 1)


class Scheduler:
    """Makes schedules for one pass on one machine. `held_bytes` is what a part keeps of its partials."""

    def __init__(
        self,
        work: Pass,
        layout: Layout,
        formats: Formats,
        machine: Machine,
        budget: Budget,
        held_bytes: int = 0,
    ) -> None:
        self.work, self.layout, self.formats = work, layout, formats
        self.machine, self.budget, self._held_bytes = machine, budget, held_bytes
        self.coverage = Coverage(work, layout.grid)

    def fit(self, settings: Settings, preferred: Settings | None = None) -> Schedule:
        """`settings` are kept or refused. `preferred` ones, such as a saved tuning, shrink if they must."""
        wanted = _wanted(settings, preferred)
        schedule = self._wanted_schedule(wanted) if wanted.batch_size else self._filling_schedule(wanted)
        while not self._fits(schedule):
            smaller = next(self._smaller_schedules(schedule, settings), None)
            if smaller is None:
                raise self._budget_error(schedule, settings)
            schedule = self._with_memory_needs(smaller)
        return replace(
            schedule, notices=batch_size_notices(self.coverage, schedule.batch, settings.batch_size)
        )

    def for_one_lane(self, settings: Settings, preferred: Settings | None = None) -> Schedule:
        """The batches and the route that `fit` wants, for one lane that reads for itself. It may not fit."""
        wanted = self._choices(_wanted(settings, preferred))
        slab_bytes = min(1 << (self.coverage.bytes(wanted.batch) - 1).bit_length(), _LANE_SLAB_BYTES)
        notices = batch_size_notices(self.coverage, wanted.batch, settings.batch_size)
        return self._with_memory_needs(
            replace(wanted, prefetch=0, readers=1, slab_bytes=slab_bytes, notices=notices)
        )

    def halved(self, schedule: Schedule) -> Schedule | None:
        """The next thing to try after running out of device memory."""
        if math.prod(schedule.batch) > 1:
            return self._with_memory_needs(replace(schedule, batch=self._half(schedule.batch)))
        if schedule.lanes > 1:
            return self._with_memory_needs(replace(schedule, prefetch=schedule.lanes // 2 - 1))
        return None

    def _filling_schedule(self, settings: Settings) -> Schedule:
        """A GPU is fastest with as many bytes in flight as fit, and halving could leave half its budget unused."""
        schedule, in_flight_bytes = self._wanted_schedule(settings), math.inf
        while schedule.device_bytes > self.budget.device_bytes and in_flight_bytes > _SMALL_BATCH_BYTES:
            fitting_bytes = (
                schedule.lanes * schedule.batch_bytes * self.budget.device_bytes / schedule.device_bytes
            )
            in_flight_bytes = min(fitting_bytes, 0.9 * in_flight_bytes)
            schedule = self._wanted_schedule(settings, in_flight_bytes)
        return schedule

    def _wanted_schedule(self, settings: Settings, most_in_flight_bytes: float = math.inf) -> Schedule:
        return self._with_memory_needs(self._choices(settings, most_in_flight_bytes))

    def _choices(self, settings: Settings, most_in_flight_bytes: float = math.inf) -> Schedule:
        """A schedule without what follows from its first fields."""
        cores, on_cpu = self.budget.cores, self.machine.kind == "cpu"
        readers = settings.readers or min(cores if on_cpu or cores <= 4 else cores - 1, 32)
        decode, reason = self._route(settings.decode, readers)
        size, prefetch = _RULE_OF_THUMB["cpu" if on_cpu else decode]
        slab_limit = SLAB_BYTES
        if decode == "device" and all(
            2 * form.encoded_bytes < form.chunk_bytes for form in self.formats.values()
        ):
            size, prefetch, slab_limit = _COMPACT_RULE
        prefetch = settings.prefetch if settings.prefetch is not None else prefetch or cores
        size = int(min(size, max(most_in_flight_bytes / (prefetch + 1), _SMALL_BATCH_BYTES)))
        asked = settings.batch_size
        batch = self._batch_of_size(asked) if asked else self._usual_batch(size, prefetch + 1, decode)
        if decode == "device" and settings.prefetch is None:
            # Smaller batches, but as many streams in flight.
            prefetch = min(max(size * (prefetch + 1) // self.coverage.bytes(batch) - 1, prefetch), 11)
        decodes = decode == "host" and any(form.compressed for form in self.formats.values())
        # Work for every reader twice over, and no more pinning than the job is worth.
        share = min(self.coverage.bytes(batch) * (prefetch + 1) / 2, self.coverage.once_bytes / 8) / readers
        largest = _DECODING_SLAB_BYTES if on_cpu or decodes else slab_limit
        slab_bytes = 2 ** math.floor(math.log2(min(max(share, MiB), largest)))
        return Schedule(batch, prefetch, readers, decode, reason, slab_bytes)

    def _route(self, asked: Route | None, readers: int) -> tuple[Route, str]:
        forms = [self.formats[variable.location] for variable in self.work.variables]
        able = [form for form in forms if form.device_kinds]
        if asked == "host":
            return "host", ASKED_FOR
        if self.machine.decode_obstacle or not able:
            return "host", self.machine.decode_obstacle or forms[0].reason
        kinds = {kind for form in able for kind in form.device_kinds}
        for kind in sorted(kinds & self.machine.decoder_obstacles.keys()):
            return "host", self.machine.decoder_obstacles[kind]
        bytes_per_core = max(
            (form.piece_bytes or form.chunk_bytes) * device_decoder(kind).pieces_per_core
            for form in able
            for kind in form.device_kinds
        )
        size, prefetch = _RULE_OF_THUMB["device"]
        in_flight = min(self.coverage.once_bytes, self.budget.device_bytes / 6, size * ((prefetch or 0) + 1))
        if not asked and in_flight < bytes_per_core * readers:
            return "host", "too few chunks would be in flight to keep the GPU's decoder busy"
        stored = "compressed" if any(form.compressed for form in able) else "stored"
        return "device", ASKED_FOR if asked else f"{stored} chunks cross the link and the GPU decodes them"

    def _batch_of_size(self, size: int | str) -> Box:
        grid = self.layout.grid
        if isinstance(size, str):
            return self.coverage.box_of(parse_bytes(size), grid.part)
        return (min(max(round(size / grid.cell[0]), 1), grid.part[0]), *grid.part[1:]) if grid.part else ()

    def _usual_batch(self, size_bytes: float, lanes: int, decode: Route) -> Box:
        part = self.layout.grid.part
        if self.machine.kind == "cpu":  # Enough batches for every core, each of 5 ms to a second.
            rate = self.work.core_bytes_per_second
            size_bytes = min(size_bytes, rate, max(self.coverage.once_bytes / (4 * lanes), rate / 200))
        else:
            size_bytes = min(
                size_bytes, max(self.coverage.once_bytes / _FEWEST_BATCHES[decode], _SMALL_BATCH_BYTES)
            )
        return self.coverage.efficient(evened(self.coverage.box_of(size_bytes, part), part), part)

    def _half(self, batch: Box) -> Box:
        return self.coverage.box_of(self.coverage.cell_bytes * (math.prod(batch) // 2), batch)

    def _with_memory_needs(self, schedule: Schedule) -> Schedule:
        coverage, grid, batch = self.coverage, self.layout.grid, schedule.batch
        lanes = min(schedule.prefetch + 1, grid.batches_total(batch))
        in_lanes = lanes * lane_bytes(coverage, batch, self.formats, self.machine.kind, schedule.decode)
        objects = [array.object_bytes for arrays in self.layout.arrays.values() for array in arrays.values()]
        written = lanes * self.layout.written_bytes(batch)
        # A few more than the cores, since each waits for its downloads. Many more take the core of the GIL's holder.
        most_writers = schedule.readers + math.ceil(schedule.readers / 4)
        writers = min(most_writers, math.ceil(written / min(objects))) if objects else 0
        forms = self.formats.values()
        host = schedule.readers * max(form.scratch_bytes for form in forms)
        host += writers * 3 * max(objects, default=0)
        host += constant_bytes(self.work) + self._open_parts_bytes(lanes)
        if self.budget.device_bytes:
            host += lanes * PARTIAL_COPIES * partial_bytes(self.work, grid.lengths(batch))
            in_lanes += constant_bytes(self.work)
            slab = max(
                schedule.group_chunks(form)
                * (form.encoded_bytes if schedule.decode == "device" else form.slab_bytes)
                for form in forms
            )
            host += schedule.slabs * slab + lanes * download_slab_bytes(schedule)
            host += schedule.readers * STEP_BYTES
            in_lanes += writers * max(objects, default=0)
        return replace(
            schedule,
            lanes=lanes,
            writers=writers,
            batch_bytes=coverage.bytes(batch),
            most_chunks=tuple(coverage.most_chunks(batch_input, batch) for batch_input in self.work.fetches),
            amplification=coverage.amplification(batch),
            host_bytes=host if self.budget.device_bytes else host + in_lanes,
            device_bytes=in_lanes if self.budget.device_bytes else 0,
        )

    def _open_parts_bytes(self, lanes: int) -> int:
        """What parts hold in host memory until their commit."""
        grid = self.layout.grid
        lengths = grid.lengths(grid.part)
        rows = _PARTS_HELD * kept_bytes(self.work, lengths)
        if not self._held_bytes:  # The loader alone commits nothing.
            return rows
        merging = min(lanes + 2, grid.parts_total) * merging_bytes(self.work, lengths, self._held_bytes)
        return rows + merging + _PARTS_HELD * stamp_bytes(self.coverage, grid.part)

    def _fits(self, schedule: Schedule) -> bool:
        return (
            schedule.host_bytes <= self.budget.host_bytes
            and schedule.device_bytes <= self.budget.device_bytes
        )

    def _smaller_schedules(self, schedule: Schedule, fixed: Settings) -> Iterator[Schedule]:
        """Ways to need less, those that cost least speed first."""
        on_gpu = bool(self.budget.device_bytes)
        fewer_readers, smaller_slabs = [], []
        if schedule.readers > 1 and not fixed.readers:
            fewer_readers.append(replace(schedule, readers=schedule.readers // 2))
        if schedule.slab_bytes > 4 * KiB:
            smaller_slabs.append(replace(schedule, slab_bytes=schedule.slab_bytes // 2))
        if on_gpu and schedule.host_bytes > self.budget.host_bytes:
            if schedule.slab_bytes > MiB:
                yield from smaller_slabs + fewer_readers
            else:
                yield from fewer_readers + smaller_slabs
        half = self._half(schedule.batch) if math.prod(schedule.batch) > 1 and not fixed.batch_size else None
        tolerable = max(TOLERABLE_AMPLIFICATION, schedule.amplification)
        cheap = half and self.coverage.amplification(half) <= tolerable
        if half and cheap and schedule.batch_bytes > (_SMALL_BATCH_BYTES if on_gpu else MiB):
            yield replace(schedule, batch=half)
        if schedule.readers > schedule.lanes and not on_gpu:
            yield from fewer_readers
        if schedule.lanes > 2 and fixed.prefetch is None:
            yield replace(schedule, prefetch=max(schedule.lanes * 3 // 4 - 1, 1))
        if schedule.decode == "device" and not fixed.decode:
            yield replace(
                schedule, decode="host", decode_reason="the device budget leaves no room for the decoder"
            )
        if half and cheap:
            yield replace(schedule, batch=half)
        if schedule.lanes > 1 and fixed.prefetch is None:
            yield replace(schedule, prefetch=0)
        if half:
            yield replace(schedule, batch=half)
        yield from fewer_readers

    def _budget_error(self, least: Schedule, fixed: Settings) -> BudgetError:
        side = "device" if least.device_bytes > self.budget.device_bytes else "host"
        needed, allowed = (getattr(holder, f"{side}_bytes") for holder in (least, self.budget))
        lower = [
            f"--{name.replace('_', '-')}"
            for name, above in (
                ("batch_size", math.prod(least.batch)),
                ("prefetch", least.lanes),
                ("readers", least.readers * (side == "host")),
            )
            if getattr(fixed, name) is not None and above > 1
        ]
        largest = max(self.work.fetches, key=lambda batch_input: batch_input.chunk_bytes)
        other = f"lower {' or '.join(lower)}" if lower else "store the array in smaller chunks"
        partials = partial_bytes(self.work, self.layout.grid.lengths(least.batch))
        reductions = ""
        if partials > least.batch_bytes:
            reductions = f", and one batch's results take {format_bytes(partials)}"
        state_bytes = sum(member.state_bytes for member in self.work.members)
        if state_bytes > least.batch_bytes:
            reductions += f", and its model takes {format_bytes(state_bytes)}"
        batches = "batches" if least.lanes > 1 else "batch"
        return BudgetError(
            f"{self.work.name} needs {format_bytes(needed)} of {side} memory for {least.lanes} {batches} "
            f"of {format_bytes(least.batch_bytes)}, but the budget is "
            f"{format_bytes(allowed)}; a chunk of {largest.variable.name!r}, {largest.variable.chunks}, is "
            f"{format_bytes(largest.chunk_bytes)}{reductions}. Raise --{side}-memory, or {other}."
        )


def _wanted(settings: Settings, preferred: Settings | None) -> Settings:
    given = {name: getattr(settings, name) for name in TUNED if getattr(settings, name) is not None}
    return preferred.model_copy(update=given) if preferred else settings


def download_slab_bytes(schedule: Schedule) -> int:
    return min(schedule.slab_bytes, 2 * MiB)


def writer_slab_bytes(layout: Layout) -> int:
    """A writer compresses an object straight from its slab, unless the object is unusually large."""
    sizes = [array.object_bytes for arrays in layout.arrays.values() for array in arrays.values()]
    return min(max(sizes, default=0), 32 * MiB)
