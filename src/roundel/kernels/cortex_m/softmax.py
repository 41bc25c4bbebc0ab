"""Computes 8-bit softmax in 32-bit arithmetic, for rows so short that their sums fit.

The results are those of `reductions.quantized_softmax`. A device has no 64-bit registers, and no
RAM to spare for a row of exponentials, so each is looked up twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.kernels.arithmetic.fixed_point_functions import narrow_reciprocal_of_double
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.reductions.softmax import RowKernel
from roundel.kernels.view import View, require_static
from roundel.lang import I32, U32, Index, Value, minimum, select
from roundel.lang.targets.dsp import Dsp
from roundel.ops.nn.softmax import SUM_INTEGER_BITS

#: A row of so many ones would overflow its sum.
MAX_CLASSES = 2**SUM_INTEGER_BITS
_UNROLL = 4


@dataclass(frozen=True)
class ShortRowSoftmax(RowKernel):
    output: View
    #: In Q0.31, for each distance below a row's maximum.
    exponentials: View

    def emit(self, builder: KernelBuilder) -> None:
        isa = builder.isa
        assert isinstance(isa, Dsp)
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self._greatest(builder, row)
            sums = builder.variable(builder.constant(I32.of(isa.lanes), 0))
            for _, block, exponential in self._exponentials(builder, row, greatest):
                summand = _shifted_half_up(exponential, builder.constant(I32, SUM_INTEGER_BITS))
                sums.value += ReduceOp.SUM.masked(summand, block.length, None)
            total = ReduceOp.SUM.across_lanes(sums.value)
            zeros = isa.leading_zeros(total)
            shift = 32 + SUM_INTEGER_BITS - 1 - 8 - zeros
            # A longer shift would leave nothing.
            reciprocal = narrow_reciprocal_of_double(isa, total << (zeros - 1))
            reciprocal, shift = select(shift < 32, reciprocal, 0), minimum(shift, 31)
            for column, block, exponential in self._exponentials(builder, row, greatest):
                level = _shifted_half_up(isa.high_multiply(exponential, reciprocal), shift)
                # The level is at most 256, and only that needs the clamp.
                stored = level - (level >> 8) + self.output.element.limits[0]
                into = builder.pointer(self.output, [row, column]) + block.start
                into.store(stored.to(self.output.element), block.length)

    def _greatest(self, builder: KernelBuilder, row: Index) -> Value:
        greatest = builder.variable(ReduceOp.MAX.identity(builder, I32.of(builder.isa.lanes)))
        for _, block, x in self._vectors(builder, row):
            greatest.value = ReduceOp.MAX.combine(
                greatest.value, ReduceOp.MAX.masked(x, block.length, None)
            )
        return ReduceOp.MAX.across_lanes(greatest.value)

    def _vectors(
        self, builder: KernelBuilder, row: Index
    ) -> Iterator[tuple[Index, ChannelBlock, Value]]:
        lanes = builder.isa.lanes
        for column, length in builder.sweep(0, require_static(self.x.shape[1]), _UNROLL * lanes):
            first = builder.pointer(self.x, [row, column])
            for start in range(0, length, lanes):
                block = ChannelBlock(start, min(length - start, lanes), lanes)
                yield column, block, load_block(builder, self.x, first + start, block)

    def _exponentials(
        self, builder: KernelBuilder, row: Index, greatest: Value
    ) -> Iterator[tuple[Index, ChannelBlock, Value]]:
        table = builder.pointer(self.exponentials)
        for column, block, x in self._vectors(builder, row):
            # Lanes past the row's end must still look inside the table.
            distance = greatest - x if block.length == block.lanes else (greatest - x) & 255
            yield column, block, builder.isa.look_up(table, distance)


def _shifted_half_up(x: Value, bits: Value) -> Value:
    """Divides a non-negative x by 2**bits. As unsigned, the rounding cannot overflow."""
    half = x.builder.constant(U32, 1) << (bits - 1).to(U32)
    return ((x.bitcast(U32) + half) >> bits.to(U32)).bitcast(I32)
