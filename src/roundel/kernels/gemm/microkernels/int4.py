"""Keeps 4-bit weights packed two to a byte, for devices whose flash is scarcer than their time."""

from collections.abc import Sequence
from typing import Any

import numpy.typing as npt

from roundel.ir.encodings import pack_nibbles
from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.lang.pointers import Pointer


class Int4Microkernel(Microkernel):
    """A step takes two inputs and a byte for each channel, whose low half comes first."""

    depth = 2
    weights_per_element = 2

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return pack_nibbles(*super().pack(steps).reshape(-1, 2).T)

    def emit_steps(
        self,
        accumulators: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        pairs = [self.load_weights(weights[0], block, padded=padded) for block in blocks]
        for position in range(min(available, self.depth)):
            vectors = [pair >> 4 if position else ((pair & 15) ^ 8) - 8 for pair in pairs]
            for pixel_accumulators, pixel in zip(accumulators, inputs, strict=True):
                broadcast = self.load_input(pixel + position, 1, blocks[0].lanes)
                for accumulator, vector in zip(pixel_accumulators, vectors, strict=True):
                    accumulator.value = self.accumulate(accumulator.value, broadcast, vector)
