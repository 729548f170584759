"""Letting a chain's inputs that are bands of the same blocks share one decoding of them."""

from dataclasses import replace

from headrace.engine.planning.inputs import Axis, PlannedInput
from headrace.engine.planning.passes import Pass
from headrace.source import Variable


def with_joined_bands(work: Pass) -> Pass:
    """The pass with each such input as one position of a joined variable. The arrays of its batches are the same.

    Only chains are changed, because the markers of other runs that users have stored count the variables apart.
    """
    from_files = [variable for variable in work.variables if variable.opener]
    if not work.members[0].fusion or len(from_files) < 2:
        return work
    from headrace.sources.rasters.interleaved import BAND_AXIS, joined_bands

    places = {
        band.location: (joined, place)
        for joined, bands in joined_bands(from_files)
        for place, band in enumerate(bands)
    }

    def changed(wanted: PlannedInput) -> PlannedInput:
        location = wanted.variable.location
        return _as_a_band(wanted, *places[location], BAND_AXIS) if location in places else wanted

    members = (
        replace(m, inputs={key: changed(each) for key, each in m.inputs.items()}) for m in work.members
    )
    joined_work = Pass(tuple(members))
    # Inputs with unlike halos or selections would each fetch all the bands.
    saves = len(work.fetches) - len(joined_work.fetches) >= len(work.variables) - len(joined_work.variables)
    return joined_work if places and saves else work


def _as_a_band(wanted: PlannedInput, joined: Variable, place: int, axis: int) -> PlannedInput:
    def moved(number: int) -> int:
        return number + (number >= axis)

    band = Axis(joined.chunks[axis], range(place, place + 1), (0, 0), "nan", None)
    return replace(
        wanted,
        variable=joined,
        axes=(*wanted.axes[:axis], band, *wanted.axes[axis:]),
        order=tuple(map(moved, wanted.order)),
        used={moved(number): positions for number, positions in wanted.used.items()},
    )
