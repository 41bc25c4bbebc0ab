"""Computes the float softmax and log-softmax of each row, less its maximum for stability."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import product, size_hint
from roundel.kernels.arithmetic import scalar_splines
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.map import interleave_streams
from roundel.kernels.ragged_rows import sweep_row
from roundel.kernels.reductions.fold import ReduceOp, loaded_type, summation_chunks
from roundel.kernels.reductions.ordered import OrderedFold
from roundel.kernels.reductions.reduce import lanes_along
from roundel.kernels.view import View, require_static
from roundel.lang import F32, Index, Value, minimum, select
from roundel.lang.libm.exponential import exp_of_negative, log1p

_UNROLLED = 4
#: For fewer, a spline's table would cost a microcontroller more flash than it is worth.
_MIN_SPLINE_ELEMENTS = 64


class RowVector(NamedTuple):
    column: Index
    block: ChannelBlock
    value: Value


@dataclass(frozen=True)
class RowKernel(Kernel):
    """The base of the kernels that make several passes over each row of a matrix."""

    x: View

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    @property
    def hoists_addresses(self) -> bool:
        return True

    def vectors(
        self, builder: KernelBuilder, view: View, row: Index, lanes: int, *chunk: Index
    ) -> Iterator[RowVector]:
        """Yields the vectors of a whole row, or of the chunk with the given start and length."""
        for (vector,) in self.tiles(builder, view, row, lanes, 1, *chunk):
            yield vector

    def tiles(
        self, builder: KernelBuilder, view: View, row: Index, lanes: int, most: int, *chunk: Index
    ) -> Iterator[list[RowVector]]:
        """Like `vectors`, but yields up to `most` at a time, where the target has room for that."""
        start, length = chunk or (0, builder.size(view.shape[1]))
        most = most if builder.target.has_fast_vectors else 1
        for offset, count, limit in sweep_row(builder, length, lanes, most):
            tile = []
            for first in range(0, count, lanes):
                column = start + offset + first
                block = ChannelBlock(0, min(count - first, lanes), lanes, limit)
                loaded = load_block(builder, view, builder.pointer(view, [row, column]), block)
                tile.append(RowVector(column, block, loaded))
            yield tile

    def greatest(self, builder: KernelBuilder, row: Index) -> Value:
        lanes, fold = lanes_along(builder, self.x), ReduceOp.MAX
        greatest = builder.variable(fold.identity(builder, loaded_type(self.x).of(lanes)))
        for tile in self.tiles(builder, self.x, row, lanes, _UNROLLED):
            terms = [fold.masked(x, block.length, block.limit) for _, block, x in tile]
            greatest.value = fold.combine(greatest.value, fold.pairwise(terms))
        return fold.across_lanes(greatest.value)

    def with_exponentials(
        self, builder: KernelBuilder, row: Index, exponent: Callable[[Value], Value], *chunk: Index
    ) -> Iterator[tuple[RowVector, Value]]:
        """Yields each vector, and e to the power of a function of it that is at most 0."""
        lanes = lanes_along(builder, self.x)
        is_long = size_hint(product(self.x.shape)) >= _MIN_SPLINE_ELEMENTS
        for tile in self.tiles(builder, self.x, row, lanes, _UNROLLED, *chunk):
            exponents, isa = [exponent(vector.value) for vector in tile], builder.isa
            streams = [partial(exp_of_negative, x) for x in exponents]
            if is_long and scalar_splines.uses_splines(isa, exponents[0]):
                results = list(
                    map(partial(scalar_splines.exp_of_negative, isa), exponents, streams)
                )
            else:
                results = interleave_streams(builder, streams)
            yield from zip(tile, results, strict=True)


@dataclass(frozen=True)
class FloatSoftmax(RowKernel):
    output: View
    beta: float

    def emit(self, builder: KernelBuilder) -> None:
        lanes = lanes_along(builder, self.x)
        store_exponentials = self._store_and_sum_in_order if builder.strict else self._store_and_sum
        with builder.loop(builder.start, builder.stop) as row:
            inverse_sum = 1.0 / store_exponentials(builder, row, self.greatest(builder, row))
            for column, block, exponentials in self.vectors(builder, self.output, row, lanes):
                builder.pointer(self.output, [row, column]).store(
                    exponentials * inverse_sum, block.length, block.limit
                )

    def _store(
        self, builder: KernelBuilder, row: Index, greatest: Value, *chunk: Index
    ) -> Iterator[tuple[Value, ChannelBlock]]:
        """Stores the exponentials of a row or a chunk. Yields each vector and its block."""
        for (column, block, _), exponentials in self.with_exponentials(
            builder, row, lambda x: (x - greatest) * self.beta, *chunk
        ):
            builder.pointer(self.output, [row, column]).store(
                exponentials, block.length, block.limit
            )
            yield exponentials, block

    def _store_and_sum(self, builder: KernelBuilder, row: Index, greatest: Value) -> Value:
        lanes = lanes_along(builder, self.x)
        zeros = builder.constant(F32.of(lanes), 0)
        total = builder.variable(zeros)
        for chunk in summation_chunks(builder, builder.size(self.x.shape[1]), lanes):
            part = builder.variable(zeros)
            for exponentials, block in self._store(builder, row, greatest, *chunk):
                part.value += ReduceOp.SUM.masked(exponentials, block.length, block.limit)
            total.value += part.value
        return ReduceOp.SUM.across_lanes(total.value)

    def _store_and_sum_in_order(self, builder: KernelBuilder, row: Index, greatest: Value) -> Value:
        def stored(column: Index, count: int) -> list[Value]:
            return [builder.pointer(self.output, [row, column]).load(count)]

        # The generator emits its stores only as it is consumed.
        list(self._store(builder, row, greatest))
        fold = OrderedFold(builder, ReduceOp.SUM, stored, lanes=builder.isa.lanes)
        return fold.over(builder.size(self.x.shape[1]))[0]


@dataclass(frozen=True)
class FloatLogSoftmax(RowKernel):
    """Computes the log-softmax of long rows, a few at a time.

    The maxima are counted apart: each weighs 1, and adding that would round small weights away.
    """

    output: View
    #: Scratch for a few rows' maxima and sums, [2, row]. Short rows overlap only pass by pass.
    statistics: View

    def emit(self, builder: KernelBuilder) -> None:
        maxima, sums = (builder.pointer(self.statistics, [n]) for n in range(2))
        together = require_static(self.statistics.shape[1])
        sums.store(0, together)
        with builder.loop(builder.start, builder.stop, together) as first:
            count = minimum(builder.stop - first, together)
            with builder.loop(0, count) as n:
                (maxima + n).store(self.greatest(builder, first + n))
            with builder.loop(0, count) as n:
                (sums + n).store(self._sum_less_one(builder, first + n, (maxima + n).load()))
            sums.store(log1p(sums.load(together)))
            with builder.loop(0, count) as n:
                row, greatest, logarithm = first + n, (maxima + n).load(), (sums + n).load()
                for column, block, x in self.vectors(builder, self.x, row, builder.isa.lanes):
                    into = builder.pointer(self.output, [row, column])
                    into.store(x - greatest - logarithm, block.length, block.limit)

    def _sum_less_one(self, builder: KernelBuilder, row: Index, greatest: Value) -> Value:
        lanes, fold = lanes_along(builder, self.x), ReduceOp.SUM
        zeros = builder.constant(F32.of(lanes), 0)
        total, ties = builder.variable(zeros), builder.variable(zeros)
        for chunk in summation_chunks(builder, builder.size(self.x.shape[1]), lanes):
            part = builder.variable(zeros)
            for (_, block, x), weight in self.with_exponentials(
                builder, row, lambda x: x - greatest, *chunk
            ):
                weight = fold.masked(weight, block.length, block.limit)
                is_greatest = (x - greatest).equals(0.0)
                part.value += select(is_greatest, 0.0, weight)
                ties.value += select(is_greatest, weight, 0.0)
            total.value += part.value
        return fold.across_lanes(total.value) + (fold.across_lanes(ties.value) - 1.0)
