"""Reads a blockwise quantized matrix in pieces, and interleaves channels into panels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ir.blockwise import CODE_BITS
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import unpack_bits
from roundel.ir.mapping import drop_pages

#: A multiple of every panel's width, and of the codes in a byte.
_CHANNELS_IN_A_PIECE = 256


class Piece(NamedTuple):
    #: Int8 [channel, depth].
    codes: Array
    #: [channel, block, 1]
    scales: Array
    #: Float32, in the shape of the scales.
    zero_points: Array | None


def pieces_of(weights: Tensor) -> Iterator[Piece]:
    """Yields a few channels at a time, so that the whole matrix is never unpacked."""
    assert weights.blocks and weights.data is not None
    (channels, depth), bits = weights.static_shape, CODE_BITS[weights.file_dtype]
    scales, zero_points = weights.blocks.scales, weights.blocks.zero_points
    for first in range(0, channels, _CHANNELS_IN_A_PIECE):
        count = min(_CHANNELS_IN_A_PIECE, channels - first)
        data = weights.data[first * depth * bits // 8 :][: ceil_div(count * depth * bits, 8)]
        codes = unpack_bits(data, bits, is_signed=True)[: count * depth].reshape(count, depth)
        rows = np.s_[first : first + count, :, np.newaxis]
        zeros = None if zero_points is None else zero_points[rows].astype(np.float32)
        yield Piece(codes, scales[rows], zeros)
        drop_pages(weights.data)


def in_panels(width: int, *parts: Array) -> Array:
    """Interleaves arrays [channel, block, entry] into the bytes of [panel, block, entry, channel].

    Within a block, each part's entries follow those of the one before. Channels are padded.
    """
    interleaved = []
    for part in parts:
        padded = np.pad(part, [(0, -len(part) % width), (0, 0), (0, 0)])
        panels = padded.reshape(-1, width, *part.shape[1:]).transpose(0, 2, 3, 1).copy()
        interleaved.append(panels.reshape(*panels.shape[:2], -1).view(np.uint8))
    return np.concatenate(interleaved, axis=2)
