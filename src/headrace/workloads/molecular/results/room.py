"""Telling a user what a result needs, and what there is."""

from headrace.units import format_bytes
from headrace.workload import Room

DISK_COPIES = 3
"""What `finish` gets lies in the markers, and twice more while it is merged."""


def lacking(needed: Room, room: Room) -> str:
    """A clause that says what there is too little of, or nothing."""
    for wanted, free, what in (
        (needed.disk_bytes, room.disk_bytes, "of disk, but only {} is free"),
        (needed.host_bytes, room.host_bytes, "of memory, but the budget (--host-memory) is {}"),
        (needed.batch_bytes, room.batch_bytes, "on the device, but the budget (--device-memory) is {}"),
    ):
        if wanted > free:
            return f"needs about {format_bytes(wanted)} {what.format(format_bytes(free))}"
    return ""
