"""Holding the parts that an earlier attempt finished to what is on the disk now."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from headrace.engine.planning.step import Step
from headrace.engine.resume.basis import Basis, read_bases
from headrace.engine.resume.markers import Markers, Stamps
from headrace.errors import DamagedChunkError
from headrace.source import Variable
from headrace.storage.opening import open_reader
from headrace.storage.reader import ChunkReader, Table
from headrace.storage.writing.tiles import object_path


def changed_chunks(steps: Sequence[Step]) -> Iterator[str]:
    """For each variable, a sentence on the first chunk that is no longer what a finished part read."""
    for step in steps:
        markers = Markers(step)
        finished = sorted(markers.finished())
        for number, variable in enumerate(step.work.variables):
            if step.is_staged(variable) or not finished:
                continue
            yield from first_change(variable, (markers.stamps(part, number) for part in finished))


def first_change(variable: Variable, read: Iterable[Stamps]) -> Iterator[str]:
    """A sentence on the first of these chunks that no longer has its stamp, if there is one."""
    with closing(open_reader(variable)) as reader:
        for chunks, stamps in read:
            changed = chunks[reader.stamps(chunks) != stamps]
            if len(changed):
                yield _describe_change(variable, reader, changed[:1])
                return


def changed_rows(steps: Sequence[Step], basis_of: Callable[[Step], Basis]) -> Iterator[str]:
    """A sentence for each trajectory with other frames in a finished part, though its size and time are the same."""
    bases = read_bases(steps[0].folder / "parts")
    for step in steps:
        if step.name in bases and bases[step.name].files:
            now, finished = basis_of(step), Markers(step).finished()
            parts = [part for part in finished if part < step.layout.grid.parts_total]
            keys = {key for part in parts for key in now.differences(part, bases[step.name], part)}
            yield from sorted({f"the values of {key.subject} changed" for key in keys if key.kind == "reads"})


def _describe_change(variable: Variable, reader: ChunkReader, chunks: Table) -> str:
    if variable.opener is None:
        return f"chunk {reader.key(chunks[0])} of {variable.name} changed (in size or time)"
    files = reader.files(chunks)
    if len(files) == 1:
        return f"the file {files[0]} changed (in size or time)"
    return f"{variable.name} changed at {reader.key(chunks[0])}"


def refuse_absent_chunks(steps: Sequence[Step]) -> None:
    """A strict run also refuses the absent chunks that an earlier attempt read as fill values."""
    for step in steps:
        markers = Markers(step)
        finished = sorted(markers.finished())
        for number, variable in enumerate(step.work.variables):
            if step.is_staged(variable) or not finished:
                continue
            with closing(open_reader(variable)) as reader:
                for part in finished:
                    chunks, _ = markers.stamps(part, number)
                    absent = chunks[reader.absent(chunks)]
                    if len(absent):
                        raise DamagedChunkError(
                            f"Chunk {reader.key(absent[0])} of {variable.location} is absent, which a strict run "
                            "refuses. Restore it and give --overwrite, or run without --strict to read it as "
                            "the fill value."
                        )


def parts_with_lost_objects(step: Step, member: str, store: Path, finished: Iterable[int]) -> set[int]:
    """A part writes each of its chunks or shards, so an absent or empty one was lost, and would read as fill."""
    return {
        part
        for part in finished
        if not all(path.is_file() and path.stat().st_size for path in objects_of(step, member, store, part))
    }


def objects_of(step: Step, member: str, store: Path, part: int) -> Iterator[Path]:
    """The chunks or shards that a part writes in a member's store."""
    for name, array in step.layout.arrays[member].items():
        folder = store / name
        for place, _ in array.objects(step.sides(part)):
            yield object_path(folder, place)
