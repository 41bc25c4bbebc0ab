"""Interprets an elementwise function of the kernel language on NumPy arrays.

The function is recorded for scalars, and then run for all elements at once. Branches are predicated
by masks, as on a GPU. Every operation is rounded alone, so `muladd` is never fused.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from roundel.lang.builder import Builder
from roundel.lang.syntax import Branch, Function, Operation, Statement
from roundel.lang.types import F32, Kind, Type
from roundel.lang.values import Value

_Array: TypeAlias = npt.NDArray[Any]

#: By the name of an operation, or of the C function that a "math" operation stands for.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "muladd": lambda a, b, c: a * b + c,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "less": np.less,
    "less_or_equal": np.less_equal,
    "greater": np.greater,
    "greater_or_equal": np.greater_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "select": np.where,
    "sqrt": np.sqrt,
    "fabs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
}


def interpret(function: Callable[..., Value], *arguments: _Array) -> _Array:
    """Returns the function's result for float32 arrays, which broadcast against each other."""
    recorded, result = _record(function, len(arguments))
    machine = _Machine(dict(zip(recorded.parameters, arguments, strict=True)))
    with np.errstate(all="ignore"):
        machine.run(recorded.body, np.array(True))
    shape = np.broadcast_shapes(*(argument.shape for argument in arguments))
    return np.array(np.broadcast_to(machine.read(result), shape))


@cache
def _record(function: Callable[..., Value], count: int) -> tuple[Function, Value]:
    builder = Builder("interpreted")
    result = function(*(builder.parameter("x", F32) for _ in range(count)))
    return builder.function, result


def _dtype(type: Type) -> np.dtype[Any]:
    if type.kind is Kind.BOOL:
        return np.dtype(bool)
    letter = "f" if type.is_float else "i" if type.is_signed else "u"
    return np.dtype(f"{letter}{type.bytes}")


class _Machine:
    """Maps each value to an array. A pointer into a table holds the entries that it points to."""

    def __init__(self, values: dict[Value, _Array]) -> None:
        self.values = values

    def read(self, value: Value) -> _Array:
        if value.literal is None:
            return self.values[value]
        return np.array(value.literal).astype(_dtype(value.type))

    def run(self, block: list[Statement], active: _Array) -> None:
        for statement in block:
            if isinstance(statement, Branch):
                taken = self.read(statement.condition)
                for arm, mask in ((statement.then, taken), (statement.otherwise, ~taken)):
                    if (active & mask).any():
                        self.run(arm, active & mask)
                continue
            assert isinstance(statement, Operation), "elementwise functions have no loops"
            if statement.result is not None:
                self.values[statement.result] = self._compute(statement, statement.result.type)
                continue
            variable, value = statement.arguments
            new = self.read(value)
            is_update = statement.name == "assign"
            self.values[variable] = np.where(active, new, self.read(variable)) if is_update else new

    def _compute(self, operation: Operation, type: Type) -> _Array:
        arguments = [self.read(value) for value in operation.arguments]
        match operation.name:
            case "read" | "load":
                return arguments[0]
            case "table":
                assert type.pointee is not None
                return np.array(operation.detail, _dtype(type.pointee))
            case "advance":
                # Inactive elements may hold any index.
                return np.asarray(np.take(arguments[0], arguments[1], mode="clip"))
            case "convert":
                return arguments[0].astype(_dtype(type))
            case "reinterpret":
                return arguments[0].view(_dtype(type))
        name = operation.detail if operation.name == "math" else operation.name
        result = np.asarray(_ELEMENTWISE[name](*arguments))
        assert result.dtype == _dtype(type), name
        return result
