"""Dates, months and bands, as file names and band descriptions give them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from headrace.formats.name_dates import When, spelling_of

_BAND = re.compile(r"(?<![^\W_])(B\d\d?A?|band\d\d?|SCL|QA_[A-Z]+|Fmask)(?![^\W_])", re.IGNORECASE)
_CLASS_WORDS = (
    r"scl|[a-z]*qa\d*|qc|quality|reliability|flags?|c?fmask|masks?|msk|clouds?|clm|udm2?"
    r"|class|classes|classification|landcover|lulc|zones?"
)
_CLASSES = re.compile(rf"(?<![^\W_])({_CLASS_WORDS})(?![^\W_])", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"[a-z]{2,}\d\d?")  # swir1 or pm25, but not S2A or T33TVM
UNNAMED = "data"


@dataclass(frozen=True)
class Clues:
    """What can be read about one band of one file."""

    description: str
    stem: str
    folder: str


@dataclass(frozen=True)
class Place:
    """Where a band belongs in the store: a variable, and a date or a month of the year if it has one."""

    name: str
    when: When | None
    warning: str = field(default="", compare=False)


def holds_classes(name: str) -> bool:
    """Whether a band's name says that its values are codes, which must not be scaled."""
    return bool(_CLASSES.search(name))


def place(
    bands: Sequence[Clues],
    are_tiles: Callable[[Sequence[int]], bool] | None = None,
    date_format: str | None = None,
) -> list[Place]:
    """The first reading of the names under which no two bands share a place; failing that, the plainest.

    Bands may share a place if `are_tiles` says so of their numbers.
    """

    def reading(folders: bool, numbers: bool) -> list[Place]:
        places = _places(bands, folders, numbers, date_format)
        return _with_maps_joined(bands, places, are_tiles) if are_tiles else places

    def is_sound(places: list[Place]) -> bool:
        return all(len(each) == 1 or (are_tiles and are_tiles(each)) for each in _by_key(enumerate(places)))

    readings = (reading(folders, numbers) for folders in (False, True) for numbers in (False, True))
    return next(filter(is_sound, readings), None) or reading(False, False)


def _by_key(keyed: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    numbers = defaultdict(list)
    for number, key in keyed:
        numbers[key].append(number)
    return list(numbers.values())


def _with_maps_joined(
    bands: Sequence[Clues], places: list[Place], are_tiles: Callable[[Sequence[int]], bool]
) -> list[Place]:
    """Undated tiles are named by the words that they share, as `dem_N45E006` and `dem_N45E007` are `dem`."""
    words = {
        number: _words(band.stem, numbers=True)
        for number, (band, spot) in enumerate(zip(bands, places, strict=True))
        if not (isinstance(spot.when, datetime) or band.description or band_code(band.stem))
    }
    plain = {number: tuple(word for word in each if word.isalpha()) for number, each in words.items()}
    groups = [list(words)] if len(words) > 1 and are_tiles(list(words)) else _by_key(plain.items())
    joined = list(places)
    for group in (group for group in groups if len(group) > 1 and are_tiles(group)):
        shared = [word for word in words[group[0]] if all(word in words[number] for number in group)]
        for number in group:
            joined[number] = Place("_".join(shared) or UNNAMED, None)
    return joined


def _places(bands: Sequence[Clues], folders: bool, numbers: bool, date_format: str | None) -> list[Place]:
    """Words with digits usually tell scenes apart and not bands, so they count only with `numbers`."""
    texts = [(band.description, band.stem, band.folder if folders else "") for band in bands]
    spelling = spelling_of((text for three in texts for text in three), date_format)
    taken = [[spelling.take(text) for text in three] for three in texts]
    whens = [next((date for date, _ in three if date), None) for three in taken]
    rests = [(description, stem) for (_, description), (_, stem), _ in taken]
    if not any(whens):
        whens, rests = _months(rests)
    names = _names(rests, whens, numbers)
    warning = spelling.warning or _stray_warning([stem for _, stem in rests], whens)
    return [Place(name, when, warning) for name, when in zip(names, whens, strict=True)]


def _stray_warning(stems: Sequence[str], whens: Sequence[When | None]) -> str:
    """Of files whose dates are mistyped, or spelt unlike the others'."""
    undated = [stem for stem, when in zip(stems, whens, strict=True) if not when and re.search(r"\d\d", stem)]
    series = {_words(stem, False) for stem, when in zip(stems, whens, strict=True) if when and undated}
    strays = list(dict.fromkeys(stem for stem in undated if _words(stem, False) in series))
    if not strays:
        return ""
    more = f" So it is with {len(strays) - 1:,} more." if len(strays) > 1 else ""
    return (
        f"{strays[0]!r} is named like the dated files, but has no date that is spelt like theirs, so it is no part "
        f"of their series.{more} If it belongs there, rename it."
    )


def _months(rests: list[tuple[str, str]]) -> tuple[list[When | None], list[tuple[str, str]]]:
    """Files that differ only by a last number from 1 to 12, as WorldClim's do, are the months of a year."""
    matches = [None if _BAND.search(stem) else re.fullmatch(r"(.*\D)(\d\d?)", stem) for _, stem in rests]
    numbers = defaultdict(list)
    for match in filter(None, matches):
        numbers[match[1]].append(int(match[2]))
    matches = [m if m and sorted(numbers[m[1]]) == list(range(1, 13)) else None for m in matches]
    return (
        [int(match[2]) if match else None for match in matches],
        [("", match[1]) if match else rest for match, rest in zip(matches, rests, strict=True)],
    )


def _names(rests: list[tuple[str, str]], whens: list[When | None], numbers: bool) -> list[str]:
    """A band's description; else a band code in its file's name; else the words that set that name apart."""
    known = ["_".join(_words(text, True)) or band_code(stem) for text, stem in rests]
    words = [_words(stem, numbers or when is None) for (_, stem), when in zip(rests, whens, strict=True)]
    distinct = {label for label, name in zip(words, known, strict=True) if not name}
    start = _shared(distinct)
    end = _shared({label[start:][::-1] for label in distinct})
    return [
        name or "_".join(label[start : len(label) - end]) or UNNAMED
        for name, label in zip(known, words, strict=True)
    ]


def band_code(text: str) -> str:
    """The last word such as B04, band4 or SCL; empty if there is none."""
    codes: list[str] = _BAND.findall(text)
    return codes[-1] if codes else ""


def _words(text: str, numbers: bool) -> tuple[str, ...]:
    words = re.findall(r"[^\W_]+", text)
    return tuple(word for word in words if numbers or word.isalpha() or _NUMBERED_NAME.fullmatch(word))


def _shared(labels: set[tuple[str, ...]]) -> int:
    """How many leading words several labels share, leaving each at least one."""
    if len(labels) < 2:
        return 0
    most = max(0, min(map(len, labels)) - 1)
    return next((i for i in range(most) if len({label[i] for label in labels}) > 1), most)
