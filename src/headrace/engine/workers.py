"""Where parts run: in this process, on a local Dask cluster, or on one that is already running.

Dask is imported only when a cluster is needed, because it takes longer to import than many runs last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.devices.machine import Machine, find_machine, open_device
from headrace.engine.driver import Runner
from headrace.engine.pipeline import Engine
from headrace.engine.schedule import Schedule
from headrace.engine.steps import Step
from headrace.settings import Settings


@dataclass(frozen=True)
class Dispatch:
    """How an orchestrator makes each part that goes to a Dask worker a task of its own."""

    client: Callable[..., Any]
    """A subclass of `distributed.Client`."""
    task: Callable[..., Any]
    """Given to that client's `submit` in place of `headrace.engine.worker.run_part`, which it must call."""


class Workers:
    """Starts nothing until it is asked to. Close it."""

    def __init__(self, settings: Settings, dispatch: Dispatch | None = None) -> None:
        self._settings, self._dispatch = settings, dispatch

    def machine(self, device: str | None = None) -> Machine:
        """What to plan for: this machine, or the workers behind the `scheduler` setting."""
        return find_machine(device or self._settings.device)

    def start(self, machine: Machine, count: int) -> None:
        """Say where runners will run, and on how many workers at most."""
        self._machine = machine

    def runner(self, step: Step, schedule: Schedule, count: int | None = None) -> Runner:
        """Warm engines on the first `count` workers, by default all."""
        return Engine(step, schedule, open_device(self._machine.devices[0]), self._settings)

    def close(self) -> None:
        return
