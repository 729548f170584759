"""An update: which parts of the run in a folder still hold for the input as it is now, and taking them over."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.engine.planning.grid import Coverage, volume
from headrace.engine.planning.growth import continued, with_short_tail
from headrace.engine.planning.inputs import chunk_table
from headrace.engine.planning.part_layout import Layout
from headrace.engine.planning.passes import earlier_name
from headrace.engine.planning.staging import layout_key
from headrace.engine.planning.step import Step, unfinished_store
from headrace.engine.resume import format_1
from headrace.engine.resume.basis import Basis, growing_files, read_bases
from headrace.engine.resume.checks import objects_of, parts_with_lost_objects
from headrace.engine.resume.folder import Manifest, OutputFolder
from headrace.engine.resume.identity import Key, describe_change
from headrace.engine.resume.markers import Markers, Stamps
from headrace.settings import Settings
from headrace.source import Variable
from headrace.storage.opening import open_reader
from headrace.storage.reader import ChunkReader
from headrace.storage.writing.durable import link_or_copy, sync_folders
from headrace.storage.writing.tiles import object_path

_CAUSES = {
    "whole": "each part reads all of {subject!r} along {detail!r}, where it had {before} positions and has {now}",
    "outputs": "its results have another shape or type",
    "uses": "`{detail}` changed, which {subject} works out from the input for every part, as from a reference frame",
    "earlier": "{subject} rests on an earlier pass over the whole input",
    "opaque": "the plan of {subject} holds a {detail}, in which a change cannot be seen; define `rests_on`",
    "reads": "each part reads values of {subject!r} that are new, changed or moved",
}
_ONE_PART = "the earlier run had finished only one part, and the input has changed"
_EDITED = "chunks of its result were changed after the run, or copied without their times"
WARNING_START = "The update computes "
"""How each warning about an update begins."""

Causes = Counter[tuple[str, str]]
"""How many parts are done again for each cause, which is a key's kind and a clause."""


@dataclass(frozen=True, eq=False)
class Kept:
    """What an update keeps of one step."""

    step: Step
    parts: dict[int, int]
    """For each part that is kept, the number that it had."""
    cause: str = ""
    """Why no part is kept."""
    edited: int = 0
    """How many parts are done again only because someone has written to their results."""


@dataclass(frozen=True, eq=False)
class Update:
    changes: list[str]
    """A sentence for each change of the input."""
    kept: dict[str, Kept]
    """By step."""

    def warnings(self) -> Iterator[str]:
        for name, kept in self.kept.items():
            if kept.cause and not kept.step.stages_a_copy:
                yield f"{WARNING_START}all of {name} again: {kept.cause}."
            elif kept.edited:
                yield f"{WARNING_START}{kept.edited} more of the parts of {name} again: {_EDITED}."

    def for_card(self, steps: Sequence[Step]) -> dict[str, Any]:
        total_bytes = kept_bytes = 0.0
        for step in steps:
            grid, size_bytes = step.layout.grid, Coverage(step.work, step.layout.grid).input_bytes
            parts = self.kept[step.name].parts if step.name in self.kept else ()
            total_bytes += size_bytes
            kept_bytes += (
                size_bytes * sum(volume(grid.part_region(p)) for p in parts) / math.prod(grid.extent)
            )
        return {
            "changes": self.changes,
            "recomputed_share": max(1 - kept_bytes / total_bytes, 0.0),
            "all_redone": {name: kept.cause for name, kept in self.kept.items() if kept.cause},
        }


