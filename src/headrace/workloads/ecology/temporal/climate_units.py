"""The units of temperature and precipitation, as climate data sets spell them."""

import re
from dataclasses import dataclass, field

_ZERO_CELSIUS_KELVIN = 273.15
_TEMPERATURES = {
    "c celsius centigrade": (1.0, 0.0),
    "k kelvin kelvins": (1.0, -_ZERO_CELSIUS_KELVIN),
    "f fahrenheit": (5 / 9, -32 * 5 / 9),
}
_MILLIMETRES = {
    "mm millimeter millimetre": 1.0,
    "cm centimeter centimetre": 10.0,
    "m meter metre": 1000.0,
    "in inch inche": 25.4,
}
_TIMES_A_DAY = {"s sec second": 86400.0, "min minute": 1440.0, "h hr hour": 24.0, "d day": 1.0}
_MONTH_WORDS = ("month", "mon", "mo", "mth")

_FACTOR = re.compile(r"(?P<divide>/|per\b)?\s*(?P<word>[a-z]+)\s*(?:\*\*|\^)?(?P<power>[+-]?\d)?[\s.*]*")
_SUPERSCRIPTS = str.maketrans("⁻¹²\N{MINUS SIGN}·_", "-12-  ", "(){}")


@dataclass(frozen=True)
class Conversion:
    """`value * scale + offset` is in °C, in mm, or in mm a day."""

    scale: float = 1.0
    offset: float = 0.0
    per_day: bool = False
    per_month: bool = field(default=False, compare=False)
    """Whether the units name the month. Other totals are those of one time step."""


def to_celsius(units: str) -> Conversion | None:
    """None for units that are no temperature, or that hold a factor, as `degC*10` does."""
    word = re.sub(r"[\s_.°º]|degrees?|deg", "", units.lower().replace("℃", "c").replace("℉", "f"))
    for words, (scale, offset) in _TEMPERATURES.items():
        if word in words.split():
            return Conversion(scale, offset)
    return None


def to_millimetres(units: str) -> Conversion | None:
    """For a depth or a mass of water a square metre: a month's total, or a rate. None for other units."""
    powers = _powers(units)
    if powers is None:
        return None
    if (
        powers.get("kg") == 1 and powers.get("m") == -2
    ):  # A kilogram of water covers a square metre 1 mm deep.
        del powers["kg"], powers["m"]
        powers["mm"] = 1
    above = [word for word, power in powers.items() if power == 1]
    below = [word for word, power in powers.items() if power == -1]
    if len(above) != 1 or len(below) > 1 or len(above + below) != len(powers):
        return None
    millimetres = _look_up(above[0], _MILLIMETRES)
    if millimetres is None:
        return None
    if not below or below[0].removesuffix("s") in _MONTH_WORDS:
        return Conversion(millimetres, per_month=bool(below))
    times_a_day = _look_up(below[0], _TIMES_A_DAY)
    return None if times_a_day is None else Conversion(millimetres * times_a_day, per_day=True)


def _powers(units: str) -> dict[str, int] | None:
    """`kg/m2/s` and `kg m**-2 s**-1` both give {kg: 1, m: -2, s: -1}."""
    text = units.lower().translate(_SUPERSCRIPTS).strip()
    text = re.sub(r"\s+of water( equivalent)?", "", text)
    powers: dict[str, int] = {}
    end = 0
    for factor in _FACTOR.finditer(text):
        if factor.start() != end:
            return None
        power = int(factor["power"] or 1)
        powers[factor["word"]] = powers.get(factor["word"], 0) + (-power if factor["divide"] else power)
        end = factor.end()
    return powers if end == len(text) else None


def _look_up(word: str, table: dict[str, float]) -> float | None:
    singular = word.removesuffix("s") if len(word) > 2 else word  # `ms` is no plural of `m`.
    return next((number for words, number in table.items() if singular in words.split()), None)
