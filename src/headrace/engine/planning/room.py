"""Letting workloads refuse a result that the budget or the disk cannot hold."""

import shutil
from pathlib import Path

from headrace.engine.planning.memory import Budget
from headrace.engine.planning.passes import Pass
from headrace.errors import InputError, users_code
from headrace.workload import Room


def check_room(work: Pass, budget: Budget, folder: Path) -> None:
    """`folder` is the run's working folder, which may not exist yet."""
    for member in work.members:
        if member.plan.check_room:
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            room = Room(budget.host_bytes, budget.batch_room_bytes, shutil.disk_usage(existing).free)
            with users_code(f"The check_room of {member.name}", InputError):
                member.plan.check_room(room)
