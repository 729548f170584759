"""What runs in a helper process. `helpers` starts it, and says what it is for."""

import functools
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

from headrace.devices.machine import open_device
from headrace.each.plan import Planner
from headrace.each.runner import Stores
from headrace.each.small import Done, SmallStores, recorded
from headrace.engine.pipeline.engine import one_blas_thread
from headrace.engine.pipeline.shared_lanes import HeldPart
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step


def serve(descriptors: Sequence[int]) -> None:
    """Each connection brings one store at a time. The input closes however the parent ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    watcher = threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True)
    watcher.start()
    connections = [Connection(descriptor) for descriptor in descriptors]
    work, first_number = connections[0].recv()
    planner, small = Planner(), work.small_stores()
    if work.machine.kind != "cuda":  # As in the parent, for as long as it has lanes.
        one_blas_thread(open_device("cpu")).__enter__()
    with suppress(Exception):  # This loads the code and the topology, before any store waits for that.
        small.fit(planner.plan(work.job_of(0)))
    connections[0].send_bytes(b"ready")
    for number, connection in enumerate(connections, first_number):
        arguments = connection, work, planner, small
        threading.Thread(target=_answer, args=arguments, name=f"store_h{number}", daemon=True).start()
    watcher.join()


def _answer(connection: Connection, work: Stores, planner: Planner, small: SmallStores) -> None:
    try:
        while True:
            number, done = connection.recv(), None
            with suppress(Exception, CancelledError):  # The parent meets the same error, and reports it.
                done = _do(connection, number, work, planner, small)
            connection.send(done)
    finally:
        connection.close()


def _do(
    connection: Connection, number: int, work: Stores, planner: Planner, small: SmallStores
) -> Done | None:
    planned, folder = planner.plan(work.job_of(number)), work.folder_of(number)
    done = recorded(planned, folder, work.machine)
    fitted = None if done else small.fit(planned)
    return small.run(fitted, number, folder, functools.partial(_carry, connection)) if fitted else done


def _carry(connection: Connection, step: Step, schedule: Schedule) -> list[HeldPart]:
    connection.send_bytes(cloudpickle.dumps((step, schedule)))
    parts: list[HeldPart] | None = connection.recv()
    if parts is None:
        raise CancelledError
    return parts
