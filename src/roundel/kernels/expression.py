"""Defines elementwise expression trees, which `Map` computes and epilogues fuse after kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from roundel.ir import Array
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Builder, Pointer, Value
from roundel.lang.targets import Isa


class Result(Enum):
    """The leaf that stands for the kernel's own result, such as a GEMM's accumulator."""

    VALUE = 0


RESULT = Result.VALUE


class Formula:
    """An elementwise function in the kernel language. Calling it builds an `Apply` node.

    The function takes the target and its operands. Operands have their tensors' types, except that
    narrower integers are widened to int32. Tables, numbers and bytes are passed unchanged, and the
    latter two become constants in the code.
    """

    def __init__(self, compute: Callable[..., Value]) -> None:
        self.compute = compute

    def __call__(self, *arguments: Expression) -> Apply:
        return Apply(self, arguments)


@dataclass(frozen=True)
class Apply:
    """An expression node: a formula applied to arguments."""

    formula: Formula
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class Table:
    """A constant lookup table. Its entries are data, so layers with different ones share code."""

    #: The first entry alone, since an expression's views are broadcast to its output.
    first: View
    length: int

    @classmethod
    def of(cls, entries: Array) -> Table:
        return cls(View.constant(entries).at(0), len(entries))

    def pointer(self, builder: Builder) -> Pointer:
        assert isinstance(builder, KernelBuilder)
        return builder.pointer(self.first)


Expression: TypeAlias = Apply | View | Result | Table | float | bytes


def with_result(expression: Expression, result: Expression) -> Expression:
    """Returns the expression with `result` in place of the kernel's own."""
    if isinstance(expression, Apply):
        return expression.formula(*(with_result(part, result) for part in expression.arguments))
    return result if expression is RESULT else expression


def compute(expression: Expression, isa: Isa, leaf: Callable[[View | Result], Value]) -> Value:
    return compute_all([expression], isa, leaf)[0]


def compute_all(
    expressions: Sequence[Expression], isa: Isa, leaf: Callable[[View | Result], Value]
) -> list[Value]:
    """Emits the expressions, with common subexpressions once. `leaf` loads their operands."""
    emitted: dict[Expression, Value] = {}

    def value(part: Expression) -> Value | Table | float | bytes:
        if isinstance(part, View | Result):
            return leaf(part)
        if not isinstance(part, Apply):
            return part
        if part not in emitted:
            emitted[part] = part.formula.compute(isa, *map(value, part.arguments))
        return emitted[part]

    results = [result for result in map(value, expressions) if isinstance(result, Value)]
    assert len(results) == len(expressions)
    return results
