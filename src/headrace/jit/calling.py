"""Loading machine code with llvmlite, and calling it as Numba's own functions call each other.

Such a function takes the address for its result, the address for an exception, and then its arguments, with
arrays and tuples spread into their fields. It gives 0, or -2 for a result of None, or else it failed.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from headrace.jit.declared import c_addresses

Signature = tuple[Any, ...]
"""For each argument: a type of number, an `ArrayType` or a `TupleType`."""

_SUCCESS = (0, -2)
_NUMBERS: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64}


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    ndim: int
    layout: str
    """C or F where the array is contiguous in that order, else A."""
    is_writable: bool
    is_aligned: bool


class TupleType(NamedTuple):
    kind: type
    items: Signature


class MachineCode(NamedTuple):
    object_file: bytes
    name: str
    imports: list[str]
    result_format: str
    """In the terms of `struct`; empty for None."""
    gives_tuple: bool

    @property
    def needs_numba(self) -> bool:
        return any(name.startswith(("NRT_", "numba_")) for name in self.imports)


class CompiledCodeError(RuntimeError):
    """Compiled code raised an exception, as it does for an index out of bounds under NUMBA_BOUNDSCHECK=1."""


def flatten(arguments: tuple[Any, ...]) -> tuple[Signature, list[Any]]:
    """The arguments' types, and the values that the machine code takes for them."""
    types: list[Any] = []
    values: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            flags = argument.flags
            layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
            types.append(ArrayType(argument.dtype, argument.ndim, layout, flags.writeable, flags.aligned))
            # The first two are the owners of the memory, which code without reference counts never looks at.
            values += (0, 0, argument.size, argument.itemsize, argument.ctypes.data)
            values += argument.shape + argument.strides
        elif isinstance(argument, tuple):
            item_types, item_values = flatten(argument)
            types.append(TupleType(type(argument), item_types))
            values += item_values
        elif isinstance(argument, np.number | np.bool_):
            types.append(type(argument))
            values.append(argument.item())
        else:
            types.append(_NUMBERS[type(argument)])
            values.append(argument)
    return tuple(types), values


def c_types(signature: Signature) -> list[Any]:
    """The type of each value that `flatten` gives."""
    types: list[Any] = []
    for item in signature:
        if isinstance(item, ArrayType):
            types += [ctypes.c_ssize_t] * (5 + 2 * item.ndim)
        elif isinstance(item, TupleType):
            types += c_types(item.items)
        else:
            types.append(np.ctypeslib.as_ctypes_type(item))
    return types


@functools.cache
def llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def processor() -> tuple[str, str]:
    """Its name and its features, as LLVM has them."""
    return llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten()


def target_machine() -> Any:
    target, (name, features) = llvm().Target.from_triple(llvm().get_process_triple()), processor()
    relocation = "static" if target.name.startswith("x86") else "default"  # As Numba has it.
    return target.create_target_machine(name, features, opt=3, reloc=relocation, jit=True)


def load(code: MachineCode, signature: Signature) -> Callable[[list[Any]], Any]:
    """A function of the values that `flatten` gives. It releases the GIL."""
    engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), target_machine())
    for name, address in c_addresses.copy().items():
        llvm().add_symbol(name, address)
    missing = [name for name in code.imports if not llvm().address_of_symbol(name)]
    if missing:  # LLVM would end the process.
        raise TypeError(f"{code.name} needs {', '.join(missing)}, which this process lacks")
    engine.add_object_file(llvm().ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *c_types(signature))
    function, result_type = (
        prototype(engine.get_function_address(code.name)),
        struct.Struct(code.result_format),
    )
    engine.detach()  # A thread may still run the code as the interpreter ends, so it is never freed.

    def call(values: list[Any]) -> Any:
        result, exception = ctypes.create_string_buffer(result_type.size + 8), ctypes.c_void_p()
        if function(result, ctypes.byref(exception), *values) not in _SUCCESS:
            raise CompiledCodeError(f"{code.name} raised an exception")
        numbers = result_type.unpack_from(result)
        return numbers if code.gives_tuple else numbers[0] if numbers else None

    return call
