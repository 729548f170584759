"""The text `FIRST/LAST` of the source option `dates`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.errors import InputError

_DATE = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d):(\d\d)(?::(\d\d))?Z?)?)?)?")
_LIMITS = ((0, 9999), (1, 12), (1, 31), (0, 23), (0, 59), (0, 59))


@dataclass(frozen=True)
class DateRange:
    """Each end is a year, a month and so on, as far as it was written. So it holds in any calendar."""

    first: tuple[int, ...]
    last: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "DateRange":
        """One date stands for both ends. ValueError says what is wrong with the text."""
        before, slash, after = text.partition("/")
        first, last = _numbers(before), _numbers(after if slash else before)
        if not first and not last:
            raise ValueError("give a first date, a last one or both, as in 2018-04/2018-10")
        if first[: len(last)] > last[: len(first)]:
            raise ValueError("the first date lies after the last")
        return cls(first, last)

    def holds(self, date: Any) -> bool:
        numbers = date.year, date.month, date.day, date.hour, date.minute, date.second
        return self.first <= numbers and numbers[: len(self.last)] <= self.last

    def missed(self, where: str, rising_dates: Sequence[Any]) -> InputError:
        first, last = (
            _text((date.year, date.month, date.day)) for date in (rising_dates[0], rising_dates[-1])
        )
        return InputError(f"No date of {where} lies in {self}. They run from {first} to {last}.")

    def __str__(self) -> str:
        return f"{_text(self.first)}/{_text(self.last)}"


def _numbers(text: str) -> tuple[int, ...]:
    if text.strip() in ("", ".."):
        return ()
    match = _DATE.fullmatch(text.strip())
    numbers = tuple(int(part) for part in match.groups() if part) if match else ()
    if not match or not all(low <= n <= high for n, (low, high) in zip(numbers, _LIMITS, strict=False)):
        raise ValueError(f"{text!r} is no date. Write FIRST/LAST, each like 2018, 2018-04 or 2018-04-21")
    return numbers


def _text(numbers: tuple[int, ...]) -> str:
    forms = ("{:04}", "-{:02}", "-{:02}", "T{:02}", ":{:02}", ":{:02}")
    return "".join(form.format(number) for form, number in zip(forms, numbers, strict=False))
