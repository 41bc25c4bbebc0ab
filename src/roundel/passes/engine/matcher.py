"""Matches dataflow patterns against a graph, in the manner of TVM's and MLIR's pattern languages.

A pattern is a tree of `Op`, `Var` and `Const`, with `|` between alternatives. This one is
x * SIGMOID(x), with the factors in either order:

    Op(Mul, Var("x"), Op(Logistic, Var("x")), commutative=True)

`match` walks from a root operator towards the graph's inputs, and backtracks over alternatives
and operand orders. Rewrite rules, the compiler's fused operators and the quantizer all use it.
What a tree cannot describe, such as any polynomial in x, is matched a step at a time with
`float_producer` and `match_commutative`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.math.elementwise import Binary
from roundel.ops.math.logic import Pairwise
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.rewrite_builder import DeclinedError

_Kind = TypeVar("_Kind", bound=Operator)
_Found = TypeVar("_Found")


class Dataflow(Protocol):
    """A use-def analysis whose nodes are bound to their operator declarations."""

    def producer(self, tensor: Tensor) -> Operator | None: ...

    def has_one_use(self, tensor: Tensor) -> bool: ...


@dataclass(slots=True)
class Match:
    """The tensors and operators that a pattern's names have captured."""

    tensors: Mapping[str, Tensor]
    operators: Mapping[str, Operator]
    #: How many operators have matched, named or not.
    size: int = 0

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def op(self, name: str, kind: type[_Kind]) -> _Kind:
        found = self.operators[name]
        assert isinstance(found, kind)
        return found


@dataclass(slots=True)
class _Search:
    graph: Dataflow
    root: Operator
    for_rewrite: bool
    #: Why the attempt that got furthest failed, and how many operators it had matched.
    reason: str = ""
    progress: int = -1

    def fail(self, partial: Match, reason: str) -> None:
        if partial.size > self.progress:
            self.reason, self.progress = reason, partial.size


class Pattern(ABC):
    """Describes how a tensor is computed."""

    @abstractmethod
    def matches(self, search: _Search, tensor: Tensor, partial: Match) -> Iterator[Match]:
        """Yields each way to extend a partial match over the tensor."""

    def __or__(self, other: Pattern) -> Pattern:
        return _Alternatives(self, other)


class _Alternatives(Pattern):
    def __init__(self, *options: Pattern) -> None:
        self.options = options

    def __or__(self, other: Pattern) -> Pattern:
        return _Alternatives(*self.options, other)

    def matches(self, search: _Search, tensor: Tensor, partial: Match) -> Iterator[Match]:
        for option in self.options:
            yield from option.matches(search, tensor, partial)


