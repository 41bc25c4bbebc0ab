"""Packs a GGML or blockwise matrix into the panels that its microkernel reads, with no rounding.

A panel of channels is one stream. Each block has its scales, any offsets, and then a slab for every
32 weights. A slab has a byte for each of a K-quant's sub-scales and sub-offsets, and then codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.blockwise import CODE_BITS, Blocks
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import GGML_BLOCK, pack_bits
from roundel.ir.ggml_blocks import GGML_FORMATS, GgmlFormat
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.low_bit.blockwise_packing import in_panels, pieces_of
from roundel.kernels.low_bit.ggml_microkernels import GGML_MICROKERNELS, GgmlMicrokernel
from roundel.kernels.view import View
from roundel.lang import F32, I8, I32, U16, Index, Pointer, Value
from roundel.lang.targets import Isa

_WEIGHTS_IN_A_PIECE = 1 << 20

#: Float32 scales and any offsets, with a channel in each lane.
LoadedFactors = tuple[Value, Value | None]


@dataclass(frozen=True)
class GgmlPanels:
    microkernel: GgmlMicrokernel
    stream: View
    #: The stored weight minus its value.
    weight_offset: int
    #: The weights in a block, which is a multiple of the 32 that the microkernel takes.
    block_size: int = GGML_BLOCK
    #: The bytes of a scale: 2 for float16, and 4 for float32.
    scale_bytes: int = 2
    #: The same for the offset that is added to a block's weights, or 0 if there is none.
    offset_bytes: int = 0
    #: The weights that share a sub-scale, or 0 if there are none.
    sub_block_size: int = 0

    @property
    def width(self) -> int:
        return self.microkernel.width

    @property
    def spans(self) -> list[range]:
        """The parts of a slab that have their own scales."""
        size = self.sub_block_size or GGML_BLOCK
        return [range(first, first + size) for first in range(0, GGML_BLOCK, size)]

    @property
    def input_block_size(self) -> int:
        """The inputs that share a scale."""
        return GGML_BLOCK if self.sub_block_size else self.block_size

    @property
    def code_bytes(self) -> int:
        """The bytes of one channel's codes in a slab."""
        return GGML_BLOCK * self.microkernel.bits // 8

    @property
    def header_bytes(self) -> int:
        """The bytes before a block's slabs."""
        return self.width * (self.scale_bytes + self.offset_bytes)

    @property
    def slab_header_bytes(self) -> int:
        """The bytes before a slab's codes."""
        kinds = 2 if self.offset_bytes else 1
        return self.width * len(self.spans) * kinds if self.sub_block_size else 0

    @property
    def slab_bytes(self) -> int:
        return self.slab_header_bytes + self.width * self.code_bytes

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.slab_bytes * (self.block_size // GGML_BLOCK)

    def factors(self, block: Pointer, channel: Index, lanes: int) -> LoadedFactors:
        """Loads a block's scales and offsets, from one of the panel's channels on."""

        def load(first: Pointer, size: int) -> Value:
            stored = (first.to(U16 if size == 2 else F32) + channel).load(lanes)
            return self.microkernel.isa.widen_half(stored) if size == 2 else stored

        offsets = block + self.width * self.scale_bytes
        return load(block, self.scale_bytes), (
            load(offsets, self.offset_bytes) if self.offset_bytes else None
        )

    def sub_block_factors(
        self, factors: LoadedFactors, slab: Pointer, part: int, channel: Index
    ) -> LoadedFactors:
        """Multiplies a block's factors by those of a slab's part, if it has any. That is exact."""
        if not self.sub_block_size:
            return factors
        scales, offsets = factors

        def load(entry: int) -> Value:
            return (slab.to(I8) + entry * self.width + channel).load(scales.lanes).to(I32).to(F32)

        return scales * load(part), (
            None if offsets is None else offsets * load(len(self.spans) + part)
        )


_packed: WeakKeyDictionary[Tensor, dict[Isa, GgmlPanels]] = WeakKeyDictionary()


def panels_of(weights: Tensor, isa: Isa) -> GgmlPanels:
    """Returns the packed matrix, which all the nodes that read it share."""
    by_target = _packed.setdefault(weights, {})
    if isa not in by_target:
        blocks = weights.blocks
        by_target[isa] = (
            _blockwise_panels(weights, blocks, isa) if blocks else _ggml_panels(weights, isa)
        )
    return by_target[isa]


def _ggml_panels(weights: Tensor, isa: Isa) -> GgmlPanels:
    format, (channels, depth) = GGML_FORMATS[weights.file_dtype], weights.static_shape
    microkernel = GGML_MICROKERNELS.choose(isa, format.bits, format.levels)
    panels = GgmlPanels(
        microkernel,
        View.scratch(DType.UINT16, ()),
        0 if format.has_offsets else microkernel.weight_offset,
        format.block_size,
        offset_bytes=2 if format.has_offsets else 0,
        sub_block_size=format.sub_block_size,
    )
    stored = weights.stored_rows.reshape(channels, depth // format.block_size, -1)

    def pack() -> Iterator[Array]:
        step = panels.width * ceil_div(_WEIGHTS_IN_A_PIECE, panels.width * depth)
        for first in range(0, channels, step):
            yield _packed_piece(stored[first : first + step], format, panels)
            drop_pages(stored)

    size = ceil_div(channels, panels.width) * stored.shape[1] * panels.block_bytes
    return replace(panels, stream=deferred(DType.UINT16, size // 2, pack))


def _packed_piece(stored: Array, format: GgmlFormat, panels: GgmlPanels) -> Array:
    """Packs a few panels from the file's [channel, block, byte]."""
    microkernel, channels = panels.microkernel, len(stored)
    if format.block_size == GGML_BLOCK and not microkernel.planes[1]:
        # These formats have the microkernel's order already.
        halves, codes = np.split(stored, [-panels.code_bytes], axis=2)
        return in_panels(panels.width, halves.copy().view(np.uint16), _as_runs(codes, microkernel))

    def by_channel(entries: Array, count: int) -> Array:
        return np.ascontiguousarray(entries.T).reshape(channels, -1, count)

    by_byte = stored.reshape(-1, stored.shape[2]).T.copy()
    factors = format.factors(by_byte)
    header = [by_channel(part, 1) for part in factors[:2] if part is not None]
    small = [by_channel(part, len(panels.spans)) for part in factors[2:] if part is not None]
    codes = by_channel(_in_planes(format.codes(by_byte), microkernel), panels.code_bytes)
    slabs = in_panels(panels.width, *small, _as_runs(codes, microkernel))
    by_block = slabs.reshape(len(slabs), stored.shape[1], -1)
    return np.concatenate([in_panels(panels.width, *header), by_block], axis=2)


def _in_planes(codes: Array, microkernel: GgmlMicrokernel) -> Array:
    """Packs unsigned codes [weight, block] into the bytes of each slab's planes: [byte, block]."""
    planes = []
    for bits in filter(None, microkernel.planes):
        fields = codes.reshape(len(codes) // GGML_BLOCK, 8 // bits, -1, codes.shape[1])
        places = np.uint8(1) << np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, 1, 1)
        planes.append(np.bitwise_or.reduce((fields & np.uint8(2**bits - 1)) * places, axis=1))
        codes = codes >> bits
    return np.concatenate(planes, axis=1).reshape(-1, codes.shape[1])


def _as_runs(codes: Array, microkernel: GgmlMicrokernel) -> Array:
    flipped = codes ^ np.uint8(microkernel.weight_offset if microkernel.bits == 8 else 0)
    return np.ascontiguousarray(flipped).view(f"u{microkernel.run}")


def _blockwise_panels(weights: Tensor, blocks: Blocks, isa: Isa) -> GgmlPanels:
    bits, (channels, depth) = CODE_BITS[weights.file_dtype], weights.static_shape
    microkernel = GGML_MICROKERNELS.choose(isa, bits)
    panels = GgmlPanels(
        microkernel,
        View.scratch(DType.UINT32, ()),
        microkernel.weight_offset,
        blocks.size,
        scale_bytes=blocks.scales.itemsize,
        offset_bytes=0 if blocks.zero_points is None else 4,
    )

    # If `pack` held the tensor itself, its entry in `_packed` would keep it alive for ever.
    source = replace(weights)

    def pack() -> Iterator[Array]:
        for codes, scales, zero_points in pieces_of(source):
            stored = codes + np.int8(microkernel.weight_offset) if bits < 8 else codes
            # The weights that share a byte lie evenly spaced among the 32.
            by_byte = stored.reshape(-1, 8 // bits, panels.code_bytes).transpose(0, 2, 1)
            packed = pack_bits(by_byte, bits).reshape(*scales.shape[:2], -1)
            offsets = [] if zero_points is None else [-zero_points * scales]
            yield in_panels(panels.width, scales, *offsets, _as_runs(packed, microkernel))

    size = ceil_div(channels, panels.width) * (depth // blocks.size) * panels.block_bytes
    return replace(panels, stream=deferred(DType.UINT32, size // 4, pack))
