"""The contract between an analysis and the engine.

A workload plans once and computes batch by batch. Reading, streams, merging and checkpoints are not its job.
"""

from headrace.workload.batch import Array, Batch, Device
from headrace.workload.contract import MODEL_TOLERANCE, Plan, Room, Tolerance, Workload, has_setup
from headrace.workload.inputs import Boundary, Input
from headrace.workload.results import BlockTable, Chart, Columns, Finished
from headrace.workload.tunable import Tunable, tunables

__all__ = [
    "MODEL_TOLERANCE",
    "Array",
    "Batch",
    "BlockTable",
    "Boundary",
    "Chart",
    "Columns",
    "Device",
    "Finished",
    "Input",
    "Plan",
    "Room",
    "Tolerance",
    "Tunable",
    "Workload",
    "has_setup",
    "tunables",
]
