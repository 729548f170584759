"""How a job runs. One model serves the library, the command line, job files and flows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from headrace.checked_model import CheckedModel
from headrace.errors import InputError, choices
from headrace.units import exact_bytes, parse_bytes

TUNED = ("batch_size", "prefetch", "readers", "workers", "decode")
"""The settings that a sweep varies. None of them changes an answer or a stored layout."""

Route = Literal["host", "device"]
Model = TypeVar("Model", bound=BaseModel)


def _device(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|(cuda|test)(:\d+(,\d+)*)?", name.lower()):
        raise ValueError("write auto, cpu, cuda, or cuda:0,1 for some of the GPUs")
    return name.lower()


def _rows_or_bytes(size: Any) -> int | str:
    if not str(size).strip().isdecimal():
        return exact_bytes(parse_bytes(size))
    if int(size) < 1:
        raise ValueError("write a number of rows from 1, or a size like 256MiB")
    return int(size)


def _names(names: Any) -> Any:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names


Size = Annotated[int, BeforeValidator(parse_bytes)]


class Settings(CheckedModel):
    """How a job runs. A setting left as None is tuned, or follows from the machine.

    Raises:
        pydantic.ValidationError: A setting is unknown or has a wrong value. `replace`, and the functions that take
            settings as keywords, raise `InputError` instead.

    Example:
        >>> Settings(device="cpu").replace(host_memory="1GiB").host_memory
        1073741824
    """

    device: Annotated[str, BeforeValidator(_device)] = "auto"
    """auto, cpu, cuda, or cuda:0,1 for some of the GPUs."""
    batch_size: Annotated[int | str, BeforeValidator(_rows_or_bytes)] | None = None
    """Decoded input per kernel call: a size like 256MiB, or a bare number of rows. Rounded to whole chunks."""
    prefetch: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Batches in flight beyond the one being computed; 0 means no overlap."""
    readers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Reading and decoding threads per worker."""
    workers: Annotated[int, Field(ge=1)] | None = None
    """Dask worker processes; 1 runs in the calling process. By default one per GPU."""
    decode: Route | None = None
    """Where chunks are decompressed: host or device."""
    host_memory: Size | None = None
    """Budget for the run's buffers in host memory, like 8GiB."""
    device_memory: Size | None = None
    """Budget for the run's buffers on each GPU."""
    part_size: Size | None = None
    """Decoded input per commit, like 2GiB. A batch never crosses a part."""
    scheduler: str | None = None
    """Address of a running Dask cluster."""
    overwrite: bool = False
    """Replace the results that are in the output folder."""
    update: bool = False
    """The input has grown or changed: redo only the parts that rest on something new."""
    each: bool = False
    """The input is a list, a pattern or a folder of stores or trajectories: analyse each apart, and join the tables."""
    chain: bool = False
    """Each workload reads the arrays that those before it give. Only the last is written, and those in `save`."""
    save: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    """Workloads of a chain whose results are written beside the last one's, with commas between."""
    cache: Path | None = None
    """A folder that keeps chunks of a remote store for later runs."""
    strict: bool = False
    """Treat an absent chunk as an error, not as fill values."""

    def replace(self, **changes: Any) -> "Settings":
        return validated(Settings, self.model_dump() | changes, "setting")


def validated(model: type[Model], values: Mapping[str, Any], noun: str) -> Model:
    """Build a model from what a user wrote, or refuse with one sentence about the first fault."""
    for name in values:
        if name not in model.model_fields and model.model_config.get("extra") == "forbid":
            raise InputError(f"There is no {noun} {name!r}. {choices(name, model.model_fields)}")
    try:
        return model.model_validate(dict(values))
    except ValidationError as error:
        raise InputError(_explain(model, error, values, noun)) from None


def _explain(model: type[BaseModel], error: ValidationError, values: Mapping[str, Any], noun: str) -> str:
    first = error.errors()[0]
    faults = [fault for fault in error.errors() if fault["loc"][:1] == first["loc"][:1]]
    reasons = ", or ".join(dict.fromkeys(fault["msg"].removeprefix("Value error, ") for fault in faults))
    if not first["loc"]:
        return reasons
    name = str(first["loc"][0])
    if name not in values:
        meaning = " ".join((model.model_fields[name].description or "").split())
        return f"The {noun} {name!r} is required. {meaning} Give it as -p {name}=VALUE."
    reasons = reasons.replace("Input should", "it should").rstrip(".")
    return f"The {noun} {name!r} cannot be {values[name]!r:.200}: {reasons}."
