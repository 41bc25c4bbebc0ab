"""Computes the float softmax of each row, subtracting the row's maximum for stability."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.ragged_rows import sweep_row
from roundel.kernels.reductions.fold import ReduceOp, loaded_type, summation_chunks
from roundel.kernels.reductions.ordered import OrderedFold
from roundel.kernels.reductions.reduce import lanes_along
from roundel.kernels.view import View
from roundel.lang import F32, Index, Value
from roundel.lang.libm.exponential import exp_of_negative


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
    ) -> Iterator[tuple[Index, ChannelBlock, Value]]:
        """Yields the vectors of a whole row, or of the chunk with the given start and length."""
        start, length = chunk or (0, builder.size(view.shape[1]))
        for offset, count, limit in sweep_row(builder, length, lanes):
            column, block = start + offset, ChannelBlock(0, count, lanes, limit)
            yield (
                column,
                block,
                load_block(builder, view, builder.pointer(view, [row, column]), block),
            )

    def greatest(self, builder: KernelBuilder, row: Index) -> Value:
        lanes = lanes_along(builder, self.x)
        greatest = builder.variable(ReduceOp.MAX.identity(builder, loaded_type(self.x).of(lanes)))
        for _, block, x in self.vectors(builder, self.x, row, lanes):
            greatest.value = ReduceOp.MAX.combine(
                greatest.value, ReduceOp.MAX.masked(x, block.length, block.limit)
            )
        return ReduceOp.MAX.across_lanes(greatest.value)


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
        for column, block, x in self.vectors(
            builder, self.x, row, lanes_along(builder, self.x), *chunk
        ):
            exponentials = exp_of_negative((x - greatest) * self.beta)
            builder.pointer(self.output, [row, column]).store(
                exponentials, block.length, block.limit
            )
            yield exponentials, block

    def _store_and_sum(self, builder: KernelBuilder, row: Index, greatest: Value) -> Value:
        lanes = lanes_along(builder, self.x)
        zeros = builder.constant(F32.of(lanes), 0)
        total = builder.variable(zeros)
        for chunk in summation_chunks(builder, builder.size(self.x.shape[1]), lanes):
            partial = builder.variable(zeros)
            for exponentials, block in self._store(builder, row, greatest, *chunk):
                partial.value += ReduceOp.SUM.masked(exponentials, block.length, block.limit)
            total.value += partial.value
        return ReduceOp.SUM.across_lanes(total.value)

    def _store_and_sum_in_order(self, builder: KernelBuilder, row: Index, greatest: Value) -> Value:
        def stored(column: Index, count: int) -> list[Value]:
            return [builder.pointer(self.output, [row, column]).load(count)]

        list(self._store(builder, row, greatest))
        fold = OrderedFold(builder, ReduceOp.SUM, stored, lanes=builder.isa.lanes)
        return fold.over(builder.size(self.x.shape[1]))[0]
