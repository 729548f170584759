"""Arguments and flags that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from headrace.errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Direct = Annotated[bool, typer.Option("--direct", help="Call the library without Prefect.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show Prefect's log.")]
STORE_HELP = (
    "A Zarr group or array, or trajectory, raster or compound files: paths, URLs, a folder or a glob."
)
Store = Annotated[list[str], typer.Argument(metavar="INPUT", help=STORE_HELP)]
Source = Annotated[
    list[str] | None,
    typer.Option(
        "--source",
        "-s",
        metavar="KEY=VALUE",
        help="How to read the files, such as nodata=0. The options are those of `headrace import`.",
    ),
]
Topology = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The atoms' names, masses and bonds. Short for -s topology=FILE."),
]
Params = Annotated[
    list[str] | None,
    typer.Option(
        "--param",
        "-p",
        metavar="KEY=VALUE",
        help="A workload's parameter: JSON where it parses as JSON, else text. rmsd.fit=... addresses one workload.",
    ),
]

_NOT_FLAGS_OF = {"run": ("counters",), "tune": ("tune",), "serve": ("counters",)}
_METAVARS = {
    "device": "DEVICE",
    "decode": "host|device",
    "scheduler": "ADDRESS",
    "save": "WORKLOAD,...",
    "cache": "DIR",
    "budget": "TIME",
    "price_per_hour": "PRICE",
}


def with_setting_flags(command: Callable[..., None], needed: bool) -> Callable[..., None]:
    """Replace `**given` by a flag for each setting and option. Values stay text, for the models to check."""

    @functools.wraps(command)
    def flagged(**arguments: Any) -> None:
        command(**arguments)

    signature = inspect.signature(command)
    *named, _ = signature.parameters.values()
    flags = _setting_flags(command.__name__) if needed else []
    flagged.__signature__ = signature.replace(parameters=named + flags)  # type: ignore[attr-defined]
    return flagged


def parse_params(pairs: Sequence[str] | None, flag: str = "-p") -> dict[str, Any]:
    """Each `KEY=VALUE`, with the value as JSON where it parses as JSON, and else as text."""
    params = {}
    for pair in pairs or ():
        key, text = split_pair(pair, flag)
        params[key] = _json_or_text(text)
    return params


def parse_source(pairs: Sequence[str] | None, topology: str | None) -> dict[str, Any]:
    """The source's options, from `-s` and `--topology`."""
    options = parse_params(pairs, "-s")
    if topology is not None and options.setdefault("topology", topology) != topology:
        raise InputError("--topology and -s topology= name different files. Give only one of them.")
    return options


def split_pair(pair: str, flag: str) -> tuple[str, str]:
    key, equals, text = pair.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{flag} {pair} has no name or no value. Write it as {flag} NAME=VALUE.")
    return key.strip(), text


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)  # NaN and Infinity are not JSON.
    except ValueError:
        return text


def _setting_flags(command: str) -> list[inspect.Parameter]:
    from headrace.jobfile import Options
    from headrace.settings import TUNED, Settings

    flags = []
    for name, field in (Settings.model_fields | Options.model_fields).items():
        if name in _NOT_FLAGS_OF[command]:
            continue
        metavar = _METAVARS.get(name, "SIZE" if name.endswith(("_size", "_memory")) else "N")
        if command == "tune" and name in TUNED:
            metavar += ",..."
        switch = field.annotation is bool
        option = typer.Option(help=field.description, metavar=None if switch else metavar, show_default=False)
        kind = Annotated[bool | None, option] if switch else Annotated[str | None, option]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    return flags
