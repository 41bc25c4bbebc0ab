"""Multiplies by GGML or blockwise weights, for one row (decoding) or many (prefill).

The activations are quantized to int8 blocks. Each block's integer dot product is scaled by both
blocks' scales and added to a float accumulator. One row is bound by memory, so the weights are
prefetched far ahead. Many rows share each unpacked vector of weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from roundel.ir import DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.ggml_activations import QuantizeBlocks
from roundel.kernels.low_bit.ggml_microkernels import Accumulators, GgmlMicrokernel
from roundel.kernels.low_bit.ggml_packing import GgmlPanels, LoadedFactors, panels_of
from roundel.kernels.low_bit.panel_matmul import PanelMatmul
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, I32, U8, Index, Pointer, Variable, minimum
from roundel.lang.targets import Isa

_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class GgmlMatmul(PanelMatmul):
    """The loop nest around a `GgmlMicrokernel`."""

    inputs: QuantizeBlocks
    panels: GgmlPanels

    @property
    def microkernel(self) -> GgmlMicrokernel:
        return self.panels.microkernel

    @property
    def width(self) -> int:
        return self.panels.width

    @property
    def _blocks(self) -> int:
        _, count, size = self.inputs.values.shape
        return require_static(count * size) // self.panels.block_size

    @property
    def _panel_bytes(self) -> int:
        return self._blocks * self.panels.block_bytes

    def emit_panel(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock]
    ) -> None:
        stream = builder.pointer(self.panels.stream).to(U8) + panel * self._panel_bytes
        lookahead = builder.variable(builder.index(self._panel_bytes))
        rows = builder.size(self.epilogue.output.shape[0])
        for first, count in builder.sweep(
            0, rows, self.microkernel.rows, self.microkernel.rows // 2
        ):
            accumulators = self._tile(builder, stream, lookahead, first, count, len(blocks))
            self.write_tile(builder, first, panel, blocks, accumulators)

    def _tile(
        self,
        builder: KernelBuilder,
        stream: Pointer,
        lookahead: Variable,
        first: Index,
        rows: int,
        vectors: int,
    ) -> list[list[Variable]]:
        inputs, panels, lanes = self.inputs, self.panels, builder.isa.lanes
        zeros = builder.constant(F32.of(lanes), 0)
        accumulators = [[builder.variable(zeros) for _ in range(vectors)] for _ in range(rows)]

        def prefetch(here: Pointer) -> None:
            if builder.options.minimize_ram:
                return
            if rows < self.microkernel.rows:
                size = panels.slab_bytes + (0 if panels.sub_block_size else panels.header_bytes)
                for line in range(0, size, CACHE_LINE):
                    here.prefetch(_PREFETCH_BYTES + line)
                return
            for _ in range(ceil_div(self.microkernel.bits, 4)):
                stream.prefetch(lookahead.value)
                lookahead.value = minimum(lookahead.value + CACHE_LINE, 2 * self._panel_bytes)

        def each_row(view: View, *place: Index) -> list[Pointer]:
            return builder.row_pointers(view, [first, *place], rows)

        def initial(block: Index, part: int) -> Accumulators:
            if not panels.weight_offset:
                return [[builder.constant(I32.of(lanes), 0)] * vectors] * rows
            starts = each_row(inputs.corrections, part, block)
            return [[start.load().splat(lanes)] * vectors for start in starts]

        def add(sums: Accumulators, factors: list[LoadedFactors], block: Index, part: int) -> None:
            """Scales the dot products with a part of a block of inputs, and accumulates them."""
            places = each_row(inputs.scales, block)
            totals = each_row(inputs.totals, part, block) if inputs.totals else []
            for row, row_accumulators in enumerate(accumulators):
                scale = places[row].load()
                for accumulator, dot, (scales, offsets) in zip(
                    row_accumulators, sums[row], factors, strict=True
                ):
                    accumulator.value = dot.to(F32).muladd(scales * scale, accumulator.value)
                    if offsets is not None:
                        total = totals[row].load().splat(lanes)
                        accumulator.value = total.muladd(offsets, accumulator.value)

        channels = range(0, vectors * lanes, lanes)
        with builder.loop(0, self._blocks) as block:
            here = stream + block * panels.block_bytes
            if panels.sub_block_size:
                factors = [panels.factors(here, channel, lanes) for channel in channels]
                slabs = panels.block_size // GGML_BLOCK
                with builder.loop(0, slabs) as number:
                    slab = here + panels.header_bytes + number * panels.slab_bytes
                    codes, own = slab + panels.slab_header_bytes, block * slabs + number
                    prefetch(slab)
                    for part, span in enumerate(panels.spans):
                        values, start = each_row(inputs.values, own), initial(own, part)
                        sums = self.microkernel.block_dot(builder, codes, values, start, span)
                        scaled = [
                            panels.sub_block_factors(whole, slab, part, channel)
                            for whole, channel in zip(factors, channels, strict=True)
                        ]
                        add(sums, scaled, own, part)
            else:
                values = each_row(inputs.values, block)
                sums = self._block_sums(builder, here, values, initial(block, 0), prefetch)
                add(sums, [panels.factors(here, channel, lanes) for channel in channels], block, 0)
        return accumulators

    def _block_sums(
        self,
        builder: KernelBuilder,
        block: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        prefetch: Callable[[Pointer], None],
    ) -> Accumulators:
        """Returns `initial` plus one block's dot products, which are taken 32 weights at a time."""
        panels, codes = self.panels, block + self.panels.header_bytes
        if panels.block_size == GGML_BLOCK:
            prefetch(block)
            return self.microkernel.block_dot(builder, codes, rows, initial)
        sums = [list(map(builder.variable, row)) for row in initial]
        zeros = [[builder.constant(start.type, 0) for start in row] for row in initial]
        with builder.loop(0, panels.block_size // GGML_BLOCK) as part:
            here = codes + part * panels.slab_bytes
            prefetch(here)
            inputs = [row + part * GGML_BLOCK for row in rows]
            dots = self.microkernel.block_dot(builder, here, inputs, zeros)
            for total, dot in zip(chain(*sums), chain(*dots), strict=True):
                total.value += dot
        return [[total.value for total in row] for row in sums]


def ggml_matmul(isa: Isa, x: View, weights: Tensor, epilogue: Epilogue) -> list[Kernel]:
    """Returns the kernels for x [row, depth]. The output is [row, channel]."""
    panels = panels_of(weights, isa)
    size = panels.input_block_size
    shape = x.shape[0], weights.static_shape[1] // size, size
    by_part = shape[0], len(panels.spans), shape[1]
    inputs = QuantizeBlocks(
        x.divided(1, *shape[1:]),
        View.scratch(panels.microkernel.input_type, shape),
        View.scratch(DType.FLOAT32, shape[:2]),
        View.scratch(DType.INT32, by_part),
        panels.weight_offset,
        View.scratch(DType.FLOAT32, by_part) if panels.offset_bytes else None,
    )
    return [inputs, GgmlMatmul(epilogue, inputs, panels)]
