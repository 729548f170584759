"""The base of settings, options and workloads: frozen, with no unknown keys, and described by docstrings."""

import inspect
import sys
from typing import Any

from pydantic import BaseModel, ConfigDict


def _name_the_callers_modules() -> None:
    """Before Python 3.13, pydantic finds a class's docstrings by asking `inspect` for the modules of the stack.

    For a file that it does not know, `inspect` looks into every loaded module. That wakes CuPy's lazy ones, which
    import SciPy and pytest, and so adds a fifth of a second to every command on a GPU.
    """
    names = [name for name in list(sys.modules) if name.startswith("pydantic._internal")]
    frame = inspect.currentframe()
    while frame:
        names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    for name in names:
        if file := getattr(sys.modules.get(name), "__file__", None):
            inspect.modulesbyfile.setdefault(file, name)


_name_the_callers_modules()  # For the class below.


class CheckedModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _name_the_callers_modules()
