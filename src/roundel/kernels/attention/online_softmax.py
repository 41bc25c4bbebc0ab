"""Implements the online softmax: running maxima, sums and outputs for a block of queries.

Each block of keys is exponentiated against its own maximum, and then merged into the running state.
A block's partial result is thus the same whichever thread computes it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import DType, Shape
from roundel.kernels.arithmetic.fitted_exp2 import LEAST_EXPONENT, LOG2_E, exp2
from roundel.kernels.attention.blocks import QueryBlock, round_up
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value, maximum, select
from roundel.lang.shuffles import reduce_each
from roundel.lang.types import lanes_for

#: Stands for the maximum of scores that are all -inf, so that subtracting it gives no NaN.
LEAST_FLOAT = float(np.finfo(np.float32).min)
#: The degrees at which `exp_of_difference` is within 2e-7 and 2e-4 of the exponential.
PRECISE_DEGREE, ROUGH_DEGREE = 5, 3


def exp_of_difference(difference: Value, beta: float, degree: int) -> Value:
    """Returns e**(beta * difference) for a difference up to 0. Below 2**-125.5 it is exactly 0."""
    return exp2(maximum(difference * (beta * LOG2_E), LEAST_EXPONENT), degree)


def query_vectors(
    builder: KernelBuilder, view: View, queries: Index
) -> Iterator[tuple[Index, int]]:
    """Yields, inside a loop, the start and lanes of each vector that has one query to a lane."""
    lanes = min(builder.isa.lanes, require_static(view.shape[-1]))
    with builder.loop(0, queries, lanes) as first:
        yield first, lanes


def reduce_lanes(
    builder: KernelBuilder,
    partial: View,
    first: Index,
    queries: int,
    combine: Callable[[Value, Value], Value],
) -> Value:
    """Reduces each query's vector in `partial` horizontally. Returns one query to a lane."""
    lanes = builder.isa.lanes
    vectors = [builder.pointer(partial, [first + n]).load(lanes) for n in range(queries)]
    return reduce_each(vectors, combine)


def padded_queries(queries: int, lanes: int) -> int:
    """Returns the length of a view with one entry for each query, for `query_vectors`."""
    return min(lanes_for(queries), round_up(queries, lanes))


@dataclass(frozen=True)
class PartialResult:
    """The attention of some queries to some keys, before it is normalized."""

    #: [query]: the greatest score, and the sum of the exponentials against it.
    maxima: View
    sums: View
    #: [query, width]: the values, weighted by the exponentials.
    outputs: View

    @classmethod
    def scratch(cls, leading: Shape, queries: int, width: int, lanes: int) -> "PartialResult":
        each = (*leading, padded_queries(queries, lanes))
        shapes = each, each, (*leading, queries, round_up(width, lanes))
        return cls(*(View.scratch(DType.FLOAT32, shape) for shape in shapes))


