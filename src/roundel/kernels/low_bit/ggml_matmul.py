"""Multiplies by GGML's `q4_0` and `q8_0` weights, for one row (decoding) or many (prefill).

The activations are quantized to int8 blocks. Each block's integer dot product is scaled by both
blocks' scales and added to a float accumulator. One row is bound by memory, so the weights are
prefetched far ahead. Many rows share each unpacked vector of weights.
"""

from dataclasses import dataclass

from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.ggml_activations import QuantizeBlocks
from roundel.kernels.low_bit.ggml_microkernels import GgmlMicrokernel
from roundel.kernels.low_bit.ggml_packing import SCALE_BYTES, GgmlPanels, panels_of
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, U8, U16, Index, Pointer, Variable, minimum
from roundel.lang.targets import Isa

_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class GgmlMatmul(Kernel):
    """The loop nest around a `GgmlMicrokernel`. Its rows are the panels of output channels."""

    inputs: QuantizeBlocks
    panels: GgmlPanels
    #: [row, channel]
    epilogue: Epilogue

    @property
    def microkernel(self) -> GgmlMicrokernel:
        return self.panels.microkernel

    @property
    def _panel_bytes(self) -> int:
        return require_static(self.inputs.values.shape[1]) * self.panels.block_bytes

    @property
    def rows(self) -> Dim:
        return ceil_div(require_static(self.epilogue.output.shape[1]), self.panels.width)

    def emit(self, builder: KernelBuilder) -> None:
        whole, rest = divmod(require_static(self.epilogue.output.shape[1]), self.panels.width)
        with builder.loop(builder.start, builder.stop) as panel:
            if not (whole and rest):
                self._panel(builder, panel, rest or self.panels.width)
                return
            with builder.when(builder.index(panel) < whole):
                self._panel(builder, panel, self.panels.width)
            with builder.otherwise():
                self._panel(builder, panel, rest)

    def _panel(self, builder: KernelBuilder, panel: Index, channels: int) -> None:
        lanes = builder.isa.lanes
        blocks = [
            ChannelBlock(n, min(lanes, channels - n), lanes) for n in range(0, channels, lanes)
        ]
        stream = builder.pointer(self.panels.stream).to(U8) + panel * self._panel_bytes
        lookahead = builder.variable(builder.index(self._panel_bytes))
        rows = builder.size(self.epilogue.output.shape[0])
        for first, count in builder.sweep(
            0, rows, self.microkernel.rows, self.microkernel.rows // 2
        ):
            accumulators = self._tile(builder, stream, lookahead, first, count, len(blocks))
            EpilogueWriter(builder, self.epilogue, [first, panel * self.panels.width]).write(
                [
                    OutputVector((row,), block, accumulator.value)
                    for row, sums in enumerate(accumulators)
                    for block, accumulator in zip(blocks, sums, strict=True)
                ]
            )

    def _tile(
        self,
        builder: KernelBuilder,
        stream: Pointer,
        lookahead: Variable,
        first: Index,
        rows: int,
        vectors: int,
    ) -> list[list[Variable]]:
        inputs, isa, lanes = self.inputs, builder.isa, builder.isa.lanes
        zeros = builder.constant(F32.of(lanes), 0)
        accumulators = [[builder.variable(zeros) for _ in range(vectors)] for _ in range(rows)]
        with builder.loop(0, require_static(inputs.values.shape[1])) as block:
            here = stream + block * self.panels.block_bytes
            if not builder.options.minimize_ram and rows < self.microkernel.rows:
                for line in range(0, self.panels.block_bytes, CACHE_LINE):
                    here.prefetch(_PREFETCH_BYTES + line)
            elif not builder.options.minimize_ram:
                for _ in range(self.microkernel.bits // 4):
                    stream.prefetch(lookahead.value)
                    lookahead.value = minimum(lookahead.value + CACHE_LINE, 2 * self._panel_bytes)

            def each_row(view: View) -> list[Pointer]:
                corner = builder.pointer(view, [first, block])
                return [corner + row * require_static(view.strides[0]) for row in range(rows)]

            initial = [
                [start.load().splat(lanes)] * vectors for start in each_row(inputs.corrections)
            ]
            codes = here + SCALE_BYTES * self.panels.width
            sums = self.microkernel.block_dot(builder, codes, each_row(inputs.values), initial)
            halves = [(here.to(U16) + n * lanes).load(lanes) for n in range(vectors)]
            weight_scales = list(map(isa.widen_half, halves))
            for row_accumulators, row_sums, place in zip(
                accumulators, sums, each_row(inputs.scales), strict=True
            ):
                scale = place.load()
                for accumulator, part, weight in zip(
                    row_accumulators, row_sums, weight_scales, strict=True
                ):
                    accumulator.value = part.to(F32).muladd(weight * scale, accumulator.value)
        return accumulators


def ggml_matmul(isa: Isa, x: View, weights: Tensor, epilogue: Epilogue) -> list[Kernel]:
    """Returns the kernels for x [row, depth]. The output is [row, channel]."""
    panels = panels_of(weights, isa)
    microkernel = panels.microkernel
    shape = x.shape[0], weights.static_shape[1] // GGML_BLOCK, GGML_BLOCK
    inputs = QuantizeBlocks(
        x.divided(1, *shape[1:]),
        View.scratch(microkernel.input_type, shape),
        View.scratch(DType.FLOAT32, shape[:2]),
        View.scratch(DType.INT32, shape[:2]),
        microkernel.weight_offset,
    )
    return [inputs, GgmlMatmul(inputs, panels, epilogue)]
