"""How the functions of this package are compiled."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime there is no reference counting, for which reading threads would contend.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _sources_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parents[1] / "pieces.py"]
    settings = repr(getattr(numba.config, "BOUNDSCHECK", None)).encode()
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + settings).hexdigest()[:12]


def inner(function: Function) -> Function:
    """A function that only compiled code calls."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def entry(function: Function) -> Function:
    """A function that Python calls. It releases the GIL, and is kept on disk if any folder can hold it."""
    # Numba's cache notices changes only in the function's own file, but it names its files by this.
    function.__qualname__ += f"_{_sources_digest()}"
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))
