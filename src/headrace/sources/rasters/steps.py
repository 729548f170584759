"""Where each step of a variable lies. Unlike its layers, this is small enough to keep and to send to a worker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from headrace.formats.rasters.layers import Access, MissingRules, StoredValues
from headrace.formats.rasters.stacks import Stack
from headrace.storage.reader import Table

FILE, POSITION, RULE = range(3)
"""The columns of the table of steps."""
NONE = -1
"""In every column of a step that no file has; and the position of a layer that is a whole array."""


@dataclass(frozen=True, eq=False)
class Steps:
    """A plain map has one step."""

    table: Table
    files: Sequence[Access]
    arrays: Sequence[str]
    """The name of the array in each file."""
    rules: Sequence[StoredValues]

    @classmethod
    def of(cls, stack: Stack) -> "Steps":
        files: dict[tuple[Access, str], int] = {}
        rules: dict[StoredValues, int] = {}
        table = np.full((len(stack.steps), 3), NONE, np.int64)
        for step, layer in enumerate(stack.steps):
            if layer:
                file = files.setdefault((layer.file.access, layer.array), len(files))
                position = NONE if layer.position is None else layer.position
                table[step] = file, position, rules.setdefault(layer.stored, len(rules))
        return cls(table, [access for access, _ in files], [array for _, array in files], list(rules))

    def without_missing(self) -> "Steps":
        """For files whose masks and ranges are known to hide nothing."""
        return replace(self, rules=[replace(stored, rules=MissingRules()) for stored in self.rules])

    def by_chunk(self, depth: int) -> Table:
        """The table with a first axis for chunks of so many steps."""
        padding = (0, -len(self.table) % depth), (0, 0)
        return np.pad(self.table, padding, constant_values=NONE).reshape(-1, depth, 3)

    @cached_property
    def hashes(self) -> Table:
        """The table with hashes in place of the numbers of files and rules, which change when others are added."""
        files = [
            short_hash([array, [(str(path), path.stamp) for path in (access.path, *access.companions)]])
            for access, array in zip(self.files, self.arrays, strict=True)
        ]
        rules = [short_hash(repr(stored)) for stored in self.rules]
        hashes = self.table.copy()
        hashes[:, FILE] = np.array([*files, NONE])[self.table[:, FILE]]
        hashes[:, RULE] = np.array([*rules, NONE])[self.table[:, RULE]]
        return hashes

    def identity(self) -> Any:
        names = [[access.path.name, array] for access, array in zip(self.files, self.arrays, strict=True)]
        rules = [
            [x.dtype.name, x.packing.scale, x.packing.offset, str(x.missing_ranges())] for x in self.rules
        ]
        masks = [[stored.rules.mask_band, stored.rules.alpha_band] for stored in self.rules]
        return {"files": names, "steps": self.table.tolist(), "rules": rules, "masks": masks}


def short_hash(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())
