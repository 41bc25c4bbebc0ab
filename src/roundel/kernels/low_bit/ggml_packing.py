"""A matrix of GGML blocks in the form that its products read, and single rows back out of that.

A panel of channels is one stream: for each block its float16 scales, and then its codes. A language
model's embedding is often its head too, and this way it is in memory once.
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
    steps: GgmlMicrokernel
    stream: View

    @property
    def width(self) -> int:
        return self.steps.vectors * self.steps.isa.lanes

    @property
    def code_bytes(self) -> int:
        """Of one channel in one block."""
        return GGML_BLOCK * self.steps.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.width * (SCALE_BYTES + self.code_bytes)


_packed: WeakKeyDictionary[Tensor, dict[Isa, GgmlPanels]] = WeakKeyDictionary()


def panels_of(weights: Tensor, isa: Isa) -> GgmlPanels:
    """The same for all the nodes that read the matrix."""
    known = _packed.setdefault(weights, {})
    if isa not in known:
        steps = GGML_MICROKERNELS.choose(isa, 4 if weights.block_type is DType.GGML_Q4_0 else 8)
        (channels, depth), width = weights.static_shape, steps.vectors * isa.lanes
        row = depth // GGML_BLOCK, SCALE_BYTES + GGML_BLOCK * steps.bits // 8
        stored = weights.stored_rows.reshape(channels, *row)
        halfwords = (channels + -channels % width) * prod(row) // 2
        stream = deferred(DType.UINT16, halfwords, partial(_pieces, stored, steps, width))
        known[isa] = GgmlPanels(steps, stream)
    return known[isa]


def _flipped_bit(steps: GgmlMicrokernel) -> int:
    return steps.weight_offset & 0x80


def _pieces(stored: Array, steps: GgmlMicrokernel, width: int) -> Iterator[Array]:
    """From the file's [channel, block, byte]."""
    for first in range(0, len(stored), width * _PANELS_IN_A_PIECE):
        piece = stored[first : first + width * _PANELS_IN_A_PIECE]
        piece = np.pad(piece, [(0, -len(piece) % width), (0, 0), (0, 0)])
        drop_pages(stored)
        panels = piece.reshape(-1, width, *piece.shape[1:])
        scales = panels[..., :SCALE_BYTES].view(np.uint16).transpose(0, 2, 3, 1)
        codes = panels[..., SCALE_BYTES:] ^ np.uint8(_flipped_bit(steps))
        runs = codes.view(f"u{steps.run}").transpose(0, 2, 3, 1)
        parts = (part.copy().reshape(*part.shape[:2], -1).view(np.uint8) for part in (scales, runs))
        yield np.concatenate(list(parts), axis=2)


@dataclass(frozen=True)
class GatherPackedRows(Kernel):
    """Writes the numbered channels as the file has them."""

    panels: GgmlPanels
    numbers: View
    #: [pick, block, halfword]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        panels, blocks = self.panels, require_static(self.output.shape[1])
        width, run = panels.width, panels.steps.run
        stream = builder.pointer(panels.stream).to(U8)
        with builder.loop(builder.start, builder.stop) as pick, builder.loop(0, blocks) as block:
            number = builder.pointer(self.numbers, [pick]).load().to(INDEX)
            here = stream + (number // width * blocks + block) * panels.block_bytes
            lane, written = number % width, builder.pointer(self.output, [pick, block])
            written.store((here.to(U16) + lane).load())
            with builder.loop(0, panels.code_bytes, run) as first:
                codes = here + SCALE_BYTES * width + first * width + lane * run
                for byte in range(run):
                    code = (codes + byte).load() ^ _flipped_bit(panels.steps)
                    (written.to(U8) + SCALE_BYTES + first + byte).store(code)
