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
from roundel.ops.numerics.hybrid import INT8_PEAK, MIN_BLOCK_ABSMAX, MIN_ROW_PEAK

#: This many blocks share the shuffles of their horizontal reductions.
_BLOCKS_AT_ONCE = 4


@dataclass(frozen=True)
class QuantizeBlocks(Kernel):
    #: [row, block, entry]
    x: View
    values: View
    #: [row, block]
    scales: View
    #: [row, part, block]: the initial accumulator for each equal part of a block, which cancels
    #: the offset that stored weights have.
    corrections: View
    weight_offset: int
    #: The sum of each part's dequantized values, if the weights have offsets to multiply.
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
                scales, factors = self._scales(max_abs)
                # The difference turns an infinite scale into NaN, whatever the values round to.
                scales += max_abs - max_abs
                builder.pointer(self.scales, blocks[0]).store(scales, count)
                for part in range(require_static(self.corrections.shape[1])):
                    sums = [
                        self._round(builder, block, part, factors.lane(n))
                        for n, block in enumerate(blocks)
                    ]
                    totals, place = reduce_each(sums, ReduceOp.SUM.combine), [row, part, first]
                    corrections = totals * -self.weight_offset
                    builder.pointer(self.corrections, place).store(corrections, count)
                    if self.totals:
                        builder.pointer(self.totals, place).store(totals.to(F32) * scales, count)

    @property
    def _part_size(self) -> int:
        return require_static(self.x.shape[2]) // require_static(self.corrections.shape[1])

    def _scales(self, max_abs: Value) -> tuple[Value, Value]:
        """Returns the blocks' scales, and the factors that `_scaled` takes."""
        return max_abs / 127.0, 127.0 / maximum(max_abs, MIN_BLOCK_ABSMAX)

    def _scaled(self, x: Value, factor: Value) -> Value:
        return x * factor

    def _entries(self, builder: KernelBuilder) -> tuple[int, int]:
        """Returns the elements in one iteration of a loop, and in one vector."""
        lanes = builder.isa.lanes
        return min(GGML_BLOCK, self._part_size) if lanes > 1 else 1, lanes

    def _greatest_bits(self, builder: KernelBuilder, block: list[Index]) -> Value:
        unroll, lanes = self._entries(builder)
        greatest = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(0, require_static(self.x.shape[2]), unroll) as first:
            x = builder.pointer(self.x, [*block, first])
            for entry in range(0, unroll, lanes):
                bits = magnitude_bits((x + entry).load(lanes))
                greatest.value = maximum(greatest.value, bits)
        return greatest.value

    def _round(self, builder: KernelBuilder, block: list[Index], part: int, factor: Value) -> Value:
        """Stores the quantized values of a block's part, and returns their sum in each lane."""
        unroll, lanes = self._entries(builder)
        sums = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(part * self._part_size, (part + 1) * self._part_size, unroll) as first:
            x, into = (builder.pointer(view, [*block, first]) for view in (self.x, self.values))
            for entry in range(0, unroll, lanes):
                values = rounded_integer(self._scaled((x + entry).load(lanes), factor) + ROUNDER)
                (into + entry).store(values.to(into.element))
                sums.value += values
        return sums.value


class QuantizeBlocksByDivision(QuantizeBlocks):
    """Rounds as the operators that `patterns.int8_rows` matches do, so that ties fall alike."""

    def _scales(self, max_abs: Value) -> tuple[Value, Value]:
        scales = maximum(max_abs, MIN_ROW_PEAK) * (1 / INT8_PEAK)
        return scales, scales

    def _scaled(self, x: Value, factor: Value) -> Value:
        return x / factor
