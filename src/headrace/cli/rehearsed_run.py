"""The process in which a sweep rehearses `headrace run`. It starts and ends as that command does.

Its arguments are some of the command's. It reads a line of import paths and a pickled `Rehearsal`, and prints what
`Rehearsal.perform` returns. Prefect keeps no flow run of it.
"""

import atexit
import gc
import json
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from headrace.cli.starting import importing, starting_job


def main(arguments: list[str]) -> None:
    atexit.register(gc.freeze)
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A workload may print.
    with importing(), starting_job(arguments):
        from headrace.cli.app import make_app

        make_app(arguments)
        from headrace.cli.terminal import progress_bars
        from headrace.report import summary, write_report

    sys.path += [path for path in json.loads(sys.stdin.buffer.readline()) if path not in sys.path]
    rehearsal = pickle.load(sys.stdin.buffer)
    with answer, progress_bars():
        if "--direct" not in arguments:
            _rehearse_prefect()
        print(rehearsal.perform(), file=answer)
        write_report(rehearsal.out)
        summary(rehearsal.out)


def _rehearse_prefect() -> None:
    """Start and stop the server, and run an empty flow of as many tasks as a run has, which is then deleted.

    A server that others share is only greeted, since its automations might answer any flow.
    """
    from headrace.flows import server

    embedded = server.start()
    with importing():
        import prefect.exceptions
        import prefect.flow_engine
        from prefect.context import FlowRunContext

        import headrace.flows.run  # noqa: F401

    @prefect.flow(name="headrace-rehearsal", persist_result=False)
    def empty_flow() -> Any:
        for name in ("plan", "stream", "gather", "report"):
            prefect.task(name=name)(lambda: prefect.get_run_logger().info("A rehearsal."))()
        context = FlowRunContext.get()
        assert context is not None and context.flow_run is not None  # noqa: PT018
        return context.flow_run.flow_id

    with server.prefect_server():
        flow_id = empty_flow() if embedded else None
    if flow_id:
        deleted_by_another = suppress(prefect.exceptions.ObjectNotFound)
        with server.prefect_server(), prefect.get_client(sync_client=True) as client, deleted_by_another:
            client.delete_flow(flow_id)


if __name__ == "__main__":
    main(sys.argv[1:])