class Var(Pattern):
    """Matches any tensor. Wherever a name occurs in a pattern, it must be the same tensor."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def matches(self, search: _Search, tensor: Tensor, partial: Match) -> Iterator[Match]:
        if not self.name or partial.tensors.get(self.name) is tensor:
            yield partial
        elif self.name in partial:
            search.fail(partial, f"it reads {tensor.name!r}, not {partial[self.name].name!r}")
        else:
            yield Match({**partial.tensors, self.name: tensor}, partial.operators, partial.size)


class Const(Var):
    """Matches any constant or, given a `value`, a float32 constant of that one element."""

    def __init__(self, name: str = "", *, value: float | None = None) -> None:
        self.name, self.value = name, value

    def matches(self, search: _Search, tensor: Tensor, partial: Match) -> Iterator[Match]:
        if tensor.data is None or tensor.is_variable:
            search.fail(partial, f"{tensor.name!r} is not a constant")
        elif self.value is not None and scalar(tensor) != self.value:
            search.fail(partial, f"{tensor.name!r} is not {self.value}")
        else:
            yield from super().matches(search, tensor, partial)


class Op(Var):
    """Matches the output of an operator whose first operands match the given patterns.

    `kind` is an operator class, or an operator's name where its subclasses must not match.
    A rewrite replaces the operators below the root, so each must have a single use unless it is
    `shared`. Each must also be float32 with no fused activation, unless `plain_float` is off.
    """

    def __init__(
        self,
        kind: type[Operator] | str,
        *operands: Pattern,
        name: str = "",
        commutative: bool = False,
        shared: bool = False,
        plain_float: bool = True,
    ) -> None:
        self.kind, self.operands, self.name = kind, operands, name
        self.commutative, self.shared, self.plain_float = commutative, shared, plain_float
        self._label = kind if isinstance(kind, str) else getattr(kind, "name", kind.__name__)

    def matches(self, search: _Search, tensor: Tensor, partial: Match) -> Iterator[Match]:
        is_root = not partial.size
        op = search.root if is_root else search.graph.producer(tensor)
        if op is None or not self._is_kind(op):
            search.fail(partial, f"{tensor.name!r} does not come from {self._label}")
            return
        partial = Match(partial.tensors, partial.operators, partial.size + 1)
        if search.for_rewrite and not is_root and (reason := self._obstacle(search, tensor, op)):
            search.fail(partial, reason)
            return
        if self.name:
            partial.operators = {**partial.operators, self.name: op}
        operands = op.node.operands
        orders = (operands, operands[::-1]) if self.commutative else (operands,)
        for named in super().matches(search, tensor, partial):
            for order in orders:
                yield from _match_all(search, self.operands, order, named)

    def _is_kind(self, op: Operator) -> bool:
        return op.name == self.kind if isinstance(self.kind, str) else isinstance(op, self.kind)

    def _obstacle(self, search: _Search, tensor: Tensor, op: Operator) -> str:
        if not self.shared and not search.graph.has_one_use(tensor):
            return f"something else needs {tensor.name!r}"
        return _why_not_plain_float(tensor, op) if self.plain_float else ""


def _match_all(
    search: _Search, patterns: Sequence[Pattern], tensors: Sequence[Tensor], partial: Match
) -> Iterator[Match]:
    if not patterns:
        yield partial
    elif tensors:
        for extended in patterns[0].matches(search, tensors[0], partial):
            yield from _match_all(search, patterns[1:], tensors[1:], extended)


def match(graph: Dataflow, pattern: Pattern, root: Operator) -> Match:
    """Returns the first match at the root, or declines with the reason of the nearest miss."""
    search = _Search(graph, root, for_rewrite=True)
    for found in pattern.matches(search, root.output, Match({}, {})):
        return found
    decline(search.reason)


def find_matches(
    graph: Dataflow, pattern: Pattern, root: Operator, *, for_rewrite: bool = True
) -> Iterator[Match]:
    """Yields every match at the root.

    An analysis that replaces nothing turns `for_rewrite` off, and then only structure counts:
    uses, types and fused activations do not.
    """
    return pattern.matches(_Search(graph, root, for_rewrite), root.output, Match({}, {}))


def activation_of(op: Operator) -> Activation:
    return op.fused_activation_function if isinstance(op, Activated) else Activation.NONE


def scalar(tensor: Tensor) -> float | None:
    """Returns the value of a float32 constant of one element, and None for any other tensor."""
    if tensor.dtype is not DType.FLOAT32 or tensor.size != 1 or tensor.value is None:
        return None
    return float(tensor.value.item())


def _why_not_plain_float(tensor: Tensor, producer: Operator) -> str:
    if tensor.dtype is not DType.FLOAT32:
        return "it is not float32"
    return "" if activation_of(producer) is Activation.NONE else "an activation comes between"


def float_producer(g: Editor, tensor: Tensor, kind: type[_Kind], *, shared: bool = False) -> _Kind:
    """Matches one `Op` with any operands, and returns the operator or declines."""
    op = g.match_producer(tensor, kind, shared=shared)
    reason = _why_not_plain_float(tensor, op)
    require(not reason, reason)
    return op


def match_commutative(op: Binary | Pairwise, attempt: Callable[[Tensor, Tensor], _Found]) -> _Found:
    """Calls `attempt` on the two operands and, if it declines, on them in the other order."""
    try:
        return attempt(op.a, op.b)
    except DeclinedError:
        return attempt(op.b, op.a)
