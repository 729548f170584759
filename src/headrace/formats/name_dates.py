"""Dates as the names of files and bands spell them."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from headrace.errors import InputError

When = datetime | int
"""A date, or a month of any year."""
Patterns = tuple[re.Pattern[str], ...]

_YEAR = r"(?P<year>(?:19|20|21)\d\d)"
_CLOCK = r"(?:[T ](?P<hour>\d\d)[:-]?(?P<minute>\d\d)(?:[:-]?(?P<second>\d\d))?Z?)?"
_SPANS_END = r"-\d{4}(?!\d)"
_DAYS, _MONTHS, _YEARS = _USUAL = tuple(
    tuple(re.compile(pattern) for pattern in patterns)
    for patterns in (
        (
            rf"(?<!\d){_YEAR}(?P<mark>[-_.]?)(?P<month>\d\d)(?P=mark)(?P<day>\d\d){_CLOCK}(?!\d)",
            rf"(?<!\d){_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?(?!\d)",
            rf"(?<![^\W_])(?:A|doy)?{_YEAR}(?P<ordinal>\d\d\d){_CLOCK}(?!\d)",
        ),
        (rf"(?<![^\W_]){_YEAR}[-_.]?(?P<month>\d\d)(?![^\W_])",),
        (rf"(?<!\d)(?<!\d\d\d\d-){_YEAR}(?![^\W_]|{_SPANS_END})",),
    )
)
"""The spellings that begin with the year. A span such as 1970-2000 is no date."""

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, None)
} | {"sept": 9}
_FIELDS = {
    "%Y": ("year", r"\d{4}"),
    "%y": ("short_year", r"\d\d"),
    "%m": ("month", r"\d\d"),
    **dict.fromkeys(["%b", "%B"], ("month", "|".join(_MONTH_NUMBERS))),
    "%d": ("day", r"\d\d"),
    "%j": ("ordinal", r"\d{3}"),
    "%H": ("hour", r"\d\d"),
    "%M": ("minute", r"\d\d"),
    "%S": ("second", r"\d\d"),
}
_FIRST_SHORT_YEAR = 1969  # as in strptime

_DAY_ORDERS = "%Y %m %d|%d %m %Y|%m %d %Y|%d %b %Y|%d%b %Y|%b %d %Y|%b%d %Y|%Y %b %d|%Y %j|%Y%m%d %H"
_OTHER_DAYS, _OTHER_MONTHS = (
    [order.replace(" ", mark) for order in orders.split("|") for mark in ("-", ".", "_", " ", "")]
    for orders in (_DAY_ORDERS, "%Y %m|%m %Y|%b %Y|%Y %b")
)
"""The formats that a warning may offer."""
_OTHER_DAYS.append("%b %d, %Y")
_SIX_DIGITS = ("%Y%m", "%y%m%d", "%d%m%y")
"""200501 is January 2005, but may as well be 1 May 2020 or 20 May 2001."""
_SURE_DAYS = ("%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%m.%d.%Y", "%d-%b-%Y", "%d%b%Y", "%b %d, %Y")
"""Those that are read unasked. In the others, a number may as well count tiles, plots or ten-day periods."""
_DAY_FIRST_WITH_A_CLOCK = re.compile(rf"(?<![^\W_])\d\d([-_.])\d\d\1{_YEAR}\1\d\d")
"""The end of 15-06-2020-10-30 looks like 30 October."""


@dataclass(frozen=True)
class Spelling:
    """How one set of names gives its dates."""

    patterns: Patterns
    warning: str = ""
    """That the names seem to hold more of a date than is read."""

    def take(self, text: str) -> tuple[When | None, str]:
        """The first date in the text, and the text without any."""
        for pattern in self.patterns:
            for match in pattern.finditer(text):
                if when := _when(match):
                    return when, pattern.sub("_", text)
        return None, text


def date_in(text: str) -> When | None:
    """In any spelling that begins with the year."""
    return Spelling(_DAYS + _MONTHS + _YEARS).take(text)[0]


def spelling_of(texts: Iterable[str], date_format: str | None = None) -> Spelling:
    """Only the finest kind of date counts, so that landcover_2020 beside daily scenes stays a plain map."""
    names = list(dict.fromkeys(texts))
    if date_format:
        return _asked_spelling(names, date_format)
    usual = next((each for each in _USUAL if any(Spelling(each).take(name)[0] for name in names)), ())
    with_years = [name for name in names if re.search(_YEAR, name)]
    unread = [
        name
        for name in with_years
        if _DAY_FIRST_WITH_A_CLOCK.search(name) or not Spelling(_DAYS).take(name)[0]
    ]
    if not unread:
        return Spelling(usual)
    if usual == _MONTHS and (warning := _six_digits_warning(names)):
        return Spelling(usual, warning)
    formats, dated = _formats_that_fit(unread, _OTHER_DAYS)
    if len(formats) == 1 and 2 * len(unread) > len(with_years) and _surely_dates(formats[0], unread):
        return Spelling((_pattern(formats[0], is_a_guess=True), *_DAYS))
    if not dated and usual != _DAYS:
        spans = {match[0] for name in unread if (match := re.search(f"[-_.]{_YEAR}{_SPANS_END}", name))}
        normals = [f"%m{span}" for span in spans if len(spans) == 1]
        formats, dated = _formats_that_fit(unread, _OTHER_MONTHS + normals)
        dated = [name for name in dated if not Spelling(_MONTHS).take(name)[0]]
    return Spelling(usual, _warning(dated[0], formats) if dated else "")


def check_format(date_format: str) -> None:
    """ValueError says what is wrong with it."""
    fields = re.findall("%.?", date_format)
    if not fields or not set(fields) <= _FIELDS.keys():
        raise ValueError(f"spell the date with {', '.join(_FIELDS)}, as in %d_%m_%Y")
    parts = [_FIELDS[field][0].removeprefix("short_") for field in fields]
    date = set(parts) - {"hour", "minute", "second"}
    is_a_day = date in ({"year", "month", "day"}, {"year", "ordinal"})
    if len(set(parts)) < len(parts) or not (is_a_day or set(parts) <= {"year", "month"}):
        raise ValueError("give a year, a month, both, or a whole date, and each part once. The month is %m")


def _asked_spelling(names: Sequence[str], date_format: str) -> Spelling:
    """Days in the usual spelling still count, so that no scene falls out of its series."""
    pattern = _pattern(date_format)
    for name in names:
        if (match := pattern.search(name)) and not Spelling((pattern,)).take(name)[0]:
            raise InputError(
                f"With date_format={date_format}, {match[0]!r} in {name!r} is no date. Check the order of its parts."
            )
    return Spelling((pattern, *_DAYS))


def _formats_that_fit(names: Sequence[str], candidates: Sequence[str]) -> tuple[list[str], list[str]]:
    """The formats that could date these names, one for each reading, and the names that they would date."""
    readings: dict[str, dict[str, When]] = {}
    for candidate in candidates:
        pattern = _pattern(candidate, is_a_guess=True)
        found = {name: _when(match) for name in names if (match := pattern.search(name))}
        dates = {name: when for name, when in found.items() if when}
        # A lone number beside the year is seldom a month or a day if it never changes, or is ever too large.
        seasons = {when if isinstance(when, int) else (when.month, when.day) for when in dates.values()}
        is_likely = "%d" in candidate or (len(seasons) > 1 and len(dates) == len(found))
        if dates and is_likely and dates not in readings.values():
            readings[candidate] = dates
    dated = [name for name in names if any(name in dates for dates in readings.values())]
    whole = [candidate for candidate, dates in readings.items() if len(dates) == len(dated)]
    return whole or list(readings), dated


def _six_digits_warning(names: Sequence[str]) -> str:
    """Of months without a mark, if all of them could be days with a year of two digits."""
    months = [name for name in names if _pattern(_SIX_DIGITS[0], is_a_guess=True).search(name)]
    formats = [
        each for each in _SIX_DIGITS[1:] if all(Spelling((_pattern(each),)).take(name)[0] for name in months)
    ]
    if not months or not formats:
        return ""
    options = " or ".join(f"-s 'date_format={each}'" for each in formats)
    return (
        f"Names such as {months[0]!r} are read as a year and a month. If they are days, give {options} "
        f"(--date-format for an import). The format {_SIX_DIGITS[0]} ends this warning."
    )


def _surely_dates(date_format: str, names: Sequence[str]) -> bool:
    """Whether each name has such a date, with its leading zeros, and no other year."""
    if date_format not in _SURE_DAYS:
        return False
    pattern = _pattern(date_format, is_a_guess=True)
    for name in names:
        match = pattern.search(name)
        if not (match and _when(match)) or date_in(pattern.sub("_", name)):
            return False
        if date_format not in ("%d%b%Y", "%b %d, %Y") and min(len(match["day"]), len(match["month"])) < 2:
            return False
    return True


def _warning(example: str, formats: Sequence[str]) -> str:
    options = " or ".join(f"-s 'date_format={each}'" for each in formats)
    return (
        f"Names such as {example!r} seem to hold a month or a day that is not read, since their numbers could mean "
        f"something else. If that is a date, give {options} (--date-format for an import). If only the year "
        "counts, give %Y as the format."
    )


@functools.cache
def _pattern(date_format: str, is_a_guess: bool = False) -> re.Pattern[str]:
    """A guessed date must stand apart from other letters, and its year must be a likely one."""
    pieces = [piece for piece in re.split("(%.)", date_format) if piece]
    is_number = [piece in _FIELDS and piece not in ("%b", "%B") for piece in pieces]
    parts = []
    for number, piece in enumerate(pieces):
        if piece not in _FIELDS:
            parts.append(re.escape(piece))
            continue
        name, value = _FIELDS[piece]
        stands_apart = sum(is_number[max(number - 1, 0) : number + 2]) == 1  # Then it needs no leading zeros.
        if stands_apart and piece in (("%m", "%d") if is_a_guess else ("%m", "%d", "%j", "%H")):
            value = r"\d{1,3}" if piece == "%j" else r"\d\d?"
        parts.append(_YEAR if is_a_guess and name == "year" else f"(?P<{name}>{value})")
    if "%d" not in pieces:
        parts.append(f"(?!{_SPANS_END})")
    elif is_a_guess and "%H" not in pieces:
        parts.append(_CLOCK)
    if is_a_guess:
        return re.compile(rf"(?<![^\W_]){''.join(parts)}(?![^\W_])", re.IGNORECASE)
    inside_a_word = r"(?<=\d)\d|(?<=[a-z])[a-z]"
    return re.compile(rf"(?!{inside_a_word}){''.join(parts)}(?!{inside_a_word})", re.IGNORECASE)


def _when(match: re.Match[str]) -> When | None:
    """None if there is no such date."""
    fields = {key: value for key, value in match.groupdict().items() if value and key != "mark"}
    parts = {key: _MONTH_NUMBERS.get(value.casefold()) or int(value) for key, value in fields.items()}
    if "short_year" in parts:
        parts["year"] = _FIRST_SHORT_YEAR + (parts.pop("short_year") - _FIRST_SHORT_YEAR) % 100
    if "year" not in parts:
        return parts["month"] if 1 <= parts["month"] <= 12 else None
    days = timedelta(parts.pop("ordinal", 1) - 1)
    try:
        date = datetime(**{"month": 1, "day": 1} | parts, tzinfo=None) + days
    except (OverflowError, ValueError):
        return None
    return date if date.year == parts["year"] else None
