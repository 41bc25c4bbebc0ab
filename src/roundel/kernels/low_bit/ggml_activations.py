"""Quantizes float activations to int8 at run time, with one scale for each block."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, Index, Value, maximum
from roundel.lang.libm.float_bits import ROUNDER, magnitude_bits, rounded_integer
from roundel.lang.shuffles import reduce_each
from roundel.ops.numerics.hybrid import MIN_BLOCK_ABSMAX

#: This many blocks share the shuffles of their horizontal reductions.
_BLOCKS_AT_ONCE = 4


@dataclass(frozen=True)
class QuantizeBlocks(Kernel):
    #: [row, block, entry]
    x: View
    values: View
    #: [row, block]
    scales: View
    #: Each block's initial accumulator, which cancels the offset that stored weights have.
    corrections: View
    weight_offset: int
    #: The sum of each block's dequantized values, if the weights have zero points to multiply.
    totals: View | None = None

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        together = min(_BLOCKS_AT_ONCE, builder.isa.lanes)
        with builder.loop(builder.start, builder.stop) as row:
            for first, count in builder.sweep(0, require_static(self.x.shape[1]), together):
                blocks = [[row, first + n] for n in range(count)]
                greatest = [self._greatest_bits(builder, block) for block in blocks]
                max_abs = reduce_each(greatest, maximum).bitcast(F32)
                # The difference turns an infinite scale into NaN, whatever the values round to.
                scales = max_abs / 127.0 + (max_abs - max_abs)
                builder.pointer(self.scales, blocks[0]).store(scales, count)
                inverses = 127.0 / maximum(max_abs, MIN_BLOCK_ABSMAX)
                sums = [self._round(builder, b, inverses.lane(n)) for n, b in enumerate(blocks)]
                totals = reduce_each(sums, ReduceOp.SUM.combine)
                corrections = totals * -self.weight_offset
                builder.pointer(self.corrections, blocks[0]).store(corrections, count)
                if self.totals:
                    builder.pointer(self.totals, blocks[0]).store(totals.to(F32) * scales, count)

    def _entries(self, builder: KernelBuilder) -> tuple[int, int]:
        """Returns the elements in one iteration of a loop, and in one vector."""
        lanes = builder.isa.lanes
        return GGML_BLOCK if lanes > 1 else 1, lanes

    def _greatest_bits(self, builder: KernelBuilder, block: list[Index]) -> Value:
        unroll, lanes = self._entries(builder)
        greatest = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(0, require_static(self.x.shape[2]), unroll) as first:
            x = builder.pointer(self.x, [*block, first])
            for entry in range(0, unroll, lanes):
                bits = magnitude_bits((x + entry).load(lanes))
                greatest.value = maximum(greatest.value, bits)
        return greatest.value

    def _round(self, builder: KernelBuilder, block: list[Index], inverse: Value) -> Value:
        """Stores a block's quantized values, and returns their sum in each lane."""
        unroll, lanes = self._entries(builder)
        sums = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(0, require_static(self.x.shape[2]), unroll) as first:
            x, into = (builder.pointer(view, [*block, first]) for view in (self.x, self.values))
            for entry in range(0, unroll, lanes):
                values = rounded_integer((x + entry).load(lanes) * inverse + ROUNDER)
                (into + entry).store(values.to(into.element))
                sums.value += values
        return sums.value
