"""The toolkit for trajectory workloads of your own. docs/trajectory-toolkit.md is its guide."""

from headrace.workloads.molecular.toolkit.analysis import TrajectoryWorkload
from headrace.workloads.molecular.toolkit.cells import Pairs
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.system import Fit, System
from headrace.workloads.molecular.toolkit.topology import Selection

__all__ = ["Fit", "Frames", "Pairs", "Selection", "System", "TrajectoryWorkload"]
