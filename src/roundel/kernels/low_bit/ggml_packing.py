"""Packs a GGML matrix into the panels that its microkernel reads, and gathers rows back out.

A panel of channels is one stream: for each block its scales, any offsets, and then its codes.
Blockwise weights are rearranged into the same form. A language model often ties its embedding to
its output layer, and gathering from the packed form keeps a GGML matrix in memory only once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.blockwise import CODE_BITS, Blocks
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import GGML_BLOCK, pack_bits
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.blockwise_packing import in_panels, pieces_of
from roundel.kernels.low_bit.ggml_microkernels import GGML_MICROKERNELS, GgmlMicrokernel
from roundel.kernels.view import View, require_static
from roundel.lang import INDEX, U8, U16
from roundel.lang.targets import Isa

SCALE_BYTES = 2
_PANELS_IN_A_PIECE = 64


@dataclass(frozen=True)
class GgmlPanels:
    microkernel: GgmlMicrokernel
    stream: View
    #: The weights in a block, which is a multiple of the 32 that the microkernel takes.
    block_size: int = GGML_BLOCK
    #: Whether the scales are float16, and not float32.
    has_half_scales: bool = True
    #: Whether float32 offsets follow the scales. Each is the block's -zero_point * scale.
    has_offsets: bool = False

    @property
    def width(self) -> int:
        return self.microkernel.vectors * self.microkernel.isa.lanes

    @property
    def code_bytes(self) -> int:
        """The bytes of one channel's codes for 32 weights."""
        return GGML_BLOCK * self.microkernel.bits // 8

    @property
    def header_bytes(self) -> int:
        """The bytes before a block's codes."""
        return self.width * ((SCALE_BYTES if self.has_half_scales else 4) + 4 * self.has_offsets)

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.width * self.block_size * self.microkernel.bits // 8


_packed: WeakKeyDictionary[Tensor, dict[Isa, GgmlPanels]] = WeakKeyDictionary()


def panels_of(weights: Tensor, isa: Isa) -> GgmlPanels:
    """Returns the packed matrix, which all the nodes that read it share."""
    by_target = _packed.setdefault(weights, {})
    if isa not in by_target and weights.blocks:
        by_target[isa] = _blockwise_panels(weights, weights.blocks, isa)
    elif isa not in by_target:
        microkernel = GGML_MICROKERNELS.choose(
            isa, 4 if weights.block_type is DType.GGML_Q4_0 else 8
        )
        (channels, depth), width = weights.static_shape, microkernel.vectors * isa.lanes
        row = depth // GGML_BLOCK, SCALE_BYTES + GGML_BLOCK * microkernel.bits // 8
        stored = weights.stored_rows.reshape(channels, *row)
        halfwords = (channels + -channels % width) * prod(row) // 2
        stream = deferred(
            DType.UINT16, halfwords, partial(_pack_pieces, stored, microkernel, width)
        )
        by_target[isa] = GgmlPanels(microkernel, stream)
    return by_target[isa]


def _flipped_bit(microkernel: GgmlMicrokernel) -> int:
    return microkernel.weight_offset & 0x80


def _pack_pieces(stored: Array, microkernel: GgmlMicrokernel, width: int) -> Iterator[Array]:
    """Yields a few panels at a time, from the file's [channel, block, byte]."""
    for first in range(0, len(stored), width * _PANELS_IN_A_PIECE):
        piece = stored[first : first + width * _PANELS_IN_A_PIECE]
        scales, codes = piece[..., :SCALE_BYTES].copy().view(np.uint16), piece[..., SCALE_BYTES:]
        yield in_panels(width, scales, _as_runs(codes, microkernel))
        drop_pages(stored)


def _as_runs(codes: Array, microkernel: GgmlMicrokernel) -> Array:
    flipped = codes ^ np.uint8(_flipped_bit(microkernel))
    return np.ascontiguousarray(flipped).view(f"u{microkernel.run}")


def _blockwise_panels(weights: Tensor, blocks: Blocks, isa: Isa) -> GgmlPanels:
    bits, (channels, depth) = CODE_BITS[weights.file_dtype], weights.static_shape
    microkernel = GGML_MICROKERNELS.choose(isa, bits)
    has_half_scales, has_offsets = blocks.scales.dtype == np.float16, blocks.zero_points is not None
    panels = GgmlPanels(
        microkernel, View.scratch(DType.UINT32, ()), blocks.size, has_half_scales, has_offsets
    )

    def pack() -> Iterator[Array]:
        for codes, scales, zero_points in pieces_of(weights):
            stored = codes + np.int8(microkernel.weight_offset) if bits < 8 else codes
            # The weights that share a byte lie evenly spaced among the 32.
            by_byte = stored.reshape(-1, 8 // bits, panels.code_bytes).transpose(0, 2, 1)
            packed = pack_bits(by_byte, bits).reshape(*scales.shape[:2], -1)
            offsets = [] if zero_points is None else [-zero_points * scales]
            yield in_panels(panels.width, scales, *offsets, _as_runs(packed, microkernel))

    size = ceil_div(channels, panels.width) * (depth // blocks.size) * panels.block_bytes
    return replace(panels, stream=deferred(DType.UINT32, size // 4, pack))


@dataclass(frozen=True)
class GatherPackedRows(Kernel):
    """Gathers rows of a packed matrix, and writes them in the file's block format."""

    panels: GgmlPanels
    indices: View
    #: [pick, block, halfword]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        panels, blocks = self.panels, require_static(self.output.shape[1])
        width, run = panels.width, panels.microkernel.run
        stream = builder.pointer(panels.stream).to(U8)
        with builder.loop(builder.start, builder.stop) as pick, builder.loop(0, blocks) as block:
            channel = builder.pointer(self.indices, [pick]).load().to(INDEX)
            here = stream + (channel // width * blocks + block) * panels.block_bytes
            lane, written = channel % width, builder.pointer(self.output, [pick, block])
            written.store((here.to(U16) + lane).load())
            with builder.loop(0, panels.code_bytes, run) as first:
                codes = here + SCALE_BYTES * width + first * width + lane * run
                for byte in range(run):
                    code = (codes + byte).load() ^ _flipped_bit(panels.microkernel)
                    (written.to(U8) + SCALE_BYTES + first + byte).store(code)
