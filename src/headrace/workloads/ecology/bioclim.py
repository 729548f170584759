"""The 19 bioclimatic variables, as R's `dismo::biovars` defines them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Tiles
from headrace.source import Coordinate, Source, Variable
from headrace.workload import Array, Batch, Finished, Input, Plan, Workload
from headrace.workloads.ecology.emptiness import empty_inputs, search
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.rasters import Scaling, blocks, coordinates_without, float_type, unscaled
from headrace.workloads.ecology.temporal.climate_units import Conversion, to_celsius, to_millimetres
from headrace.workloads.ecology.temporal.months import MONTHS, Months, find_months
from headrace.workloads.ecology.temporal.normals import Calendar, find_calendar, normals

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 128
SMALLEST_TOTAL_MILLIMETRES = 0.1
"""Precipitation without units that stays below this everywhere is hardly in mm a month."""
MOST_CELSIUS = 100
"""A temperature further from 0 is in another unit, lacks its scale, or marks a gap."""
MOST_MILLIMETRES = 10_000
"""The wettest month on record had 9,300 mm."""
TIE = 1e-13
"""Quarters this close, relative to the largest month, differ only by the order in which they were added."""

OTHER_NAMES = {
    "prec": ("pr", "pre", "precip", "precipitation", "precipitation_amount", "prcp", "ppt", "rr", "tp"),
    "tmin": ("tasmin", "mn2t", "tmmn", "tmn", "tn"),
    "tmax": ("tasmax", "mx2t", "tmmx", "tmx", "tx"),
}
"""What CMIP, CRU, E-OBS, Daymet, ERA5 and others call the three inputs."""

VARIABLES = (
    "annual mean temperature",
    "mean diurnal range",
    "isothermality",
    "temperature seasonality",
    "maximum temperature of the warmest month",
    "minimum temperature of the coldest month",
    "temperature annual range",
    *(f"mean temperature of the {kind} quarter" for kind in ("wettest", "driest", "warmest", "coldest")),
    "annual precipitation",
    "precipitation of the wettest month",
    "precipitation of the driest month",
    "precipitation seasonality",
    *(f"precipitation of the {kind} quarter" for kind in ("wettest", "driest", "warmest", "coldest")),
)


@dataclass(frozen=True)
class LongSeries:
    """The context where the inputs are reduced to monthly normals first. Otherwise it is the result's type."""

    dtype: np.dtype[Any]
    scalings: dict[str, Scaling]
    """For each input, from stored values to °C or mm."""


