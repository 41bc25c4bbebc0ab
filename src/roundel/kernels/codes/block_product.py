"""Matrix products with GGML's `q4_0` and `q8_0` weights, for one row or many.

A panel of channels is one stream: for each block its float16 scales, and then its codes. One row
waits on memory, so the stream is fetched far ahead. Many rows share each unpacked vector.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.encodings import GGML_BLOCK
from roundel.ir.mapping import drop_pages
from roundel.kernels.codes.block_inputs import QuantizeBlocks
from roundel.kernels.codes.block_steps import BlockSteps, steps_for
from roundel.kernels.codes.lane_steps import lane_steps_for
from roundel.kernels.deferred import deferred
from roundel.kernels.epilogue import Epilogue, Piece, Writer
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import CACHE_LINE, View, static
from roundel.lang import F32, U8, U16, Index, Pointer, Variable, minimum
from roundel.lang.targets import Target
from roundel.lang.targets.product import Block

_SCALE_BYTES = 2
_PREFETCH_BYTES = 4096
_PANELS_IN_A_PIECE = 64


@dataclass(frozen=True)
class BlockProduct(Kernel):
    """Its rows are the panels."""

    inputs: QuantizeBlocks
    steps: BlockSteps
    weights: View
    #: [row, channel]
    epilogue: Epilogue

    @property
    def _width(self) -> int:
        return self.steps.vectors * self.steps.target.lanes

    @property
    def _block_bytes(self) -> int:
        return self._width * (_SCALE_BYTES + GGML_BLOCK * self.steps.bits // 8)

    @property
    def _panel_bytes(self) -> int:
        return static(self.inputs.steps.shape[1]) * self._block_bytes

    @property
    def rows(self) -> Dim:
        return -(-static(self.epilogue.output.shape[1]) // self._width)

    def emit(self, frame: Frame) -> None:
        whole, rest = divmod(static(self.epilogue.output.shape[1]), self._width)
        with frame.loop(frame.start, frame.stop) as panel:
            if not (whole and rest):
                self._panel(frame, panel, rest or self._width)
                return
            with frame.when(frame.index(panel) < whole):
                self._panel(frame, panel, self._width)
            with frame.otherwise():
                self._panel(frame, panel, rest)

    def _panel(self, frame: Frame, panel: Index, channels: int) -> None:
        lanes = frame.target.lanes
        blocks = [Block(n, min(lanes, channels - n), lanes) for n in range(0, channels, lanes)]
        stream = frame.pointer(self.weights).to(U8) + panel * self._panel_bytes
        lookahead = frame.variable(frame.index(self._panel_bytes))
        rows = frame.size(self.epilogue.output.shape[0])
        for first, count in frame.sweep(0, rows, self.steps.rows, self.steps.rows // 2):
            totals = self._tile(frame, stream, lookahead, first, count, len(blocks))
            Writer(frame, self.epilogue, [first, panel * self._width]).write(
                [
                    Piece((row,), block, total.value)
                    for row, sums in enumerate(totals)
                    for block, total in zip(blocks, sums, strict=True)
                ]
            )

    def _tile(
        self,
        frame: Frame,
        stream: Pointer,
        lookahead: Variable,
        first: Index,
        rows: int,
        vectors: int,
    ) -> list[list[Variable]]:
        inputs, target, lanes = self.inputs, frame.target, frame.target.lanes
        zeros = frame.constant(F32.of(lanes), 0)
        totals = [[frame.variable(zeros) for _ in range(vectors)] for _ in range(rows)]
        with frame.loop(0, static(inputs.steps.shape[1])) as block:
            here = stream + block * self._block_bytes
            if not target.frugal and rows < self.steps.rows:
                for line in range(0, self._block_bytes, CACHE_LINE):
                    here.prefetch(_PREFETCH_BYTES + line)
            elif not target.frugal:
                for _ in range(self.steps.bits // 4):
                    stream.prefetch(lookahead.value)
                    lookahead.value = minimum(lookahead.value + CACHE_LINE, 2 * self._panel_bytes)

            def each_row(view: View) -> list[Pointer]:
                corner = frame.pointer(view, [first, block])
                return [corner + row * static(view.strides[0]) for row in range(rows)]

            starts = [[start.load().splat(lanes)] * vectors for start in each_row(inputs.starts)]
            codes = here + _SCALE_BYTES * self._width
            sums = self.steps.sums(frame, codes, each_row(inputs.steps), starts)
            halves = [(here.to(U16) + n * lanes).load(lanes) for n in range(vectors)]
            weight_scales = list(map(target.widen_half, halves))
            for row_totals, row_sums, place in zip(
                totals, sums, each_row(inputs.scales), strict=True
            ):
                scale = place.load()
                for total, part, weight in zip(row_totals, row_sums, weight_scales, strict=True):
                    total.value = part.to(F32).muladd(weight * scale, total.value)
        return totals


def block_product(target: Target, x: View, weights: Tensor, epilogue: Epilogue) -> list[Kernel]:
    """x is [row, depth], and the epilogue [row, channel]."""
    assert weights.data is not None and weights.block_type
    channels, depth = weights.static_shape
    choose = lane_steps_for if target.multiplies_by_lane else steps_for
    steps = choose(target, 4 if weights.block_type is DType.GGML_Q4_0 else 8)
    shape = x.shape[0], depth // GGML_BLOCK, GGML_BLOCK
    inputs = QuantizeBlocks(
        x.divided(1, *shape[1:]),
        View.scratch(steps.input_type, shape),
        View.scratch(DType.FLOAT32, shape[:2]),
        View.scratch(DType.INT32, shape[:2]),
        steps.weight_offset,
    )
    stored, width = (
        weights.stored_rows.reshape(channels, shape[1], -1),
        steps.vectors * target.lanes,
    )
    halfwords = (channels + -channels % width) * stored[0].size // 2
    packed = deferred(DType.UINT16, halfwords, partial(_panels, stored, steps, width))
    return [inputs, BlockProduct(inputs, steps, packed, epilogue)]


def _panels(stored: Array, steps: BlockSteps, width: int) -> Iterator[Array]:
    """From the file's [channel, block, byte]."""
    for first in range(0, len(stored), width * _PANELS_IN_A_PIECE):
        piece = stored[first : first + width * _PANELS_IN_A_PIECE]
        piece = np.pad(piece, [(0, -len(piece) % width), (0, 0), (0, 0)])
        drop_pages(stored)
        panels = piece.reshape(-1, width, *piece.shape[1:])
        scales = panels[..., :_SCALE_BYTES].view(np.uint16).transpose(0, 2, 3, 1)
        codes = panels[..., _SCALE_BYTES:] ^ np.uint8(steps.weight_offset & 0x80)
        runs = codes.view(f"u{steps.run}").transpose(0, 2, 3, 1)
        parts = (part.copy().reshape(*part.shape[:2], -1).view(np.uint8) for part in (scales, runs))
        yield np.concatenate(list(parts), axis=2)
