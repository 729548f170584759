"""From a Python function to machine code that needs nothing of Numba. Importing this takes a second."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable, typeof_impl
from numba.np.numpy_support import as_dtype

from headrace.jit import cache
from headrace.jit.calling import ArrayType, MachineCode, Signature, TupleType, c_types, llvm, target_machine
from headrace.jit.declared import CFunction, Intrinsic, c_addresses, inner_functions

# Without Numba's runtime there is no reference counting, for which reading threads would contend.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}

_lock = threading.Lock()


def compile_and_keep(function: Callable[..., Any], signature: Signature) -> MachineCode:
    with _lock:
        _register_declared()
        argument_types = tuple(map(_numba_type, signature))
        dispatcher = numba.njit(argument_types, **_OPTIONS)(function)
        compiled = dispatcher.overloads[argument_types]
        module, name = (
            llvm().parse_assembly(dispatcher.inspect_llvm(argument_types)),
            compiled.fndesc.mangled_name,
        )
        if len(list(module.get_function(name).arguments)) != 2 + len(c_types(signature)):
            raise TypeError(f"Numba {numba.__version__} passes the arguments of {name} in an unknown way")
        declared = [each.name for each in module.functions if each.is_declaration]
        imports = [each for each in declared if not each.startswith("llvm.")]
        result = compiled.signature.return_type
        gives_tuple = isinstance(result, types.BaseTuple)
        numbers = result if gives_tuple else [] if result == types.none else [result]
        result_format = "".join(as_dtype(types.unliteral(number)).char for number in numbers)
        code = MachineCode(target_machine().emit_object(module), name, imports, result_format, gives_tuple)
    # Numba reuses its own routines as it first compiled them, which may have been for code that counts references.
    # Such code works here, where Numba's runtime is loaded, but would not in a later process.
    if not code.needs_numba:
        cache.keep(function, signature, code)
    return code


def _register_declared() -> None:
    while inner_functions:
        function, is_inlined = inner_functions.pop()
        register_jitable(forceinline=is_inlined, **_OPTIONS)(function)
    for name, address in c_addresses.copy().items():
        llvm().add_symbol(name, address)


def _numba_type(item: Any) -> Any:
    if isinstance(item, ArrayType):
        dtype = numba.from_dtype(item.dtype)
        return types.Array(
            dtype, item.ndim, item.layout, readonly=not item.is_writable, aligned=item.is_aligned
        )
    if isinstance(item, TupleType):
        return types.BaseTuple.from_types([_numba_type(each) for each in item.items], item.kind)
    return numba.from_dtype(np.dtype(item))


def _type_of_c_function(function: CFunction, context: Any) -> Any:
    signature = getattr(types, function.result)(*[types.int64] * function.argument_count)
    return types.ExternalFunction(function.name, signature)


@functools.cache
def _intrinsic_type(declared: Intrinsic) -> tuple[Any, Any]:
    """The type, and Numba's own intrinsic, to which Numba holds only a weak reference."""
    made = intrinsic(declared.define)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(made), made


typeof_impl.register(CFunction, _type_of_c_function)
typeof_impl.register(Intrinsic, lambda declared, context: _intrinsic_type(declared)[0])
