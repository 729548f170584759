"""From a formula's text to a list of operations.

The text is parsed and never evaluated. What is not listed here is refused, and none of the text reaches a
compiler: a kernel is written from the operations' own names, the numbers' bits and the variables' places.
"""

import ast
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.errors import InputError, choices
from headrace.workloads.ecology.formulas.operations import FUNCTIONS, OPERATIONS

MOST_CHARACTERS = 10_000
MOST_OPERATIONS = 2_000

_BINARY: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
}
_COMPARISONS: dict[type, str] = {
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "nan": math.nan, "inf": math.inf}
_ALLOWED = "A formula may hold variables, numbers, arithmetic, comparisons, bit operations and functions such as where."

Instruction = str | float | int
"""An operation's name, a number, or the place of a variable in `Formula.variables`."""


@dataclass(frozen=True)
class Formula:
    variables: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    """Each operation follows its operands."""
    warnings: tuple[str, ...]

    def on_host(self, values: Sequence[Any]) -> Any:
        """The result for a float64 array of each variable."""
        stack: list[Any] = []
        for each in self.instructions:
            if isinstance(each, str):
                count, function, _ = OPERATIONS[each]
                stack[-count:] = [function(*stack[-count:])]
            else:
                stack.append(values[each] if isinstance(each, int) else np.float64(each))
        return stack[0]

    def in_cuda(self) -> str:
        """Statements that set `result` from the values at `place` of the arrays `v0`, `v1` and so on."""
        stack: list[str] = []
        statements = []
        for number, each in enumerate(self.instructions):
            if isinstance(each, str):
                count, _, function = OPERATIONS[each]
                statements.append(f"const double t{number} = {function}({', '.join(stack[-count:])});")
                stack[-count:] = [f"t{number}"]
            elif isinstance(each, int):
                stack.append(f"(double)v{each}[place]")
            else:
                stack.append(f"__longlong_as_double((long long)0x{struct.pack('>d', each).hex()}ull)")
        return " ".join([*statements, f"result = {stack[0]};"])


def parse(text: str, is_variable: Callable[[str], bool], is_float32: Callable[[str], bool]) -> Formula:
    """Read a formula. A variable hides a constant of its name, such as `e`.

    Raises:
        InputError: The text is no formula, or holds something that is not allowed.
    """
    too_long = InputError(
        f"The formula is too long or too deeply nested. The limits are {MOST_CHARACTERS:,} characters and "
        f"{MOST_OPERATIONS:,} terms and operations. Compute it in two steps."
    )
    if len(text) > MOST_CHARACTERS:
        raise too_long
    reader = _Reader(" ".join(text.split()), is_variable, is_float32)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(reader.text, mode="eval")
        reader.read(tree.body)
    except (SyntaxError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error)
        raise InputError(
            f"Cannot read the formula {text!r:.200}: {cause}. Write it as (nir - red) / 2."
        ) from None
    except (RecursionError, MemoryError):
        raise too_long from None
    if not reader.variables:
        raise InputError(f"The formula {text!r:.200} names no variable. Give it at least one.")
    return Formula(tuple(reader.variables), tuple(reader.instructions), tuple(reader.warnings))


class _Reader:
    def __init__(
        self, text: str, is_variable: Callable[[str], bool], is_float32: Callable[[str], bool]
    ) -> None:
        self.text, self._is_variable, self._is_float32 = text, is_variable, is_float32
        self.variables: list[str] = []
        self.instructions: list[Instruction] = []
        self.warnings: list[str] = []

    def read(self, node: ast.expr) -> bool:
        """Add a node's instructions, and return whether it gives a truth."""
        if len(self.instructions) > MOST_OPERATIONS:
            raise RecursionError
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                self.instructions.append(
                    float(value) if abs(value) < 2**1023 or type(value) is float else math.inf
                )
                return isinstance(value, bool)
            case ast.Name(id=name):
                self._name(name)
                return False
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
                if isinstance(op, ast.BitXor) and isinstance(right, ast.Constant):
                    self.warnings.append(
                        "In a formula, ^ is the exclusive or of bits. Write a power with **."
                    )
                truths = [self.read(left), self.read(right)]
                self.instructions.append(_BINARY[type(op)])
                return all(truths) and _BINARY[type(op)].startswith("bitwise")
            case ast.UnaryOp(op=op, operand=operand):
                return self._unary(op, self.read(operand))
            case ast.BoolOp(op=op, values=[first, *others]):
                self.read(first)
                for other in others:
                    self.read(other)
                    self.instructions.append("logical_and" if isinstance(op, ast.And) else "logical_or")
                return True
            case ast.Compare(ops=ops) if all(type(op) in _COMPARISONS for op in ops):
                self._comparison(node)
                return True
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._call(name, arguments)
        raise InputError(
            f"The formula cannot hold {ast.get_source_segment(self.text, node)!r:.100}. {_ALLOWED}"
        )

    def _name(self, name: str) -> None:
        if name in _CONSTANTS and not self._is_variable(name):
            self.instructions.append(_CONSTANTS[name])
            return
        if name not in self.variables:
            self.variables.append(name)
        self.instructions.append(self.variables.index(name))

    def _unary(self, op: ast.unaryop, of_a_truth: bool) -> bool:
        if isinstance(op, ast.Not) or (isinstance(op, ast.Invert) and of_a_truth):
            self.instructions.append("logical_not")
            return True
        if not isinstance(op, ast.UAdd):
            self.instructions.append("invert" if isinstance(op, ast.Invert) else "negative")
        return False

    def _comparison(self, node: ast.Compare) -> None:
        """`a < b < c` is `a < b and b < c`."""
        for inner in node.comparators[:-1]:
            if isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.BitAnd | ast.BitOr):
                raise InputError(
                    "In a formula, & and | bind more tightly than comparisons. Put each comparison in brackets, "
                    "as in (a > 0) & (b < 1), or join them with `and` and `or`."
                )
        for number, (op, pair) in enumerate(
            zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
        ):
            for side, other in (pair, pair[::-1]):
                first = len(self.instructions)
                self.read(side)
                value, *rest = self.instructions[first:]
                # As in NumPy, the float32 that was stored for 0.1 equals 0.1.
                is_a_number = isinstance(value, float) and rest in ([], ["negative"])
                if is_a_number and isinstance(other, ast.Name) and self._is_float32(other.id):
                    with np.errstate(over="ignore"):
                        self.instructions[first] = float(np.float32(value))
            self.instructions += [_COMPARISONS[type(op)], *(["logical_and"] if number else [])]

    def _call(self, name: str, arguments: list[ast.expr]) -> bool:
        if name not in FUNCTIONS:
            raise InputError(f"A formula has no function {name!r}. {choices(name, FUNCTIONS)}")
        operation = FUNCTIONS[name]
        count = OPERATIONS[operation].operands
        takes_more = operation in ("minimum", "maximum") and len(arguments) > count
        if len(arguments) != count and not takes_more:
            raise InputError(
                f"In a formula, {name} takes {count} value{'s' * (count > 1)}, not {len(arguments)}."
            )
        truths = [self.read(argument) for argument in arguments]
        self.instructions += [operation] * (len(arguments) - count + 1)
        return operation in ("isnan", "isfinite") or (operation == "where" and all(truths[1:]))