class Comparison:
    """Holds the parts of the run in a folder to the steps of the same job on a changed input. Nothing is written.

    `same_identity` says that only stamps have changed.
    """

    def __init__(
        self,
        output: OutputFolder,
        found: Manifest,
        basis_of: Callable[[Step], Basis],
        settings: Settings,
        *,
        same_identity: bool,
    ) -> None:
        self._output, self._found, self._basis_of = output, found, basis_of
        self._settings, self._same_identity = settings, same_identity
        self._bases = read_bases(output.working / "parts")

    def kept(self, fresh_steps: Sequence[Step]) -> dict[str, Kept]:
        """`fresh_steps` are laid out as for an empty folder."""
        kept: dict[str, Kept] = {}
        for step in fresh_steps:
            cause = self._obstacle(step, kept)
            kept[step.name] = Kept(step, {}, cause) if cause else self._compared(step)
        return kept

    def _obstacle(self, step: Step, kept: Mapping[str, Kept]) -> str:
        """Why none of a step's parts can be kept, whatever they read."""
        for member in step.work.members:
            earlier = kept.get(earlier_name(member))
            if earlier and len(earlier.parts) < earlier.step.layout.grid.parts_total:
                return _CAUSES["earlier"].format(subject=member.name)
        if any(member.fusion for member in step.work.members) and any(
            map(step.is_staged, step.work.variables)
        ):
            return "it reads what an earlier pass of the chain has staged"
        was_staged = self._found.decisions.get(f"{step.name} staging")
        if was_staged or step.stages_a_copy or any(map(step.is_staged, step.work.variables)):
            return "it reads a staged copy of the input, which more memory would make needless"
        if step.name not in self._bases and not self._same_identity:
            if Markers(step).finished() == {0}:
                return _ONE_PART
            return "the folder does not say what its parts rest on, as when an earlier headrace wrote it"
        if layout_key(step.work) not in self._found.decisions:
            return "the work is now cut in another way"
        return ""

    def _compared(self, fresh: Step) -> Kept:
        before = replace(fresh, layout=Layout.from_json(self._found.decisions[layout_key(fresh.work)]))
        layout = continued(before.layout, fresh.layout)
        if layout is None:
            was_whole = before.layout.grid.parts_total == 1
            return Kept(fresh, {}, _ONE_PART if was_whole else "the input is now cut into other chunks")
        step = replace(fresh, layout=layout)
        for dim, length in enumerate(before.layout.grid.extent):
            if not self._settings.part_size and layout.grid.extent[dim] > length:
                step = with_short_tail(step, dim)
        pairs, causes = self._with_equal_basis(step, before)
        parts = self._with_equal_stamps(step, pairs)
        edited, markers = 0, Markers(step)
        for member in step.layout.arrays:
            store = _store_before(self._output, self._found, member)
            for part in parts_with_lost_objects(step, member, store, list(parts)):
                del parts[part]
            for part, old in list(parts.items()):
                committed_ns = markers.path(old).stat().st_mtime_ns
                if any(
                    path.stat().st_mtime_ns > committed_ns for path in objects_of(step, member, store, part)
                ):
                    del parts[part]
                    edited += 1
        if parts:
            return Kept(step, parts, edited=edited)
        return Kept(fresh, {}, _EDITED if edited else self._commonest_cause(before, causes))

    def _commonest_cause(self, before: Step, causes: Causes) -> str:
        (kind, cause), _ = max(causes.items(), key=lambda item: item[1], default=(("reads", ""), 0))
        if kind == "reads" and before.layout.grid.parts_total == 1:
            return _ONE_PART
        return cause or "each part reads chunks that have changed, or was lost"

    def _with_equal_basis(self, step: Step, before: Step) -> tuple[dict[int, int], Causes]:
        """The parts that have the region and the basis of a finished one, and why others have not."""
        finished = Markers(before).finished()
        if self._found.format == 1 and self._same_identity:
            finished -= format_1.parts_with_infinite_means(before)
        grid, old_grid = step.layout.grid, before.layout.grid
        by_corner = {_corner(before, part): part for part in finished if part < old_grid.parts_total}
        now, then = self._basis_of(step), self._bases.get(step.name)
        pairs, causes = {}, Causes()
        for part in range(grid.parts_total):
            old = by_corner.get(_corner(step, part))
            if old is None:
                continue
            keys = now.differences(part, then, old) if then else []
            if self._same_identity:  # The plan is then the same, though its last bits may differ by machine.
                keys = [key for key in keys if key.kind == "reads"]
            if keys and then:
                # Other values explain a changed plan better than the name of one of its constants does.
                key = next((key for key in keys if key.kind != "uses"), keys[0])
                causes[key.kind, _cause(key, then.value(key, old), now.value(key, part))] += 1
            elif grid.part_region(part) == old_grid.part_region(old):
                pairs[part] = old
        return pairs, causes

    def _with_equal_stamps(self, step: Step, pairs: dict[int, int]) -> dict[int, int]:
        markers, then = Markers(step), self._bases.get(step.name)
        rewritten = then.rewritten_files(growing_files(step)) if then else set()
        for number, variable in enumerate(step.work.variables if pairs else ()):
            with closing(open_reader(variable)) as reader:
                kept, goes_by_row = {}, then and _goes_by_row(variable)
                for part, old in pairs.items():
                    if goes_by_row:  # The basis has told of each row.
                        chunks = _chunks_of(step, variable, part)
                        holds = not rewritten or rewritten.isdisjoint(reader.files(chunks))
                    else:
                        chunks, stamps = markers.stamps(old, number)
                        holds = np.array_equal(reader.stamps(chunks), stamps)
                    if holds and not (self._settings.strict and reader.absent(chunks).any()):
                        kept[part] = old
                pairs = kept
        return pairs