class Bioclim(Workload):
    """The 19 bioclimatic variables, from daily or monthly precipitation and minimum and maximum temperature.

    Result:
        A store with one variable, which has the 19 maps along the dimension `bioclim`.

    Raises:
        InputError: A variable is absent, its months cannot be told, or its units cannot be converted.

    Example:
        >>> result = headrace.run(Bioclim(), "climate.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['bio']
    """

    prec: str = "prec"
    """The variable that holds precipitation, as totals or as rates. Usual names such as `pr` are found too."""
    tmin: str = "tmin"
    """The variable that holds the days' minimum temperatures, or their monthly means."""
    tmax: str = "tmax"
    """The variable that holds the days' maximum temperatures, or their monthly means."""
    prec_units: str | None = None
    """The units of `prec`, such as `mm` or `mm/day`, in place of its `units` attribute."""
    temperature_units: str | None = None
    """The units of `tmin` and `tmax`, such as `degC` or `K`, in place of their `units` attributes."""

    def plan(self, source: Source) -> Plan:
        variables = {role: self._variable(source, role) for role in OTHER_NAMES}
        prec, dtype = variables["prec"], float_type(*variables.values())
        months = find_calendar(source, prec) or find_months(source, prec)
        month = months.dim
        selects = {role: _select(source, prec, variable, months) for role, variable in variables.items()}
        conversions = {"prec": self._to_millimetres(source, prec, months), **self._to_celsius(variables)}
        converted = {role: _converted(variable, conversions[role]) for role, variable in variables.items()}
        split = tuple(dim for dim in prec.dims if dim != month)
        context: LongSeries | np.dtype[Any]
        if isinstance(months, Calendar):
            inputs = {
                role: unscaled(variable, order=(month, *split), select=selects[role])
                for role, variable in variables.items()
            }
            constants, revision = months.constants(prec, conversions["prec"]), 1
            context = LongSeries(dtype, {role: Scaling.of(variable) for role, variable in converted.items()})
            scratch, about = 2.2 * MONTHS / len(months.month), {"normals_of": months.period}
        else:
            exact = np.result_type(np.float32, *(variable.decoded_dtype for variable in converted.values()))
            inputs = {
                role: Input(each, exact, (month, *split), selects[role]) for role, each in converted.items()
            }
            constants = (
                {"days": months.days} if conversions["prec"].per_day and months.days is not None else {}
            )
            is_converted = any(conversion != Conversion() for conversion in conversions.values())
            context, revision = dtype, 2 if is_converted else months.revision
            scratch, about = 2 / 3 if constants else 0.0, {}
        numbers = np.arange(1, len(VARIABLES) + 1)
        attrs = {"long_name": "bioclimatic variables"} | {
            f"bio{i + 1}": text for i, text in enumerate(VARIABLES)
        }
        return Plan(
            inputs=inputs,
            split=split,
            outputs={
                "bio": Tiles(("bioclim", *split), dtype, {"bioclim": len(numbers)}, attrs, {"bioclim": 1})
            },
            constants=constants,
            context=context,
            coordinates=coordinates_without(source, prec, [month])
            | {"bioclim": Coordinate(("bioclim",), numbers)},
            attrs={
                "convention": "dismo::biovars: quarters wrap, the earliest wins a tie, sd has divisor n - 1",
                "input_units": {role: variable.attrs.get("units") for role, variable in variables.items()},
                "units": "degC and mm; an input without units is taken as it is",
                **about,
            },
            compute_scratch=0.5 + scratch,
            kernel_scratch=scratch,
            core_bytes_per_second=1e9 if about else 1.5e8,
            revision=revision,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        months, dtype = _twelve_months(batch)
        inputs = [values.reshape(MONTHS, -1) for values in months]
        bio = np.empty((len(VARIABLES), inputs[0].shape[1]), dtype)
        with np.errstate(all="ignore"):
            for block in blocks(bio.shape[1], 3 * MONTHS):
                bio[:, block] = _biovars(*(values[:, block].astype(np.float64) for values in inputs))
        return {"bio": bio.reshape(len(bio), *batch["prec"].shape[1:])}

    def kernel(self, batch: Batch) -> dict[str, Any]:
        (prec, tmin, tmax), dtype = _twelve_months(batch)
        bio, pixels = batch.xp.empty((len(VARIABLES), *prec.shape[1:]), dtype), prec.size // MONTHS
        args = (prec, tmin, tmax, bio, pixels, TIE)
        types = {"VALUE": c_type(prec.dtype), "RESULT": c_type(bio.dtype)}
        CUDA.launch("bioclim", -(-pixels // THREADS), THREADS, args, 0, **types)
        return {"bio": bio}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        warnings = empty_inputs(source, *plan.inputs.values())
        prec = plan.inputs["prec"]
        if not warnings and not _units(prec.variable, self.prec_units) and _is_tiny(source, prec):
            warnings.append(
                f"{prec.variable.name!r} has no units, and its values are below {SMALLEST_TOTAL_MILLIMETRES}. "
                "BIO15 is wrong unless they are totals in mm. State the units, as with -p prec_units='kg m-2 s-1'."
            )
        seen = {}
        for role in () if warnings else ("tmin", "tmax", "prec"):
            wanted, context = plan.inputs[role], plan.context
            values = _some_values(source, wanted)
            seen[role] = context.scalings[role].apply(values) if isinstance(context, LongSeries) else values
            what, most, unit, option = (
                ("amounts", MOST_MILLIMETRES, "mm", "prec_units=mm/day")
                if role == "prec"
                else ("temperatures", MOST_CELSIUS, "°C", "temperature_units=K")
            )
            odd = seen[role][np.abs(seen[role]) > most]
            if 10 * len(odd) > len(values):
                warnings.append(
                    f"{wanted.variable.name!r} has {what} such as {np.median(odd):.4g} {unit}, so the results are "
                    f"wrong. Check its units, scale and missing value, or state them, as with -p {option}."
                )
                break
        tmin, tmax = plan.inputs["tmin"], plan.inputs["tmax"]
        are_paired = not warnings and _lie_alike(tmin, tmax) and len(seen["tmin"]) == len(seen["tmax"])
        if are_paired and 2 * np.count_nonzero(seen["tmin"] > seen["tmax"]) > len(seen["tmin"]):
            low, high = tmin.variable.name, tmax.variable.name
            warnings.append(
                f"The minimum {low!r} is mostly above the maximum {high!r}, so the results are wrong. "
                f"If they are exchanged, give -p tmin={high} -p tmax={low}."
            )
        return Finished(warnings=warnings)

    def _variable(self, source: Source, role: str) -> Variable:
        name = getattr(self, role)
        usual = (
            [other for other in OTHER_NAMES[role] if other in source]
            if name == role and name not in source
            else []
        )
        try:
            return source.variable(usual[0] if len(usual) == 1 else name)
        except InputError as error:
            if name != role:
                raise
            raise InputError(f"{error} Name the variable with -p {role}=NAME.") from None

    def _to_millimetres(self, source: Source, prec: Variable, months: Months | Calendar) -> Conversion:
        conversion = _conversion(prec, self.prec_units, to_millimetres, "prec_units=mm or mm/day")
        if conversion.per_day and isinstance(months, Months) and months.days is None:
            raise InputError(
                f"{prec.name!r} is a rate, in {_units(prec, self.prec_units)!r}, and its totals need the length "
                f"of each month, but nothing says which month is which. Give {months.dim!r} dates or the "
                f"numbers 1 to 12; in xarray, assign_coords({months.dim}=range(1, 13)) does so."
            )
        is_monthly = isinstance(months, Months) or months.is_monthly
        if is_monthly and _units(prec, None) == "m" and self.prec_units is None:
            source.warn(
                f"{prec.name!r} is in 'm', which is taken as each month's total. ERA5's monthly means say 'm' for "
                "metres a day: for those, add -p prec_units=m/day. -p prec_units=m ends this warning."
            )
        return conversion

    def _to_celsius(self, variables: dict[str, Variable]) -> dict[str, Conversion]:
        tmin, tmax, stated = variables["tmin"], variables["tmax"], self.temperature_units
        low = _conversion(tmin, stated, to_celsius, "temperature_units=degC or K")
        high = _conversion(tmax, stated, to_celsius, "temperature_units=degC or K")
        if low != high and not (_units(tmin, stated) and _units(tmax, stated)):
            raise InputError(
                f"{tmin.name!r} has the units {tmin.attrs.get('units')!r} and {tmax.name!r} has "
                f"{tmax.attrs.get('units')!r}. Give both their units, or state them with -p temperature_units=..."
            )
        return {"tmin": low, "tmax": high}


def _units(variable: Variable, stated: str | None) -> str:
    return str(stated or variable.attrs.get("units") or "").strip()


def _conversion(
    variable: Variable, stated: str | None, read: Callable[[str], Conversion | None], example: str
) -> Conversion:
    units = _units(variable, stated)
    conversion = read(units) if units else Conversion()
    if conversion is None:
        raise InputError(
            f"bioclim cannot convert the units {units!r} of {variable.name!r}. Check the variable, or state its "
            f"units with -p {example}. A factor such as 0.1 belongs in its scale_factor attribute."
        )
    return conversion


def _converted(variable: Variable, conversion: Conversion) -> Variable:
    """The variable with the conversion folded into its packing, which the engine applies as it decodes."""
    packing = variable.packing
    scale, offset = packing.scale * conversion.scale, packing.offset * conversion.scale + conversion.offset
    return replace(variable, packing=replace(packing, scale=scale, offset=offset))


def _select(
    source: Source, prec: Variable, variable: Variable, months: Months | Calendar
) -> dict[str, NDArray[Any]]:
    """The positions that put a variable on the grid of `prec`, and twelve months with January first."""
    select = match_grid(source, prec, variable)
    if isinstance(months, Calendar):
        return select
    order = select.pop(months.dim, np.arange(MONTHS))[months.order]
    if (np.diff(order) < 0).any():
        select[months.dim] = order
    return select


def _twelve_months(batch: Batch) -> tuple[list[Array], np.dtype[Any]]:
    """Each month's precipitation in mm and its two temperatures in °C, and the type of the result."""
    context = batch.context
    if isinstance(context, LongSeries):
        return [normals(batch, role, scaling) for role, scaling in context.scalings.items()], context.dtype
    return [_rain(batch), batch["tmin"], batch["tmax"]], context


def _rain(batch: Batch) -> Array:
    """Each month's precipitation in mm."""
    prec = batch["prec"]
    if "days" not in batch.constants:
        return prec
    days = batch.constants["days"].reshape(MONTHS, *[1] * (prec.ndim - 1))
    return (prec * days).astype(prec.dtype, copy=False)


def _is_tiny(source: Source, prec: Input) -> bool:
    def has_a_total(stored: NDArray[Any]) -> bool:
        return bool((prec.variable.packing.decode(stored, np.float64) >= SMALLEST_TOTAL_MILLIMETRES).any())

    return search(source, prec, has_a_total) is not None


def _some_values(source: Source, wanted: Input) -> NDArray[np.float64]:
    """The finite ones of the first chunk that has any."""
    found = np.empty(0)

    def has_values(stored: NDArray[Any]) -> bool:
        nonlocal found
        values = wanted.variable.packing.decode(stored, np.float64)
        found = values[np.isfinite(values)]
        return bool(found.size)

    search(source, wanted, has_values)
    return found


def _lie_alike(first: Input, second: Input) -> bool:
    """Whether `_some_values` looks at the same places and dates in both."""
    ours, theirs = first.variable, second.variable
    return (ours.dims, ours.chunks) == (theirs.dims, theirs.chunks) and all(
        np.array_equal(first.select.get(dim, ()), second.select.get(dim, ())) for dim in ours.dims
    )


def _biovars(rain: NDArray[Any], tmin: NDArray[Any], tmax: NDArray[Any]) -> NDArray[Any]:
    """(19, pixels) from three of (12, pixels)."""
    heat, pixels = (tmin + tmax) / 2, np.arange(rain.shape[1])
    rains, heats = (values + np.roll(values, -1, 0) + np.roll(values, -2, 0) for values in (rain, heat))
    quarters = [
        (sums >= sums.max(axis=0) - TIE * np.abs(months).max(axis=0)).argmax(axis=0)
        for sums, months in ((rains, rain), (-rains, rain), (heats, heat), (-heats, heat))
    ]
    daily, hottest, coldest = _total(tmax - tmin) / MONTHS, tmax.max(axis=0), tmin.min(axis=0)
    bio = [
        *(_total(heat) / MONTHS, daily, 100 * daily / (hottest - coldest), 100 * _deviation(heat)),
        *(hottest, coldest, hottest - coldest),
        *(heats[quarter, pixels] / 3 for quarter in quarters),
        *(
            _total(rain),
            rain.max(axis=0),
            rain.min(axis=0),
            100 * _deviation(rain) / (_total(rain) / MONTHS + 1),
        ),
        *(rains[quarter, pixels] for quarter in quarters),
    ]
    return np.where(np.isfinite(rain + heat).all(axis=0), bio, np.nan)


def _total(months: NDArray[Any]) -> Any:
    """Month by month. `sum` would add in another order for a batch of one pixel."""
    return reduce(np.add, months)


def _deviation(months: NDArray[Any]) -> Any:
    return np.sqrt(_total((months - _total(months) / MONTHS) ** 2) / (MONTHS - 1))
