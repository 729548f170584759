"""Choosing the reader of a variable."""

from contextlib import closing

from headrace.source import Variable
from headrace.storage.reader import ChunkFormat, ChunkReader, Reading
from headrace.storage.zarr.opening import open_array


def open_reader(variable: Variable, reading: Reading | None = None) -> ChunkReader:
    """The reader that the variable brings along, or else that of the Zarr array at its location."""
    if variable.window:
        raise ValueError(f"{variable.name!r} is part of an array, and only `whole` has chunks to read")
    reading = reading or Reading()
    if variable.opener is None:
        return open_array(variable, cache=reading.cache, strict=reading.strict)
    reader: ChunkReader = variable.opener.open(reading)
    return reader


def format_of(variable: Variable) -> ChunkFormat:
    with closing(open_reader(variable.whole)) as reader:
        return reader.format
