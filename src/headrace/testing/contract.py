"""Holding a workload to the contract, on a small store."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from numpy.typing import NDArray

from headrace.api.rechunk import copy_store
from headrace.api.run import open_run
from headrace.devices.machine import find_machine
from headrace.engine.prepare import plan_job
from headrace.errors import InputError, WorkloadError
from headrace.job import Named, Store, make_job
from headrace.source import Variable
from headrace.sources.opening import open_source
from headrace.storage.picked_chunks import PickedChunks
from headrace.verification.comparison import Errors
from headrace.workload import Batch, Tolerance, Workload

_WHOLE = {"part_size": "1TiB", "batch_size": "1TiB"}
_SMALLEST = {"part_size": "1B", "batch_size": "1B", "prefetch": 3}

Outputs = dict[str, NDArray[Any]]


class ContractError(WorkloadError, AssertionError):
    """A workload's answer depends on how or where it is run.

    Example:
        >>> @headrace.over_rows
        ... def running_total(positions):
        ...     return positions[:, 0, 0].cumsum()
        >>> try:
        ...     check_workload(running_total, "md.zarr", device="cpu")
        ... except ContractError as error:
        ...     print(str(error).partition(":")[0])
        running_total fails the check of small, ragged batches on cpu against one batch on the CPU
    """


def check_workload(
    workload: Named, store: str | Path, params: Mapping[str, Any] | None = None, *, device: str = "auto"
) -> list[str]:
    """Check that a workload gives one answer however it is run.

    The reference is the whole store as one batch on the CPU. It is compared, within the workload's `tolerance`
    and NaN for NaN, with a copy in ragged chunks cut into the smallest batches, on the CPU, on the test device,
    and on a GPU if `device` finds one. The same follows with a NaN in the input.

    Args:
        workload: One workload, in any form that `headrace.run` takes.
        store: A small input for it.
        params: The workload's parameters.
        device: `cpu` leaves out the GPU, and `cuda` insists on it.

    Returns:
        A phrase for each check that was made.

    Raises:
        ContractError: Two ways of running it give different answers, or it writes to its input.
        InputError: The workload cannot run on this store, or several workloads were given.

    Example:
        >>> check_workload("stats", "dem.zarr", device="cpu")[0]
        'small, ragged batches on cpu against one batch on the CPU'
    """
    devices = ["cpu", "test", *[device] * (find_machine(device).kind == "cuda")]
    with tempfile.TemporaryDirectory() as name:
        folder, ragged = Path(name), Path(name) / "ragged.zarr"
        job = make_job(workload, store, folder / "out", params)
        if len(job.workloads) > 1:
            raise InputError("check_workload takes one workload at a time.")
        planned = plan_job(job)
        main = planned.passes[-1].variables[0]
        if isinstance(main.opener, PickedChunks):
            main = main.opener.variable
        source, (instance,) = planned.source, job.workloads
        ragged.mkdir()
        copy_store(source, [source.variable(path) for path in source.names()], ragged, _ragged_chunks)
        checks = list(_compare(instance, job.store, ragged, folder / "out", devices, ""))
        if _plant_nan(ragged, main.name):
            with contextlib.suppress(InputError):  # Refusing NaN is within the contract.
                checks += _compare(
                    instance, ragged, ragged, folder / "out", devices, ", with a NaN in the input"
                )
    return checks


def _compare(
    workload: Workload, whole: Store, ragged: Path, out: Path, devices: list[str], case: str
) -> Iterator[str]:
    expected = _outputs(_guarded(workload), whole, out, device="cpu", **_WHOLE)
    for device in devices:
        check = f"small, ragged batches on {'cuda' if device == 'auto' else device} against one batch on the CPU{case}"
        found = _outputs(workload, ragged, out, device=device, **_SMALLEST)
        for name in expected.keys() | found.keys():
            _require_same(
                f"{workload.name} fails the check of {check}: {name!r}",
                found,
                expected,
                name,
                workload.tolerance,
            )
        yield check


def _require_same(what: str, found: Outputs, expected: Outputs, name: str, tolerance: Tolerance) -> None:
    if name not in found or name not in expected:
        raise ContractError(f"{what} is missing from one of them.")
    errors = Errors(tolerance)
    errors.add(found[name], expected[name])
    if not errors.ok:
        raise ContractError(
            f"{what} differs; {errors.first_fault}. A result may depend only on its own rows or its halo: "
            "declare a wider halo, a reduction, or fewer split dimensions."
        )


def _outputs(workload: Workload, store: Store, out: Path, **settings: Any) -> Outputs:
    with open_run(
        make_job(workload, store, out, settings=settings | {"overwrite": True, "workers": 1})
    ) as running:
        running.stream()
        result = running.gather()
    names = result.card["workloads"][0]["results"]
    for name in names:
        if not name.endswith((".parquet", ".zarr")):
            raise InputError(f"check_workload compares tables and arrays, and cannot read {name}.")
    outputs: Outputs = {}
    if f"{workload.name}.parquet" in names:
        table = result.table()
        outputs |= {name: _flat(table[name].combine_chunks()) for name in table.column_names}
    if f"{workload.name}.zarr" in names:
        arrays = zarr.open_group(out / f"{workload.name}.zarr", mode="r").arrays()
        outputs |= {name: np.asarray(array[...]) for name, array in arrays}
    return outputs


def _flat(column: Any) -> NDArray[Any]:
    while pa.types.is_fixed_size_list(column.type):
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _guarded(workload: Workload) -> Workload:
    """The same workload, refusing to let `compute` change its inputs, which other workloads share."""

    def compute(self: Workload, batch: Batch) -> Mapping[str, Any]:
        before = {name: array.tobytes() for name, array in batch.inputs.items()}
        answer = workload.compute(batch)
        for name, array in batch.inputs.items():
            if array.tobytes() != before[name]:
                raise ContractError(f"{workload.name} writes to its input {name!r}. Change a copy instead.")
        return answer

    guarded: Any = type(
        "Guarded", (type(workload),), {"compute": compute, "name": workload.name, "__module__": __name__}
    )
    instance: Workload = guarded.model_construct(workload.model_fields_set, **dict(workload))
    return instance


def _ragged_chunks(variable: Variable) -> list[int]:
    """Three chunks along each axis, the last one short; a short axis is left whole."""
    return [max(size, 1) if size < 5 else math.ceil((size + 1) / 3) for size in variable.shape]


def _plant_nan(store: Path, name: str) -> bool:
    """On a chunk's corner, so that it lies in its neighbours' halos."""
    variable = open_source(store).variable(name)
    missing = variable.packing.missing
    if variable.dtype.kind != "f" and not missing:
        return False
    stored = (
        np.array(missing[0], variable.packing.view or variable.dtype).view(variable.dtype)
        if missing
        else np.nan
    )
    corner = tuple(min(chunk, size - 1) for chunk, size in zip(variable.chunks, variable.shape, strict=True))
    zarr.open_array(variable.location)[corner] = stored
    return True
