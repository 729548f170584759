"""Jobs on generated data whose defaults are far from the best.

Their time goes to waiting, which the programs here simulate, so that their grids hardly depend on the machine.
"""

import contextlib
import functools
import subprocess
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from benchmarks.bound_jobs import Glance
from benchmarks.stores import write_repeated
from headrace import Tunable
from headrace.units import KiB, MiB

LATENCY_SECONDS = 0.08
SERVED_AT_ONCE = 80
_COLUMNS = 4096
_accelerator = threading.Lock()


class Blocked(Glance):
    """A simulated model on one accelerator. A call costs 1 ms, and blocks beyond 32 rows spill out of its cache."""

    block: int = Tunable(4, [2, 4, 8, 16, 32, 64, 128])

    def compute(self, batch):
        rows = len(batch["x"])
        calls, spill = -(-rows // self.block), max(min(rows, self.block) / 32, 1)
        time.sleep(1e-4 * rows)  # Preparing the rows, which other lanes can overlap.
        with _accelerator:
            time.sleep(1e-3 * calls + 1e-4 * rows * spill)
        return super().compute(batch)


class Hungry(Glance):
    """A simulated call to a service, which takes 8 ms and 0.25 ms a row, and needs much memory for each batch."""

    def plan(self, source):
        plan = super().plan(source)
        return type(plan)(plan.inputs, plan.split, plan.outputs, compute_scratch=8, fixed_scratch_bytes=MiB)

    def compute(self, batch):
        time.sleep(8e-3 + 2.5e-4 * len(batch["x"]))
        return super().compute(batch)


def make_store(path, size_bytes, chunk_bytes=64 * KiB):
    block = np.random.default_rng(0).random((min(4 * MiB, size_bytes) // 4 // _COLUMNS, _COLUMNS), np.float32)
    if not path.exists():
        write_repeated(
            path, block, size_bytes, (chunk_bytes // 4 // _COLUMNS, _COLUMNS), "raw", None, 4 * MiB
        )
    return path


class _SlowHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    slots = threading.Semaphore(SERVED_AT_ONCE)

    def send_head(self):
        with self.slots:
            time.sleep(LATENCY_SECONDS)
        return super().send_head()

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        """A trial that is dropped hangs up."""


@contextlib.contextmanager
def served_slowly(store):
    """The store's URL, on a loopback server in a process of its own."""
    command = [sys.executable, "-m", __name__, str(store.parent)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/{store.name}"
        finally:
            server.kill()


if __name__ == "__main__":
    with _Server(("127.0.0.1", 0), functools.partial(_SlowHandler, directory=sys.argv[1])) as listening:
        print(listening.server_port, flush=True)
        listening.serve_forever()
