"""A flow of one's own, from headrace's tasks: run RMSD, then find the frame that strays furthest.

python examples/own_flow.py STORE OUT
"""

import sys

from prefect import flow, task

import headrace
from headrace import tasks
from headrace.flows import prefect_server


@task
def furthest_frame(out: str) -> int:
    table = headrace.Result.open(out).table()
    return int(table.sort_by([("rmsd", "descending")])["frame"][0].as_py())


@flow
def find_furthest_frame(store: str, out: str) -> int:
    job = tasks.job_spec("rmsd", store, out, params={"reference": 0})
    with tasks.opened(job) as folder:
        tasks.stream(folder)
        tasks.gather(folder)
        tasks.report(folder)
    return furthest_frame(folder)


if __name__ == "__main__":
    with prefect_server():  # The configured server, or else an embedded one.
        print(f"Frame {find_furthest_frame(*sys.argv[1:])} is furthest from the first.")
