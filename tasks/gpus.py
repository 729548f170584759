"""The limit of one run to a GPU.

It is the file lock that sweeps take, which the system frees the moment that its holder dies. A concurrency limit
of Prefect's would stay taken until its lease ran out, and would not reach runs that report to another server.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from headrace.devices.machine import find_machine
from headrace.settings import Settings

SHARING_VARIABLE = "HEADRACE_SHARE_GPU"


@contextmanager
def holding_gpus(settings: Settings) -> Iterator[bool]:
    """Wait until no other run or sweep has this run's GPUs, and keep them during the block.

    Yields whether any is held. The GPUs of a running cluster are not this machine's to lock.
    """
    may_share = os.environ.get(SHARING_VARIABLE, "").lower() not in ("", "0", "false", "no")
    machine = None if may_share or settings.scheduler else find_machine(settings.device)
    if machine is None or machine.kind == "cpu":
        yield False
        return
    from headrace.tuning.lock import sole_use

    with sole_use(replace(machine, devices=machine.devices[: settings.workers])):
        yield True
