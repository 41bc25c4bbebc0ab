"""Defines the reduction operators that reductions, pooling and softmax share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from math import inf

from roundel.kernels.arithmetic.fixed_point_functions import may_use_floats
from roundel.kernels.expression import RESULT, Expression, Result, compute
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, Builder, Index, Type, Value, maximum, minimum, select
from roundel.lang.targets.base import PORTABLE
from roundel.ops.core.strictness import TERMS_PER_ACCUMULATOR

#: Adding a float to a much larger one loses it, so long sums are taken in chunks of this many
#: terms.
CHUNK_LENGTH = TERMS_PER_ACCUMULATOR


class ReduceOp(Enum):
    SUM = "sum"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"

    def identity(self, builder: Builder, type: Type) -> Value:
        least, greatest = (-inf, inf) if type.is_float else type.limits
        numbers = {
            ReduceOp.SUM: 0,
            ReduceOp.PRODUCT: 1,
            ReduceOp.MAX: least,
            ReduceOp.MIN: greatest,
        }
        return builder.constant(type, numbers[self])

    def combine(self, a: Value, b: Value) -> Value:
        """Combines two values. The result is NaN if either is."""
        if self is ReduceOp.SUM:
            return a + b
        if self is ReduceOp.PRODUCT:
            return a * b
        isa = a.builder.isa if isinstance(a.builder, KernelBuilder) else PORTABLE
        return isa.extreme(a, b, greater=self is ReduceOp.MAX)

    def pairwise(self, values: Sequence[Value]) -> Value:
        """Combines values as a tree, which keeps the chain of dependent instructions short."""
        if half := len(values) // 2:
            return self.combine(self.pairwise(values[:half]), self.pairwise(values[half:]))
        return values[0]

    def across_lanes(self, vector: Value, lanes: int = 1) -> Value:
        """Reduces a vector horizontally, to a scalar or by halves to so many lanes."""
        while vector.lanes > lanes:
            half = vector.lanes // 2
            vector = self.combine(vector.lanes_from(0, half), vector.lanes_from(half, half))
        return vector

    def masked(self, vector: Value, length: int, limit: Value | None = None) -> Value:
        """Replaces all lanes past the first `length`, or the first `limit`, by the identity."""
        if limit is not None:
            builder, integer = vector.builder, I64 if vector.type.bits == 64 else I32
            numbers = builder.constant(integer.of(vector.lanes), tuple(range(vector.lanes)))
            return select(numbers < limit.to(integer), vector, self.identity(builder, vector.type))
        if length == vector.lanes:
            return vector
        picks = [lane if lane < length else lane + vector.lanes for lane in range(vector.lanes)]
        return vector.shuffle(picks, self.identity(vector.builder, vector.type))


class Average(Enum):
    """How a sum is divided by the number of its terms."""

    #: In float32, whatever was summed.
    REAL = "real"
    TOWARD_ZERO = "toward zero"
    #: With ties away from zero.
    ROUNDED = "rounded"
    #: Like ROUNDED, for sums below 2**23, which floats divide exactly. Vectors lack integer
    #: division.
    ROUNDED_SMALL = "rounded, small"


@dataclass(frozen=True)
class Reducer:
    """A map-reduce: `fold` combines `term` of each element. Integers have at least 32 bits."""

    fold: ReduceOp
    #: RESULT stands for the element. Any views have one value for each output.
    term: Expression = RESULT
    average: Average | None = None
    #: Whether integers are widened to 64 bits, before the term.
    wide: bool = False
    #: Whether `Reduce` adds up its chunks in 64 bits, though it sums each one in 32.
    wide_total: bool = False

    def start(self, builder: KernelBuilder, view: View, lanes: int) -> Value:
        return self.fold.identity(builder, self._element(view).of(lanes))

    def _element(self, view: View) -> Type:
        return I64 if self.wide and not view.element.is_float else loaded_type(view)

    def term_of(
        self, builder: KernelBuilder, view: View, loaded: Value, operands: Mapping[View, Value]
    ) -> Value:
        def leaf(part: View | Result) -> Value:
            value = operands[part] if isinstance(part, View) else loaded
            return value.to(self._element(view))

        return compute(self.term, builder.isa, leaf)

    def finish(self, total: Value, count: Index) -> Value:
        if self.average is None:
            return total
        divisor = total.builder.index(maximum(count, 1))
        if self.average is Average.REAL:
            return total.to(F32) / divisor.to(F32)
        divisor = divisor.to(total.type.scalar)
        if self.average is not Average.TOWARD_ZERO:
            total = select(total > 0, total + (divisor >> 1), total - (divisor >> 1))
        if self.average is Average.ROUNDED_SMALL and may_use_floats(total):
            return (total.to(F32) / divisor.to(F32)).to(I32)
        return total // divisor


def loaded_type(view: View) -> Type:
    """Returns the type that `load_block` widens the view's elements to."""
    return I32 if view.element.bits < 32 else view.element


def summation_chunks(
    builder: KernelBuilder, length: Index, lanes: int = 1
) -> Iterator[tuple[Index, Index]]:
    """Yields, inside loops, each chunk's start and length. Every lane sums `CHUNK_LENGTH` terms."""
    size = CHUNK_LENGTH * lanes
    if isinstance(length, int):
        yield from builder.sweep(0, length, size)
    else:
        with builder.loop(0, length, size) as start:
            yield start, minimum(length - start, size)
