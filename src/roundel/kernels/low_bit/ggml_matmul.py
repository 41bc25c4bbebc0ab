"""Multiplies by `q4_0`, `q8_0` or blockwise weights, for one row (decoding) or many (prefill).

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
from roundel.kernels.low_bit.ggml_packing import GgmlPanels, panels_of
from roundel.kernels.low_bit.panel_matmul import PanelMatmul
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, U8, U16, Index, Pointer, Value, Variable, minimum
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
    def _panel_bytes(self) -> int:
        return require_static(self.inputs.values.shape[1]) * self.panels.block_bytes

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
                size = panels.header_bytes + panels.width * panels.code_bytes
                for line in range(0, size, CACHE_LINE):
                    here.prefetch(_PREFETCH_BYTES + line)
                return
            for _ in range(ceil_div(self.microkernel.bits, 4)):
                stream.prefetch(lookahead.value)
                lookahead.value = minimum(lookahead.value + CACHE_LINE, 2 * self._panel_bytes)

        with builder.loop(0, require_static(inputs.values.shape[1])) as block:
            here = stream + block * panels.block_bytes

            def each_row(view: View) -> list[Pointer]:
                corner = builder.pointer(view, [first, block])
                return [corner + row * require_static(view.strides[0]) for row in range(rows)]

            def each_vector(place: Pointer) -> list[Value]:
                return [(place + n * lanes).load(lanes) for n in range(vectors)]

            initial = [
                [start.load().splat(lanes)] * vectors for start in each_row(inputs.corrections)
            ]
            sums = self._block_sums(builder, here, each_row(inputs.values), initial, prefetch)
            if panels.has_half_scales:
                weight_scales = list(map(builder.isa.widen_half, each_vector(here.to(U16))))
            else:
                weight_scales = each_vector(here.to(F32))
            for row_accumulators, row_sums, place in zip(
                accumulators, sums, each_row(inputs.scales), strict=True
            ):
                scale = place.load()
                for accumulator, part, weight in zip(
                    row_accumulators, row_sums, weight_scales, strict=True
                ):
                    accumulator.value = part.to(F32).muladd(weight * scale, accumulator.value)
            if inputs.totals:
                offsets = each_vector((here + panels.header_bytes).to(F32) + (-panels.width))
                for row_accumulators, place in zip(
                    accumulators, each_row(inputs.totals), strict=True
                ):
                    total = place.load().splat(lanes)
                    for accumulator, offset in zip(row_accumulators, offsets, strict=True):
                        accumulator.value = total.muladd(offset, accumulator.value)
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
            here = codes + part * (panels.width * panels.code_bytes)
            prefetch(here)
            inputs = [row + part * GGML_BLOCK for row in rows]
            dots = self.microkernel.block_dot(builder, here, inputs, zeros)
            for total, dot in zip(chain(*sums), chain(*dots), strict=True):
                total.value += dot
        return [[total.value for total in row] for row in sums]


def ggml_matmul(isa: Isa, x: View, weights: Tensor, epilogue: Epilogue) -> list[Kernel]:
    """Returns the kernels for x [row, depth]. The output is [row, channel]."""
    panels = panels_of(weights, isa)
    microkernel = panels.microkernel
    shape = x.shape[0], weights.static_shape[1] // panels.block_size, panels.block_size
    inputs = QuantizeBlocks(
        x.divided(1, *shape[1:]),
        View.scratch(microkernel.input_type, shape),
        View.scratch(DType.FLOAT32, shape[:2]),
        View.scratch(DType.INT32, shape[:2]),
        microkernel.weight_offset,
        View.scratch(DType.FLOAT32, shape[:2]) if panels.has_offsets else None,
    )
    return [inputs, GgmlMatmul(epilogue, inputs, panels)]
