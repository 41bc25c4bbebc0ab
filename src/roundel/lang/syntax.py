"""Defines the syntax tree that a builder records and a printer reads: structured SSA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from roundel.lang.types import Type

if TYPE_CHECKING:
    from roundel.lang.values import Value

#: The names of the operations that compare two values.
COMPARISONS = "less", "less_or_equal", "greater", "greater_or_equal", "equal", "not_equal"


class Intrinsic(NamedTuple):
    """One instruction of a target, by its names in LLVM and in C."""

    llvm: str
    #: An expression in which {0}, {1} and so on are the arguments.
    c: str
    header: str
    #: The definition of a helper function that the expression calls, if any.
    definition: str = ""


class Access(NamedTuple):
    """A load or store touches `length` leading lanes, `offset` elements past its pointer."""

    offset: int
    length: int


class Operation(NamedTuple):
    """One instruction. `detail` holds what is not a value, such as a callee or a shuffle mask."""

    name: str
    result: Value | None
    arguments: tuple[Value, ...]
    detail: Any = None


class Loop(NamedTuple):
    """Runs the body while counter < stop. The step is positive."""

    counter: Value
    start: Value
    stop: Value
    step: int
    body: list[Statement]


class Branch(NamedTuple):
    condition: Value
    then: list[Statement]
    otherwise: list[Statement]


class While(NamedTuple):
    """Runs `test`, which computes the condition, before each iteration."""

    test: list[Statement]
    condition: Value
    body: list[Statement]


Statement: TypeAlias = Operation | Loop | Branch | While


@dataclass
class Function:
    name: str
    result: Type
    exported: bool = False
    #: Whether part of a vector is loaded and stored under a mask, and not piece by piece.
    has_masks: bool = True
    #: The CPU that LLVM schedules it for, if any.
    tuning: str = ""
    #: See `Builder.strict`.
    strict: bool = False
    parameters: list[Value] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


def walk(block: list[Statement]) -> Iterator[Statement]:
    """Yields every statement in pre-order."""
    for statement in block:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
        elif isinstance(statement, While):
            yield from walk(statement.test)
            yield from walk(statement.body)
        elif isinstance(statement, Branch):
            yield from walk(statement.then)
            yield from walk(statement.otherwise)


def map_blocks(
    statement: Statement, rewrite: Callable[[list[Statement]], list[Statement]]
) -> Statement:
    """Returns the statement with each block that is directly inside it rewritten, in order."""
    match statement:
        case Loop():
            return statement._replace(body=rewrite(statement.body))
        case While(test, condition, body):
            return While(rewrite(test), condition, rewrite(body))
        case Branch(condition, then, otherwise):
            return Branch(condition, rewrite(then), rewrite(otherwise))
    return statement
