"""Defines GGML's block formats in one table, and unpacks their bytes.

In each, a weight is `scale * sub_scale * level(code) + offset * sub_offset`. A block has the two
float16 numbers. The K-quants divide a block of 256 into sub-blocks, which have the two small
integers. The arrays here are [entry, block], so that NumPy's inner loops are long.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel.ir.dtypes import Array, DType

#: The unevenly spaced values that the codes of IQ4_NL and IQ4_XS stand for.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BYTES_AT_ONCE = 1 << 18


class Factors(NamedTuple):
    """What the codes of some blocks are multiplied by, and what is added to them."""

    #: Float16 [1, block].
    scales: Array
    offsets: Array | None = None
    #: Int8 [sub-block, block].
    sub_scales: Array | None = None
    sub_offsets: Array | None = None


class GgmlFormat(NamedTuple):
    bits: int
    #: These two take the bytes [byte, block]. The codes are unsigned: [weight, block].
    codes: Callable[[Array], Array]
    factors: Callable[[Array], Factors]
    block_size: int = 32
    #: The weights that share a sub-scale, or 0 if there are none.
    sub_block_size: int = 0
    has_offsets: bool = False
    #: The value of each code. Without them, codes count from 0 if there are offsets, and otherwise
    #: from -2**(bits - 1).
    levels: tuple[int, ...] = ()

    def real(self, blocks: Array) -> Array:
        """Dequantizes the bytes [block, byte] to float32 [block, weight]."""
        real = np.empty((len(blocks), self.block_size), np.float32)
        step = _BYTES_AT_ONCE // blocks.shape[1]
        # Damaged scales may be infinite.
        with np.errstate(invalid="ignore"):
            for first in range(0, len(blocks), step):
                real[first : first + step] = self._real(blocks[first : first + step].T.copy()).T
        return real

    def _real(self, stored: Array) -> Array:
        def product(half: Array, small: Array | None) -> Array:
            whole = half.astype(np.float32) * (1 if small is None else small)
            return whole[:, np.newaxis]

        codes, factors = self.codes(stored), self.factors(stored)
        if self.levels:
            values = np.array(self.levels, np.float32)[codes]
        else:
            values = codes - np.float32(0 if self.has_offsets else 2 ** (self.bits - 1))
        grouped = values.reshape(-1, self.sub_block_size or self.block_size, stored.shape[1])
        grouped *= product(factors.scales, factors.sub_scales)
        if factors.offsets is not None:
            grouped += product(factors.offsets, factors.sub_offsets)
        return np.asarray(grouped).reshape(codes.shape)


def _fields(stored: Array, bits: int, apart: int) -> Array:
    """Splits bytes into their fields. Those of one byte end up `apart` entries from each other."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, 1, 1)
    fields = stored.reshape(-1, 1, apart, stored.shape[1]) >> shifts & np.uint8(2**bits - 1)
    return np.asarray(fields).reshape(-1, stored.shape[1])


def _half(stored: Array, first: int) -> Array:
    bits = stored[first] | stored[first + 1].astype(np.uint16) << 8
    return np.asarray(bits).view(np.float16)[np.newaxis]


def _scale(stored: Array) -> Factors:
    return Factors(_half(stored, 0))


def _scale_and_offset(stored: Array) -> Factors:
    return Factors(_half(stored, 0), _half(stored, 2))


def _last_bytes(stored: Array) -> Array:
    return np.asarray(stored[-32:] ^ np.uint8(0x80))


def _last_nibbles(stored: Array) -> Array:
    return _fields(stored[-16:], 4, 16)


def _last_five_bits(stored: Array) -> Array:
    return np.asarray(_last_nibbles(stored) | _fields(stored[-20:-16], 1, 1) << 4)


def _q2_k_factors(stored: Array) -> Factors:
    both = stored[:16]
    small = ((both & 15).view(np.int8), (both >> 4).view(np.int8))
    return Factors(_half(stored, 80), -_half(stored, 82), *small)


def _q3_k_factors(stored: Array) -> Factors:
    small = _fields(stored[96:104], 4, 8) | _fields(stored[104:108], 2, 4) << 4
    return Factors(_half(stored, 108), sub_scales=small.view(np.int8) - 32)


def _q4_k_factors(stored: Array) -> Factors:
    """Twelve bytes hold sixteen numbers of six bits. The later ones use the others' spare bits."""
    first, spare = stored[4:12] & 63, stored[4:12] >> 6
    later = _fields(stored[12:16], 4, 4) | spare << 4
    small = np.concatenate([first[:4], later[:4], first[4:], later[4:]]).view(np.int8)
    return Factors(_half(stored, 0), -_half(stored, 2), small[:8], small[8:])


def _q6_k_factors(stored: Array) -> Factors:
    return Factors(_half(stored, 208), sub_scales=stored[192:208].view(np.int8))


def _iq4_xs_factors(stored: Array) -> Factors:
    small = _fields(stored[4:8], 4, 1) | _fields(stored[2:4], 2, 1) << 4
    return Factors(_half(stored, 0), sub_scales=small.view(np.int8) - 32)


GGML_FORMATS = {
    DType.GGML_Q4_0: GgmlFormat(4, _last_nibbles, _scale),
    DType.GGML_Q4_1: GgmlFormat(4, _last_nibbles, _scale_and_offset, has_offsets=True),
    DType.GGML_Q5_0: GgmlFormat(5, _last_five_bits, _scale),
    DType.GGML_Q5_1: GgmlFormat(5, _last_five_bits, _scale_and_offset, has_offsets=True),
    DType.GGML_Q8_0: GgmlFormat(8, _last_bytes, _scale),
    DType.GGML_Q8_1: GgmlFormat(8, _last_bytes, _scale),
    DType.GGML_Q2_K: GgmlFormat(
        2, lambda b: _fields(b[16:80], 2, 32), _q2_k_factors, 256, 16, has_offsets=True
    ),
    DType.GGML_Q3_K: GgmlFormat(
        3, lambda b: _fields(b[32:96], 2, 32) | _fields(b[:32], 1, 32) << 2, _q3_k_factors, 256, 16
    ),
    DType.GGML_Q4_K: GgmlFormat(
        4, lambda b: _fields(b[16:], 4, 32), _q4_k_factors, 256, 32, has_offsets=True
    ),
    DType.GGML_Q5_K: GgmlFormat(
        5,
        lambda b: _fields(b[48:], 4, 32) | _fields(b[16:48], 1, 32) << 4,
        _q4_k_factors,
        256,
        32,
        has_offsets=True,
    ),
    DType.GGML_Q6_K: GgmlFormat(
        6,
        lambda b: _fields(b[:128], 4, 64) | _fields(b[128:192], 2, 32) << 4,
        _q6_k_factors,
        256,
        16,
    ),
    DType.GGML_IQ4_NL: GgmlFormat(4, _last_nibbles, _scale, levels=_IQ4_LEVELS),
    DType.GGML_IQ4_XS: GgmlFormat(
        4, lambda b: _fields(b[8:], 4, 16), _iq4_xs_factors, 256, 32, levels=_IQ4_LEVELS
    ),
}
