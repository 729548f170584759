"""Running a workload's `kernel` without a GPU: its CUDA is compiled by g++ and watched by sanitizers.

This serves kernels whose threads neither wait for one another nor exchange values.
"""

import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.kernels import CudaSource

NOT_NUMPY = SimpleNamespace(**vars(np))
"""Code that asks whether `xp` is NumPy takes its GPU path."""
CHECKS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def run_kernels_on_host(cls, monkeypatch, folder):
    """From now on a CPU run of this workload goes through its `kernel`. Gives the list of kernels launched."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    programs, launched, lock = {}, [], threading.Lock()

    def launch(source, name, grid, block, args, shared_bytes=0, **macros):
        arrays = list({id(each): each for each in args if isinstance(each, np.ndarray)}.values())
        assert all(array.flags.c_contiguous for array in arrays)
        places = {id(array): place for place, array in enumerate(arrays)}
        scalars = [np.array(each) for each in args if id(each) not in places]
        numbers = iter(range(len(arrays), len(args)))
        given = [
            f"given[{places[id(each)]}]"
            if id(each) in places
            else f"*({'double' if isinstance(each, float) else 'long long'}*)given[{next(numbers)}]"
            for each in args
        ]
        text = f'#include "kernels_on_host.h"\n{source.text(**macros)}\n'
        text += "Key staged[48 * 1024 / sizeof(Key)];\n" if "extern __shared__" in text else ""
        text += f"int main() {{ serve([](Buffers& given) {{ {name}({', '.join(given)}); }}); }}\n"
        with lock:
            if text not in programs:
                programs[text] = folder / f"{name}-{len(programs)}"
                options = ["-std=c++17", "-w", *CHECKS, f"-I{Path(__file__).parent}", "-o", programs[text]]
                subprocess.run(["g++", "-xc++", "-", *options], input=text.encode(), check=True)
        buffers, (columns, rows) = [*arrays, *scalars], (*np.atleast_1d(grid), 1)[:2]
        head = np.int64([columns, rows, block, len(buffers), *(each.nbytes for each in buffers)])
        sent = b"".join(each.tobytes() for each in (head, *buffers))
        done = subprocess.run(
            [programs[text]], input=sent, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        assert done.returncode == 0, done.stderr.decode()
        start = 0
        for array in arrays:
            if (found := done.stdout[start : start + array.nbytes]) != array.tobytes():
                array[...] = np.frombuffer(found, array.dtype).reshape(array.shape)
            start += array.nbytes
        launched.append(name)

    monkeypatch.setattr(CudaSource, "launch", launch)
    monkeypatch.setattr(cls, "compute", lambda self, batch: self.kernel(replace(batch, xp=NOT_NUMPY)))
    return launched