def _cause(key: Key, before: Any, now: Any) -> str:
    if key.kind in _CAUSES:
        return _CAUSES[key.kind].format(**key._asdict(), before=before, now=now)
    return describe_change(key, before, now)


def _corner(step: Step, part: int) -> tuple[int, ...]:
    return tuple(side.start for side in step.layout.grid.part_region(part))


def _goes_by_row(variable: Variable) -> bool:
    return variable.opener is not None and variable.opener.by_row() is not None


def _chunks_of(step: Step, variable: Variable, part: int) -> Any:
    region, form = step.layout.grid.part_region(part), step.formats[variable.location]
    fetches = [fetch for fetch in step.work.fetches if fetch.variable.location == variable.location]
    return np.concatenate([chunk_table(fetch.cover(region, form)[0]) for fetch in fetches])


def _store_before(output: OutputFolder, found: Manifest, member: str) -> Path:
    """The store for whose objects the folder's markers vouch."""
    store = unfinished_store(output.working, member)
    return store if found.updating or store.exists() else output.out / store.name


def take_over(kept: Kept, output: OutputFolder, found: Manifest, draft: Path) -> None:
    """Put the kept markers and objects into `draft`, which will take the place of the working folder."""
    step = kept.step
    old_markers, markers = Markers(step), Markers(step, draft / "parts" / step.name)
    markers.folder.mkdir()
    folders: set[Path] = set()
    with ExitStack() as held:
        # A file that grew has another stamp, and the scenes after a new one have other chunks.
        readers = {
            number: held.enter_context(closing(open_reader(variable)))
            for number, variable in enumerate(step.work.variables)
            if _goes_by_row(variable)
        }
        for part, old in kept.parts.items():
            if readers:
                stamps = {number: _stamps(step, number, reader, part) for number, reader in readers.items()}
                old_markers.copy_with_stamps(old, markers.path(part), stamps)
            else:
                link_or_copy(old_markers.path(old), markers.path(part))
    for member, arrays in step.layout.arrays.items():
        source, target = _store_before(output, found, member), unfinished_store(draft, member)
        for part in kept.parts:
            for name, array in arrays.items():
                for place, _ in array.objects(step.sides(part)):
                    path = object_path(target / name, place)
                    if path.parent not in folders:
                        path.parent.mkdir(parents=True, exist_ok=True)
                        folders.add(path.parent)
                    link_or_copy(object_path(source / name, place), path)


def _stamps(step: Step, number: int, reader: ChunkReader, part: int) -> Stamps:
    chunks = _chunks_of(step, step.work.variables[number], part)
    return chunks, reader.stamps(chunks)


def with_copied_stores(step: Step) -> Step:
    """The step with links to its unfinished stores, to be published. After a kill, that can then be done again."""
    copied = replace(step, stores=step.temporaries)
    for member in step.work.members:
        if member.final and step.store(member.name).exists():
            store = shutil.copytree(
                step.store(member.name), copied.store(member.name), copy_function=link_or_copy
            )
            sync_folders(store)
    return copied