@dataclass(frozen=True)
class OnlineSoftmax:
    """The running result of a block of queries, and the output that it ends in."""

    #: The softmax's positive scale for the scores.
    beta: float
    #: Whether a query whose probabilities are NaN, as when all its keys are masked, gives zeros.
    zeroes_nans: bool
    #: [*head, query head of the group, token, width]
    output: View
    state: PartialResult
    #: [query]: the factors by which the outputs so far and those of a new block are merged.
    old_factors: View
    new_factors: View

    @classmethod
    def of(
        cls, output: View, queries: int, lanes: int, beta: float, zeroes_nans: bool
    ) -> "OnlineSoftmax":
        state = PartialResult.scratch((), queries, require_static(output.shape[-1]), lanes)
        factors = (View.scratch(DType.FLOAT32, state.sums.shape) for _ in range(2))
        return cls(beta, zeroes_nans, output, state, *factors)

    @property
    def width(self) -> int:
        return require_static(self.output.shape[-1])

    def reset(self, builder: KernelBuilder, queries: Index) -> None:
        for first, lanes in query_vectors(builder, self.state.sums, queries):
            builder.pointer(self.state.maxima, [first]).store(LEAST_FLOAT, lanes)
            builder.pointer(self.state.sums, [first]).store(0.0, lanes)
        for query, column in self._output_vectors(builder, queries):
            builder.pointer(self.state.outputs, [query, column]).store(0.0, builder.isa.lanes)

    def _output_vectors(self, builder: KernelBuilder, queries: Index) -> Iterator[list[Index]]:
        lanes = builder.isa.lanes
        with builder.loop(0, queries) as query:
            for first, count in builder.sweep(0, self.width, 4 * lanes):
                for start in range(0, count, lanes):
                    yield [query, first + start]

    def merge_sums(self, builder: KernelBuilder, first: Index, maxima: Value, sums: Value) -> None:
        """Merges a block's maxima and sums, one query to a lane, and sets the factors."""
        lanes = maxima.lanes
        running_maxima, running_sums = (
            builder.pointer(view, [first]) for view in (self.state.maxima, self.state.sums)
        )
        before = running_maxima.load(lanes)
        after = maximum(before, maxima)
        old, new = (
            exp_of_difference(m - after, self.beta, PRECISE_DEGREE) for m in (before, maxima)
        )
        running_maxima.store(after)
        running_sums.store(running_sums.load(lanes).muladd(old, sums * new))
        builder.pointer(self.old_factors, [first]).store(old)
        builder.pointer(self.new_factors, [first]).store(new)

    def merge_outputs(
        self, builder: KernelBuilder, query: Index, column: Index, vectors: Sequence[Value]
    ) -> None:
        """Merges consecutive vectors of a block's weighted values, after `merge_sums`."""
        old, new = (
            builder.pointer(view, [query]).load() for view in (self.old_factors, self.new_factors)
        )
        running = builder.pointer(self.state.outputs, [query, column])
        for number, vector in enumerate(vectors):
            place = running + number * vector.lanes
            place.store(place.load(vector.lanes).muladd(old, vector * new))

    def save(
        self, builder: KernelBuilder, queries: Index, saved: PartialResult, at: Sequence[Index]
    ) -> None:
        """Copies the running result to a position in `saved`."""
        for first, lanes in query_vectors(builder, saved.sums, queries):
            for source, target in (
                (self.state.maxima, saved.maxima),
                (self.state.sums, saved.sums),
            ):
                loaded = builder.pointer(source, [first]).load(lanes)
                builder.pointer(target, [*at, first]).store(loaded)
        for position in self._output_vectors(builder, queries):
            loaded = builder.pointer(self.state.outputs, position).load(builder.isa.lanes)
            builder.pointer(saved.outputs, [*at, *position]).store(loaded)

    def merge_saved(
        self, builder: KernelBuilder, queries: Index, saved: PartialResult, at: Sequence[Index]
    ) -> None:
        """Merges a result that `save` has copied."""
        for first, lanes in query_vectors(builder, self.state.sums, queries):
            maxima, sums = (
                builder.pointer(view, [*at, first]).load(lanes)
                for view in (saved.maxima, saved.sums)
            )
            self.merge_sums(builder, first, maxima, sums)
        for query, column in self._output_vectors(builder, queries):
            loaded = builder.pointer(saved.outputs, [*at, query, column]).load(builder.isa.lanes)
            self.merge_outputs(builder, query, column, [loaded])

    def finish(self, queries: QueryBlock, keys: Index) -> None:
        """Normalizes the outputs and stores them. With no keys at all they are zero."""
        builder, lanes = queries.builder, queries.builder.isa.lanes
        with queries.each() as (number, position):
            total = builder.pointer(self.state.sums, [number]).load()
            if not isinstance(keys, int) or not keys:
                total = select(builder.index(keys) > 0, total, 1.0)
            inverse = 1.0 / total
            for column, count in builder.sweep(0, self.width, lanes):
                result = builder.pointer(self.state.outputs, [number, column]).load(lanes) * inverse
                if self.zeroes_nans:
                    result = select(total.splat(lanes) > 0.0, result, 0.0)
                builder.pointer(self.output, [*position, column]).store(result, count)
