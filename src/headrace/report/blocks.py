"""The plain-text blocks from which the page and the summary are built. Each renderer does its own escaping."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from headrace.units import format_bytes, parse_bytes

UNKNOWN = "–"

STAGE_NAMES = {
    "read": "Reading from storage",
    "decode": "Decompressing",
    "upload": "Copying to the GPU",
    "assemble": "Arranging batches",
    "compute": "Computing",
    "download": "Copying back",
    "write": "Writing results",
    "commit": "Saving progress",
    "overhead": "Starting and finishing",
}


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)
    """These are set flush left; the others hold numbers."""


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    stage: str = ""
    """Gives the colour."""
    marked: bool = False


@dataclass(frozen=True)
class Panel:
    """One titled exhibit, of any of a chart, bars, a table and named facts."""

    title: str
    caption: str = ""
    chart: Mapping[str, Any] | None = None
    """JSON for the page's script that draws its `kind`."""
    bars: Sequence[Bar] = ()
    table: Table | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    wide: bool = False


Column = tuple[str, Callable[[Any], str]]


def tabulate(items: Iterable[Any], columns: Sequence[Column], text: Sequence[str] = ()) -> Table:
    """A row for each item. A column that says nothing is left out; the first and those in `text` are text."""
    items = list(items)
    cells = {header: [cell(item) for item in items] for header, cell in columns}
    cells = {header: own for header, own in cells.items() if set(own) - {UNKNOWN, ""}}
    flush = [place for place, header in enumerate(cells) if not place or header in text]
    return Table(list(cells), list(zip(*cells.values(), strict=True)), flush)


def known(form: Callable[[Any], str], value: Any) -> str:
    return UNKNOWN if value is None else form(value)


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def factor(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 9.95 else 1}f}×"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings_in_words(settings: Mapping[str, Any]) -> str:
    size = settings["batch_size"]
    batch = counted(size, "row") if isinstance(size, int) else format_bytes(parse_bytes(size))
    params = "".join(f", {key}={as_text(value):.40}" for key, value in settings.get("params", {}).items())
    return (
        f"batches of {batch}, prefetch {settings['prefetch']}, {counted(settings['readers'], 'reader')}, "
        f"{counted(settings['workers'], 'worker')}, {settings['decode']} decoding{params}"
    )


def packed(values: ArrayLike, dtype: DTypeLike = "<f8") -> str:
    """Numbers as base64, which is quicker to write than JSON and can hold NaN."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


def split_code(sentences: str) -> list[tuple[str, bool]]:
    """The pieces of a text in which backticks mark commands, and whether each is one."""
    pieces = re.split(r"(?<!`)`([^`\n]+)`(?!`)", sentences)
    return [(piece, bool(place % 2)) for place, piece in enumerate(pieces) if piece]
