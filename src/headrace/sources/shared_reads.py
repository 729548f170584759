"""Reading the arrays that the stores of one run have in common, such as the atoms' names, once for all."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from headrace.formats.sharing import is_sharing, shared
from headrace.source import Variable
from headrace.sources.arrays import HeldValues

Read = tuple[NDArray[Any], str]
"""An array's values, and their digest."""


def read_shared(variable: Variable, read: Callable[[], Read]) -> Read:
    """What `read` gives for the whole variable. Text is slow to copy, so stores share it, and cannot change it."""
    if not (is_sharing() and isinstance(variable.opener, HeldValues)):
        return read()
    known: WeakKeyDictionary[HeldValues, Read] = shared("held arrays", lambda: None, WeakKeyDictionary)
    if variable.opener not in known:
        known[variable.opener] = read()
        known[variable.opener][0].flags.writeable = False
    values, hashed = known[variable.opener]
    return values if values.dtype.kind == "T" else values.copy(), hashed
