"""The `headrace` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from headrace.cli.starting import importing, starting_job
from headrace.cli.status import INTERRUPTED
from headrace.errors import InputError
from headrace.system import require_supported_system


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        require_supported_system()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    is_the_process = arguments is None
    if is_the_process:
        atexit.register(gc.freeze)  # The system frees the memory faster than Python's last collections.
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Schedulers stop a job with SIGTERM. As a KeyboardInterrupt it unwinds, and leaves the run resumable.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with importing(), starting_job(arguments) if is_the_process else nullcontext():
            from headrace.cli.app import make_app

            app = make_app(arguments)
        app(arguments, prog_name="headrace")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, earlier)
