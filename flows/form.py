"""A flow's parameters as Prefect's form shows them, and as its server checks them before it accepts a run.

Only the JSON schema is typed. A call from Python may pass more, such as a `Workload` or an xarray object, and the
library checks the values with its own messages.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema
from pydantic.fields import FieldInfo

from headrace.jobfile import AllOptions
from headrace.settings import Settings

R = TypeVar("R")
Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_TEXTS: Schema = {"type": "array", "items": _TEXT}
_NULL: Schema = {"type": "null"}
"""It leaves the value to the job file or the default."""
_WORDS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n")
_IN_ANY_CASE = "|".join("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in _WORDS)
_OTHER_SPELLINGS: dict[str, list[Schema]] = {
    "integer": [_TEXT | {"pattern": r"^\s*\+?\d[\d_]*(\.0*)?\s*$"}],
    "number": [_TEXT | {"pattern": r"^\s*\+?[\d_.]+([eE][-+]?\d+)?\s*$"}],
    "boolean": [_TEXT | {"pattern": f"^([01]|{_IN_ANY_CASE})$"}, {"type": "integer", "enum": [0, 1]}],
}
"""The library takes these too. A deployment that is filled in from a template has its values in quotes."""

Text = Annotated[Any, WithJsonSchema(_TEXT)]
TextOrList = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _TEXTS]})]
OptionalText = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _NULL]})]
OptionalTextOrList = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _TEXTS, _NULL]})]
OptionalBlocks = Annotated[
    Any, WithJsonSchema({"anyOf": [_TEXT, _TEXTS, {"type": "object", "additionalProperties": _TEXT}, _NULL]})
]


def with_form(fn: Callable[..., R], listable: Collection[str]) -> Callable[..., R]:
    """A deployment accepts only the parameters that the signature names, so `**settings` becomes each of them.

    The settings in `listable` may also be lists.
    """

    @functools.wraps(fn)
    def with_settings(*args: Any, **kwargs: Any) -> R:
        return fn(*args, **kwargs)

    signature = inspect.signature(fn)
    *parameters, _ = signature.parameters.values()
    for name, (field, kinds) in _settings().items():
        if name in listable:
            kinds = [*kinds, {"type": "array", "items": {"anyOf": kinds} if kinds[1:] else kinds[0]}]
        schema = WithJsonSchema({"anyOf": [*kinds, _NULL]})
        described = Annotated[Any, schema, Field(description=field.description)]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=described)
        )
    with_settings.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return with_settings


@functools.cache
def _settings() -> dict[str, tuple[FieldInfo, list[Schema]]]:
    """Each setting and option, with the kinds of value that its model takes."""
    settings = {}
    for model in (Settings, AllOptions):
        schemas = model.model_json_schema()["properties"]
        for name, field in model.model_fields.items():
            kinds = [_bare(kind) for kind in schemas[name].get("anyOf", [schemas[name]])]
            kinds = [kind for kind in kinds if kind != _NULL]
            if _parses_text(field):
                kinds = [_TEXT, *(kind for kind in kinds if kind != _TEXT)]
            elif _TEXT not in kinds:
                kinds += [other for kind in kinds for other in _OTHER_SPELLINGS.get(kind["type"], ())]
            settings[name] = field, kinds
    return settings


def _bare(schema: Schema) -> Schema:
    """What is left says only which values are allowed."""
    bare = {key: value for key, value in schema.items() if key not in ("default", "description", "title")}
    return _TEXT if bare.get("format") == "path" else bare


def _parses_text(field: FieldInfo) -> bool:
    """A size or a time is a number in the model, and may be written as `8GiB` or `5min`."""
    inner = [note for kind in get_args(field.annotation) for note in getattr(kind, "__metadata__", ())]
    return any(isinstance(note, BeforeValidator) for note in (*field.metadata, *inner))
