"""Compiling the reading loops ahead of the first run, which would otherwise take slower routes meanwhile."""

from headrace.codecs import xtc
from headrace.jit.background import wait_for_compilers
from headrace.sources.trajectories import compiled, mending
from headrace.storage.native import blocks, workspace


def compile_loops() -> None:
    workspace.start_compiling()
    blocks.is_compiled()
    xtc.start_compiling()
    compiled.start_compiling()
    mending.start_compiling()
    wait_for_compilers()
