"""Prefect tasks, for headrace's flows and for flows of one's own. They pass paths and JSON, never arrays.

A job is a dict from `job_spec`. `examples/own_flow.py` shows them in use.
"""

import os

os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import.

from headrace.jobfile import job_spec
from headrace.tasks.blocks import credentials_from
from headrace.tasks.declaring import watching
from headrace.tasks.importing import import_files
from headrace.tasks.running import gather, opened, report, stream
from headrace.tasks.tuning import report_sweep, tune, tune_if_needed

__all__ = [
    "credentials_from",
    "gather",
    "import_files",
    "job_spec",
    "opened",
    "report",
    "report_sweep",
    "stream",
    "tune",
    "tune_if_needed",
    "watching",
]
