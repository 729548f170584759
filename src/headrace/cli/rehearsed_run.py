"""The process in which a sweep rehearses `headrace run`. It starts and ends as that command does.

Its arguments are some of the command's. It reads a line of import paths and a pickled `Rehearsal`, and prints what
`Rehearsal.perform` returns. It starts no flow, so Prefect keeps no record of it.
"""

import atexit
import gc
import json
import os
import pickle
import sys
from contextlib import ExitStack

from headrace.cli.starting import importing, starting_job


def main(arguments: list[str]) -> None:
    atexit.register(gc.freeze)
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A workload may print.
    with importing(), starting_job(arguments):
        from headrace.cli.app import make_app

        make_app(arguments)
        import headrace.api.run
        from headrace.cli.terminal import progress_bars
        from headrace.flows import server
        from headrace.report import summary, write_report

    sys.path += [path for path in json.loads(sys.stdin.buffer.readline()) if path not in sys.path]
    rehearsal = pickle.load(sys.stdin.buffer)
    with answer, ExitStack() as held:
        held.enter_context(progress_bars())
        if "--direct" not in arguments:
            server.start()
            with importing():
                import prefect.flow_engine  # noqa: F401

                import headrace.flows.run  # noqa: F401
            held.enter_context(server.prefect_server())
        print(rehearsal.perform(), file=answer)
        write_report(rehearsal.out)
        summary(rehearsal.out)


if __name__ == "__main__":
    main(sys.argv[1:])
