"""Noting all that workloads see of a store while they plan, so that a resumed run can tell if it changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from headrace.engine.resume.digests import digest
from headrace.source import Coordinate, Source, Variable
from headrace.sources.shared_reads import read_shared


@dataclass
class Observations:
    """An array of the job's own store goes by its name, and one of another store by `location/name`."""

    store_attributes: dict[str, str] = field(default_factory=dict)
    """Digests, by `location/`; the job's own store has the empty key."""
    present: set[str] = field(default_factory=set)
    """The arrays that a workload asked about and found."""
    variables: dict[str, Variable] = field(default_factory=dict)
    reads: dict[str, list[str]] = field(default_factory=dict)
    """For each array, the digest of each read, in order."""
    coordinates: dict[str, str] = field(default_factory=dict)
    """Digests of values and attributes."""


class WatchedSource:
    """A `Source` that notes in `seen` whatever it hands out."""

    def __init__(self, source: Source, seen: Observations, prefix: str = "") -> None:
        self._source, self._seen, self._prefix = source, seen, prefix

    @property
    def location(self) -> str:
        return self._source.location

    @property
    def attrs(self) -> Mapping[str, Any]:
        self._seen.store_attributes[self._prefix] = digest(self._source.attrs)
        return self._source.attrs

    def names(self) -> list[str]:
        return self._source.names()

    def __contains__(self, name: str) -> bool:
        found = name in self._source
        if found:
            self._seen.present.add(self._prefix + name)
        return found

    def variable(self, name: str | None = None) -> Variable:
        variable = self._source.variable(name)
        self._seen.variables[self._prefix + variable.name] = variable
        return variable

    def read(self, variable: Variable, index: Any = ...) -> NDArray[Any]:
        def read() -> tuple[NDArray[Any], str]:
            values = self._source.read(variable, index)
            return values, digest(values)

        values, hashed = read_shared(variable, read) if index is ... else read()
        self._seen.reads.setdefault(self._prefix + variable.name, []).append(hashed)
        return values

    def coordinates(self, variable: Variable) -> dict[str, Coordinate]:
        coordinates = self._source.coordinates(variable)
        for name, coordinate in coordinates.items():
            self._seen.coordinates[self._prefix + name] = digest(
                [digest(coordinate.values), coordinate.attrs]
            )
            if coordinate.bounds is not None:
                self._seen.coordinates[f"{self._prefix}{name} (its bounds)"] = digest(
                    [digest(coordinate.bounds.values), coordinate.bounds.attrs]
                )
        return coordinates

    def open(self, location: str) -> Source:
        other = self._source.open(location)
        return WatchedSource(other, self._seen, f"{other.location}/")

    def warn(self, message: str) -> None:
        self._source.warn(message)
