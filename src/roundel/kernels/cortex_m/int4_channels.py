"""Keeps a depthwise layer's 4-bit weights packed in flash, and unpacks one channel's at a time.

A channel's few weights serve its whole plane. Unpacking them once, into scratch that looks like an
int8 layer's parameters, leaves the inner loop as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.ir.encodings import pack_nibbles
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, element_of
from roundel.lang import Index, Pointer

_NIBBLES_IN_WORD = 8


class WeightWords(NamedTuple):
    """Where a channel's parameters hold its weights, and in what form."""

    start: int
    stop: int
    dtype: DType
    #: The weights are stored shifted left by this many bits.
    shift: int = 0


@dataclass(frozen=True)
class Int4Channels:
    layout: WeightWords
    #: [channel, word]: the parameters other than weights, and then the nibbles.
    packed: View

    @classmethod
    def of(cls, params: Array, layout: WeightWords) -> "Int4Channels":
        """Packs the int32 [channel, word] of a layer whose weights fit four bits."""
        words = np.s_[layout.start : layout.stop]
        weights = params[:, words].copy().view(layout.dtype.numpy) >> layout.shift
        weights = np.pad(weights, [(0, 0), (0, -weights.shape[1] % _NIBBLES_IN_WORD)])
        nibbles = pack_nibbles(weights[:, ::2], weights[:, 1::2]).view(np.int32)
        return cls(layout, View.constant(np.hstack([np.delete(params, words, axis=1), nibbles])))

    def unpack(self, builder: KernelBuilder, channel: Index, params: View) -> Pointer:
        """Writes a channel's parameters to `params`, and returns their address."""
        start, stop, dtype, shift = self.layout
        source, into = builder.pointer(self.packed, [channel]), builder.pointer(params)
        others = [*range(start), *range(stop, shape_hint(params.shape)[-1])]
        for number, word in enumerate(others):
            (into + word).store((source + number).load())
        weights = (into + start).to(element_of(dtype))
        count = (stop - start) * 4 // weights.element.bytes
        for first, length in builder.sweep(0, count, _NIBBLES_IN_WORD):
            nibbles = (source + len(others) + first // _NIBBLES_IN_WORD).load()
            for number in range(length):
                weight = (nibbles << (28 - 4 * number)) >> 28
                (weights + first + number).store((weight << shift).to(weights.element))
        return into
