"""Elementwise expressions: what a map computes, and what other kernels do to their results."""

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
    """Stands for the value that the kernel itself has computed."""

    VALUE = 0


RESULT = Result.VALUE


class Formula:
    """A function of the target and some values. Calling it builds an expression.

    Its values have their tensors' types, but int32 for all narrower ones. Tables reach it as they
    are. So do numbers and bytes, which become part of the code.
    """

    def __init__(self, compute: Callable[..., Value]) -> None:
        self.compute = compute

    def __call__(self, *arguments: Expression) -> Apply:
        return Apply(self, arguments)


@dataclass(frozen=True)
class Apply:
    formula: Formula
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class Table:
    """Constant entries that a formula indexes. They are data, so like layers share their code."""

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


def compute(expression: Expression, isa: Isa, leaf: Callable[[View | Result], Value]) -> Value:
    return compute_all([expression], isa, leaf)[0]


def compute_all(
    expressions: Sequence[Expression], isa: Isa, leaf: Callable[[View | Result], Value]
) -> list[Value]:
    """Records each distinct part of the expressions once."""
    done: dict[Expression, Value] = {}

    def value(part: Expression) -> Value | Table | float | bytes:
        if isinstance(part, View | Result):
            return leaf(part)
        if not isinstance(part, Apply):
            return part
        if part not in done:
            done[part] = part.formula.compute(isa, *map(value, part.arguments))
        return done[part]

    results = [result for result in map(value, expressions) if isinstance(result, Value)]
    assert len(results) == len(expressions)
    return results
