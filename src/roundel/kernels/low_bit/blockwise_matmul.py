"""Multiplies floats by blockwise quantized weights, which are dequantized a panel at a time.

One row uses each weight once, straight from its register. For more rows, the panel is first
dequantized into scratch that stays in the cache, and an ordinary register tile reads it there.
Either way the sums are those of the float layer, in the same order.

A panel is one stream of 32-bit words with a channel in each lane: for each block its scales, any
zero points, and then its codes. A block's last word is padded, so any block size will do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import mul, sub

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.blockwise import CODE_BITS
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import pack_bits
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.epilogue import Epilogue, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.blockwise_packing import in_panels, pieces_of
from roundel.kernels.low_bit.panel_matmul import PanelMatmul
from roundel.kernels.view import View, require_static
from roundel.lang import F32, Index, Value, Variable
from roundel.lang.targets import Target

_WORD_BITS = 32
#: The heights of the register tiles, the greatest first.
_TILE_ROWS = 6, 4, 2
_STEPS_UNROLLED = 4
_PREFETCH_WORDS = 1024


@dataclass(frozen=True)
class DequantizingMatmul(PanelMatmul):
    #: [row, depth]
    x: View
    stream: View
    bias: View | None
    #: Scratch for a dequantized panel: [depth, channel]. Without it, each row dequantizes anew.
    dequantized: View | None
    panel_width: int
    bits: int
    block_size: int
    has_zero_points: bool

    @property
    def width(self) -> int:
        return self.panel_width

    def emit_panel(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock]
    ) -> None:
        rows = builder.size(self.x.shape[0])
        if self.dequantized is None:
            self._row_by_row(builder, panel, blocks)
        elif isinstance(rows, int):
            self._in_tiles(builder, panel, blocks, self.dequantized)
        else:
            with builder.when(rows < 2):
                self._row_by_row(builder, panel, blocks)
            with builder.otherwise():
                self._in_tiles(builder, panel, blocks, self.dequantized)

    def _weights(
        self, builder: KernelBuilder, panel: Index, vectors: int
    ) -> Iterator[tuple[Index, list[Value]]]:
        """Yields, inside loops, each position along the depth with its dequantized weights."""
        depth, lanes = require_static(self.x.shape[1]), builder.isa.lanes
        per_word, header = _WORD_BITS // self.bits, 1 + self.has_zero_points
        block_words = self.width * (header + ceil_div(self.block_size, per_word))
        stream = builder.pointer(self.stream) + panel * (
            ceil_div(depth, self.block_size) * block_words
        )
        for start, length in builder.sweep(0, depth, self.block_size):
            block = stream + start // self.block_size * block_words
            scales, *zero_points = (
                [
                    (block + (part * self.width + n * lanes)).load(lanes).bitcast(F32)
                    for n in range(vectors)
                ]
                for part in range(header)
            )
            for offset, count in builder.sweep(0, length, per_word):
                here = block + (offset // per_word + header) * self.width
                words = [(here + n * lanes).load(lanes) for n in range(vectors)]
                if lanes > 1:
                    for n in range(vectors):
                        here.prefetch(4 * (_PREFETCH_WORDS + n * lanes))
                for field in range(count):
                    above = _WORD_BITS - self.bits * (field + 1)
                    codes = [
                        ((word << above) >> (_WORD_BITS - self.bits)).to(F32) for word in words
                    ]
                    for zeros in zero_points:
                        codes = list(map(sub, codes, zeros))
                    yield start + offset + field, list(map(mul, codes, scales))

    def _accumulators(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock], rows: int
    ) -> list[list[Variable]]:
        initial = [builder.constant(F32.of(builder.isa.lanes), 0)] * len(blocks)
        if self.bias:
            first = builder.pointer(self.bias, [panel * self.width])
            initial = [load_block(builder, self.bias, first + b.start, b) for b in blocks]
        return [list(map(builder.variable, initial)) for _ in range(rows)]

    def _row_by_row(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock]
    ) -> None:
        with builder.loop(0, builder.size(self.x.shape[0])) as row:
            accumulators = self._accumulators(builder, panel, blocks, 1)
            x = builder.pointer(self.x, [row])
            for position, weights in self._weights(builder, panel, len(blocks)):
                _accumulate(accumulators[0], (x + position).load(), weights)
            self.write_tile(builder, row, panel, blocks, accumulators)

    def _in_tiles(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock], scratch: View
    ) -> None:
        for position, weights in self._weights(builder, panel, len(blocks)):
            for block, vector in zip(blocks, weights, strict=True):
                builder.pointer(scratch, [position, block.start]).store(vector)
        depth, stride = require_static(self.x.shape[1]), require_static(self.x.strides[0])
        for first, rows in builder.sweep(0, builder.size(self.x.shape[0]), *_TILE_ROWS):
            accumulators = self._accumulators(builder, panel, blocks, rows)
            for start, count in builder.sweep(0, depth, _STEPS_UNROLLED):
                x, here = builder.pointer(self.x, [first, start]), builder.pointer(scratch, [start])
                for step in range(count):
                    weights = [(here + (step * self.width + b.start)).load(b.lanes) for b in blocks]
                    for row, sums in enumerate(accumulators):
                        _accumulate(sums, (x + (row * stride + step)).load(), weights)
            self.write_tile(builder, first, panel, blocks, accumulators)


def _accumulate(accumulators: Sequence[Variable], x: Value, weights: Sequence[Value]) -> None:
    broadcast = x.splat(weights[0].lanes)
    for accumulator, vector in zip(accumulators, weights, strict=True):
        accumulator.value = broadcast.muladd(vector, accumulator.value)


def dequantizing_matmul(
    target: Target, x: View, weights: Tensor, bias: View | None, epilogue: Epilogue
) -> Kernel:
    """Returns the kernel for x [row, depth]. The output is [row, channel]."""
    assert weights.blocks
    isa, bits, (channels, depth) = target.isa, CODE_BITS[weights.file_dtype], weights.static_shape
    size, has_zero_points = min(weights.blocks.size, depth), weights.blocks.zero_points is not None
    width = isa.lanes * (4 if isa.registers >= 32 else 2)
    count, words = ceil_div(depth, size), ceil_div(size * bits, _WORD_BITS)

    def pack() -> Iterator[Array]:
        for codes, scales, zero_points in pieces_of(weights):
            blocks = np.pad(codes, [(0, 0), (0, -depth % size)]).reshape(len(codes), count, size)
            padded = np.pad(blocks, [(0, 0), (0, 0), (0, words * _WORD_BITS // bits - size)])
            header = [part.astype(np.float32) for part in (scales, zero_points) if part is not None]
            yield in_panels(width, *header, pack_bits(padded, bits).view(np.int32))

    length = ceil_div(channels, width) * width * count * (1 + has_zero_points + words)
    in_tiles = x.shape[0] != 1 and not target.options.minimize_ram
    scratch = View.scratch(DType.FLOAT32, (depth, width)) if in_tiles else None
    stream = deferred(DType.INT32, length, pack)
    return DequantizingMatmul(
        epilogue, x, stream, bias, scratch, width, bits, size, has_zero_points
    )
