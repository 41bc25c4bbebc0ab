"""Quantizes float rows in blocks, each with a scale of its own, to meet GGML's weights."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, Index, Value, maximum
from roundel.lang.libm.float_bits import ROUNDER, magnitude_bits, whole_in
from roundel.lang.shuffles import fold_each
from roundel.ops.numerics.hybrid import LEAST_BLOCK_REACH

#: Blocks whose lanes are folded together, since they can share the shuffles.
_TOGETHER = 4


@dataclass(frozen=True)
class QuantizeBlocks(Kernel):
    #: [row, block, entry]
    x: View
    steps: View
    #: [row, block]
    scales: View
    #: Where each block's sums begin, to make up for weights that are stored too great.
    starts: View
    weight_offset: int

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        together = min(_TOGETHER, builder.isa.lanes)
        with builder.loop(builder.start, builder.stop) as row:
            for first, count in builder.sweep(0, require_static(self.x.shape[1]), together):
                blocks = [[row, first + n] for n in range(count)]
                greatest = [self._greatest_bits(builder, block) for block in blocks]
                reaches = fold_each(greatest, maximum).bitcast(F32)
                # The difference makes an infinity NaN, whatever steps it leads to.
                scales = reaches / 127.0 + (reaches - reaches)
                builder.pointer(self.scales, blocks[0]).store(scales, count)
                inverses = 127.0 / maximum(reaches, LEAST_BLOCK_REACH)
                sums = [self._round(builder, b, inverses.lane(n)) for n, b in enumerate(blocks)]
                starts = fold_each(sums, ReduceOp.SUM.combine) * -self.weight_offset
                builder.pointer(self.starts, blocks[0]).store(starts, count)

    def _entries(self, builder: KernelBuilder) -> tuple[int, int]:
        """The entries in a turn of a loop, and in a vector."""
        lanes = builder.isa.lanes
        return GGML_BLOCK if lanes > 1 else 1, lanes

    def _greatest_bits(self, builder: KernelBuilder, block: list[Index]) -> Value:
        turn, lanes = self._entries(builder)
        greatest = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(0, GGML_BLOCK, turn) as first:
            x = builder.pointer(self.x, [*block, first])
            for entry in range(0, turn, lanes):
                bits = magnitude_bits((x + entry).load(lanes))
                greatest.value = maximum(greatest.value, bits)
        return greatest.value

    def _round(self, builder: KernelBuilder, block: list[Index], inverse: Value) -> Value:
        """Returns the sums of the steps in each lane."""
        turn, lanes = self._entries(builder)
        sums = builder.variable(builder.constant(I32.of(lanes), 0))
        with builder.loop(0, GGML_BLOCK, turn) as first:
            x, into = (builder.pointer(view, [*block, first]) for view in (self.x, self.steps))
            for entry in range(0, turn, lanes):
                steps = whole_in((x + entry).load(lanes) * inverse + ROUNDER)
                (into + entry).store(steps.to(into.element))
                sums.value += steps
        return sums.value
