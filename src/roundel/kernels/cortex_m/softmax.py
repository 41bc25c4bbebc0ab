"""Computes quantized softmax in 32-bit arithmetic, for rows so short that their sums fit.

The results are those of `reductions.quantized_softmax`, but a device has no 64-bit registers, and
no RAM to spare for a row of exponentials.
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
from roundel.lang import I16, I32, U32, Index, Pointer, Value, maximum, minimum, select
from roundel.lang.targets.dsp import Dsp
from roundel.ops.nn.softmax import SUM_INTEGER_BITS

#: A row of this many equal values would overflow the sum of their exponentials.
MAX_CLASSES = 2**SUM_INTEGER_BITS
#: The greatest left shift under which a distance between two int16 stays below 2**30.
MAX_EXPONENT = 14
_LAST_POSITION = 2**16 - 1
_UNROLL = 4


@dataclass(frozen=True)
class _ShortSoftmax(RowKernel):
    output: View
    tables: View

    def _greatest(self, builder: KernelBuilder, row: Index) -> Value:
        greatest = builder.variable(ReduceOp.MAX.identity(builder, I32.of(builder.isa.lanes)))
        for _, block, x in self._vectors(builder, self.x, row):
            greatest.value = ReduceOp.MAX.combine(
                greatest.value, ReduceOp.MAX.masked(x, block.length, None)
            )
        return ReduceOp.MAX.across_lanes(greatest.value)

    def _vectors(
        self, builder: KernelBuilder, view: View, row: Index
    ) -> Iterator[tuple[Index, ChannelBlock, Value]]:
        lanes = builder.isa.lanes
        for column, length in builder.sweep(0, require_static(self.x.shape[1]), _UNROLL * lanes):
            first = builder.pointer(view, [row, column])
            for start in range(0, length, lanes):
                block = ChannelBlock(start, min(length - start, lanes), lanes)
                yield column, block, load_block(builder, view, first + start, block)

    def _store(
        self, builder: KernelBuilder, position: list[Index], block: ChannelBlock, value: Value
    ) -> None:
        into = builder.pointer(self.output, position) + block.start
        into.store(value.to(self.output.element), block.length)


@dataclass(frozen=True)
class ShortByteSoftmax(_ShortSoftmax):
    """Its table has a Q0.31 exponential for each distance below the maximum, and is read twice."""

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
                self._store(builder, [row, column], block, stored)

    def _exponentials(
        self, builder: KernelBuilder, row: Index, greatest: Value
    ) -> Iterator[tuple[Index, ChannelBlock, Value]]:
        table = builder.pointer(self.tables)
        for column, block, x in self._vectors(builder, self.x, row):
            # Lanes past the row's end must still look inside the table.
            distance = greatest - x if block.length == block.lanes else (greatest - x) & 255
            yield column, block, builder.isa.look_up(table, distance)


@dataclass(frozen=True)
class ShortInt16Softmax(_ShortSoftmax):
    """Interpolates exponentials and reciprocals in tables. The output doubles as scratch."""

    mantissa: int
    exponent: int

    def emit(self, builder: KernelBuilder) -> None:
        isa, exponentials = builder.isa, builder.pointer(self.tables, [0])
        assert isinstance(isa, Dsp)
        mantissa = builder.constant(I32, self.mantissa)
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self._greatest(builder, row)
            sums = builder.variable(builder.constant(I32.of(isa.lanes), 0))
            for column, block, x in self._vectors(builder, self.x, row):
                lifted = (x - greatest) << max(self.exponent, 0)
                # A lane past the row's end may be above the maximum.
                lifted = lifted if block.length == block.lanes else minimum(lifted, 0)
                distance = -isa.small_high_multiply(lifted, mantissa, 0)
                if self.exponent < 0:
                    distance = _shifted_half_up(distance, builder.constant(I32, -self.exponent))
                exponential = _interpolated(
                    isa, exponentials, maximum(_LAST_POSITION - distance, 0)
                )
                self._store(builder, [row, column], block, exponential)
                sums.value += ReduceOp.SUM.masked(exponential, block.length, None)
            total = ReduceOp.SUM.across_lanes(sums.value)
            zeros = isa.leading_zeros(total)
            position = _shifted_half_up(total << (zeros - 1), builder.constant(I32, 14)) - 2**16
            reciprocals = builder.pointer(self.tables, [1])
            reciprocal = _interpolated(isa, reciprocals, minimum(position, _LAST_POSITION))
            for column, block, exponential in self._vectors(builder, self.output, row):
                level = _shifted_half_up(exponential * reciprocal, 31 - zeros)
                self._store(builder, [row, column], block, minimum(level, I16.limits[1]))


def _interpolated(isa: Dsp, table: Pointer, position: Value) -> Value:
    """Interpolates in a table of 513 int16, at a position from 0 to 65,535."""
    low, high = (isa.translate(table + side, position >> 7) for side in (0, 1))
    return low + (((high - low) * (position & 127) + 64) >> 7)


def _shifted_half_up(x: Value, bits: Value) -> Value:
    """Divides a non-negative x by 2**bits. As unsigned, the rounding cannot overflow."""
    half = x.builder.constant(U32, 1) << (bits - 1).to(U32)
    return ((x.bitcast(U32) + half) >> bits.to(U32)).bitcast(I32)
