"""Records arithmetic on scalars and vectors by overloading Python's operators."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, overload

from roundel.lang.types import INDEX, Kind, Type, lanes_for

if TYPE_CHECKING:
    from roundel.lang.builder import Builder

#: One number for all lanes, or one for each.
Literal: TypeAlias = float | tuple[float, ...]


class Value:
    """An SSA value. Scalars that meet a vector are broadcast; types never convert implicitly."""

    __slots__ = ("builder", "literal", "name", "type")

    def __init__(self, builder: Builder, type: Type, name: str, literal: Literal | None = None):
        self.builder = builder
        self.type = type
        self.name = name
        self.literal = literal

    def __bool__(self) -> bool:
        raise TypeError("a recorded value is not known yet: use Builder.when or select")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def broadcast_with(self, other: Operand) -> tuple[Value, Value]:
        """Returns both operands as values of one type and one number of lanes."""
        if not isinstance(other, Value):
            return self, self.builder.constant(self.type, other)
        lanes = max(self.lanes, other.lanes)
        left, right = self.splat(lanes), other.splat(lanes)
        if left.type.kind is Kind.BOOL:
            right = right.to(left.type)
        assert left.type == right.type, (left.type, right.type)
        return left, right

    def binary(self, name: str, other: Operand, identity: int | None = None) -> Value:
        # The integer 0 changes nothing. The float 0.0 is added as asked, since it clears a sign.
        if isinstance(other, int) and other == identity:
            return self
        a, b = self.broadcast_with(other)
        return self.builder.record(name, a.type, a, b)

    def compare(self, relation: str, other: Operand) -> Value:
        a, b = self.broadcast_with(other)
        return self.builder.record(relation, Type(Kind.BOOL, a.type.bits, a.lanes), a, b)

    def __add__(self, other: Operand) -> Value:
        return self.binary("add", other, identity=0)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("subtract", other, identity=0)

    def __rsub__(self, other: float) -> Value:
        return self.builder.constant(self.type, other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.binary("multiply", other, identity=1)

    def __truediv__(self, other: Operand) -> Value:
        assert self.type.is_float
        return self.binary("divide", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.constant(self.type, other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Divides with rounding toward zero, as hardware does. The remainder matches that."""
        assert not self.type.is_float
        return self.binary("divide", other, identity=1)

    def __rfloordiv__(self, other: int) -> Value:
        return self.builder.constant(self.type, other) // self

    def __mod__(self, other: Operand) -> Value:
        return self.binary("remainder", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shift_left", other, identity=0)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("shift_right", other, identity=0)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other, identity=0)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other, identity=0)

    def __neg__(self) -> Value:
        return self * -1.0 if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Operand) -> Value:
        return self.compare("less", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("less_or_equal", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("greater", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("greater_or_equal", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("equal", other)

    def not_equal(self, other: Operand) -> Value:
        """Compares for inequality, which is the only comparison that is true of NaN."""
        return self.compare("not_equal", other)

    def muladd(self, factor: Operand, addend: Operand, *, may_fuse: bool = False) -> Value:
        """Returns self * factor + addend, as a fused multiply-add if that is faster.

        A strict builder rounds twice, unless the caller passes `may_fuse` because fusing cannot
        change the result.
        """
        a, b = self.broadcast_with(factor)
        a, c = a.broadcast_with(addend)
        if not a.type.is_float or (self.builder.strict and not may_fuse):
            return a * b + c
        return self.builder.record("muladd", a.type, a, b.splat(a.lanes), c)

    def math(
        self, function: typing.Literal["sqrt", "fabs", "floor", "ceil", "trunc", "rint"]
    ) -> Value:
        """Applies a C math function to each float32 lane. All are exact or correctly rounded."""
        return self.builder.record("math", self.type, self, detail=function)

    def to(self, element: Type) -> Value:
        """Converts each lane. A float must be in the integer's range, and loses its fraction."""
        result_type = element.of(self.lanes)
        if result_type == self.type:
            return self
        return self.builder.record("convert", result_type, self)

    def bitcast(self, element: Type) -> Value:
        """Reinterprets the bits as however many lanes of `element` they make."""
        result_type = element.of(self.type.bytes // element.scalar.bytes)
        if result_type == self.type:
            return self
        return self.builder.record("reinterpret", result_type, self)

    def splat(self, lanes: int) -> Value:
        """Broadcasts a scalar to every lane."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.literal is not None:
            return self.builder.constant(self.type.of(lanes), self.literal)
        return self.builder.record("splat", self.type.of(lanes), self)

    def shuffle(self, picks: Sequence[int | None], other: Value | None = None) -> Value:
        """Picks lanes by number, where `other` continues the numbering and None means any lane."""
        if len(picks) == self.lanes and all(pick in (None, i) for i, pick in enumerate(picks)):
            return self
        if self.lanes == 1:
            assert other is None
            return self.splat(len(picks))
        sources = (self, other if other is not None else self)
        if len(picks) == 1:
            source, lane = divmod(picks[0] or 0, self.lanes)
            return self.builder.record("lane", self.type.scalar, sources[source], detail=lane)
        return self.builder.record("shuffle", self.type.of(len(picks)), *sources, detail=picks)

    def lane(self, number: int) -> Value:
        return self.shuffle([number])

    def lanes_from(self, first: int, length: int) -> Value:
        """Returns a run of lanes, at the start of the narrowest vector that holds it."""
        spare = [None] * (lanes_for(length) - length)
        return self.shuffle([*range(first, first + length), *spare])

    def resized(self, lanes: int) -> Value:
        """Truncates to the leading lanes, or extends with lanes of arbitrary value."""
        if lanes == self.lanes:
            return self
        return self.shuffle([lane if lane < self.lanes else None for lane in range(lanes)])


Operand: TypeAlias = Value | float
#: A position or length, which stays a Python number for as long as it is known.
Index: TypeAlias = int | Value


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if isinstance(if_true, Value):
        a, b = if_true.broadcast_with(if_false)
    elif isinstance(if_false, Value):
        b, a = if_false.broadcast_with(if_true)
    else:
        a, b = (condition.builder.constant(INDEX, number) for number in (if_true, if_false))
    lanes = max(a.lanes, condition.lanes)
    arguments = (condition, a.splat(lanes), b.splat(lanes))
    return condition.builder.record("select", a.type.of(lanes), *arguments)


@overload
def minimum(a: Value, b: Operand) -> Value: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Index, b: Operand) -> Operand:
    """Returns the lesser. If either is NaN, the result is `a`."""
    if isinstance(a, Value):
        return select(a > b, b, a)
    return select(b < a, b, a) if isinstance(b, Value) else min(a, b)


@overload
def maximum(a: Value, b: Operand) -> Value: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Index, b: Operand) -> Operand:
    """Returns the greater. If either is NaN, the result is `a`."""
    if isinstance(a, Value):
        return select(a < b, b, a)
    return select(b > a, b, a) if isinstance(b, Value) else max(a, b)
