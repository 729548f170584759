"""How each kind of file is read. The names are those of the importers' arguments and flags."""

from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from headrace.checked_model import CheckedModel
from headrace.formats.date_range import DateRange
from headrace.formats.name_dates import check_format


class SourceOptions(CheckedModel):
    """The options of one kind of file."""


class TrajectoryOptions(SourceOptions):
    topology: Path | None = None
    """A file that gives the atoms' names, masses and bonds."""
    select: str | None = None
    """An MDAnalysis selection of the atoms to keep, applied to the first frame."""
    unwrap: bool = True
    """Whether to make molecules whole across the periodic boundary, and keep solutes together."""


class StoreOptions(SourceOptions):
    """What a Zarr store takes, and rasters too."""

    variables: tuple[str, ...] | None = None
    """The only variables to open."""
    bbox: tuple[float, float, float, float] | None = None
    """West, south, east and north, in degrees. Only the pixels that it touches are kept."""
    dates: str | None = None
    """FIRST/LAST, both inclusive. Either may be a year or a month, or be left out."""

    @field_validator("variables", mode="before")
    @classmethod
    def _list_names(cls, given: Any) -> Any:
        """In one order, since the order changes nothing."""
        names = given.split(",") if isinstance(given, str) else given
        names = names if isinstance(names, list | tuple | set) else [names]
        distinct = sorted({str(name).strip().strip("/") for name in names} - {""})
        if not distinct:
            raise ValueError("name at least one, as in B4,B5")
        return distinct

    @field_validator("bbox", mode="before")
    @classmethod
    def _read_box(cls, given: Any) -> Any:
        try:
            numbers = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
            west, south, east, north = map(float, numbers)
        except (TypeError, ValueError):
            raise ValueError("give four numbers: west, south, east, north") from None
        if not all(abs(number) <= 360 for number in (west, south, east, north)):
            raise ValueError("give degrees of longitude and latitude, also where the map is in metres")
        if max(abs(south), abs(north)) > 90:
            raise ValueError("a latitude lies beyond 90. The order is west, south, east, north")
        if south > north:
            raise ValueError("its south lies north of its north. The order is west, south, east, north")
        return west, south, east, north

    @field_validator("dates", mode="before")
    @classmethod
    def _read_dates(cls, given: Any) -> str:
        """A pair, a year as a number and a date of Python's serve too."""
        ends = given if isinstance(given, list | tuple) else [given]
        return str(DateRange.parse("/".join("" if end is None else str(end) for end in ends)))


class RasterOptions(StoreOptions):
    nodata: float | None = None
    """A stored value that is missing, beside those that the files declare."""
    scale: float | None = None
    """Replaces the files' own: physical = stored * scale + offset."""
    offset: float | None = None
    """Replaces the files' own."""
    align: Literal["nearest", "bilinear", "average"] | None = None
    """How to put unlike grids on one. It also joins the tiles of one date."""
    like: str | Path | None = None
    """A file or a store whose grid that is. By default it is the first scene's, widened to cover all scenes."""
    date_format: str | None = None
    """How the names spell their dates, as in %d_%m_%Y. The usual spellings need none."""

    @field_validator("date_format")
    @classmethod
    def _check_date_format(cls, given: str | None) -> str | None:
        if given is not None:
            check_format(given)
        return given


class CompoundOptions(SourceOptions):
    fingerprint: str | None = None
    """The kind; by default that of the FPS files, else morgan."""
    bits: int | None = None
    """Its width; by default that of the FPS files, else 2048."""
    radius: int | None = None
    """For morgan and featmorgan; by default 2."""
    smiles_column: str | int | None = None
    """A title or a number from 1, for a table that does not show which column is meant."""
    id_column: str | int | None = None
    """The same for the names. For SDF it names a property."""
    encoding: str | None = None
    """Of text that is not UTF-8, UTF-16 or Windows-1252, such as cp1251."""
    workers: int | None = None
    """The processes that compute fingerprints; by default one for each core."""
