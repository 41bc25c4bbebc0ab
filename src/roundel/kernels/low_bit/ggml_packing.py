"""Packs a GGML matrix into the panels that its microkernel reads, and gathers rows back out.

A panel of channels is one stream: for each block its float16 scales, and then its codes. A language
model often ties its embedding to its output layer, and gathering from the packed form keeps that
matrix in memory only once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.encodings import GGML_BLOCK
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.kernel import Kernel, KernelBuilder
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

    @property
    def width(self) -> int:
        return self.microkernel.vectors * self.microkernel.isa.lanes

    @property
    def code_bytes(self) -> int:
        """The bytes of one channel's codes in one block."""
        return GGML_BLOCK * self.microkernel.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.width * (SCALE_BYTES + self.code_bytes)


_packed: WeakKeyDictionary[Tensor, dict[Isa, GgmlPanels]] = WeakKeyDictionary()


def panels_of(weights: Tensor, isa: Isa) -> GgmlPanels:
    """Returns the packed matrix, which all the nodes that read it share."""
    by_target = _packed.setdefault(weights, {})
    if isa not in by_target:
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
        piece = np.pad(piece, [(0, -len(piece) % width), (0, 0), (0, 0)])
        drop_pages(stored)
        panels = piece.reshape(-1, width, *piece.shape[1:])
        scales = panels[..., :SCALE_BYTES].view(np.uint16).transpose(0, 2, 3, 1)
        codes = panels[..., SCALE_BYTES:] ^ np.uint8(_flipped_bit(microkernel))
        runs = codes.view(f"u{microkernel.run}").transpose(0, 2, 3, 1)
        parts = (part.copy().reshape(*part.shape[:2], -1).view(np.uint8) for part in (scales, runs))
        yield np.concatenate(list(parts), axis=2)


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
