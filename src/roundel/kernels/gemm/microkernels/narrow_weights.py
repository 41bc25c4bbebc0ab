"""Stores float32 weights in 16 bits where that loses nothing, and widens them as they load.

Most transformers are trained or published in float16 or bfloat16, and only exported as float32.
A product with few rows is bound by memory, so reading half the bytes nearly doubles its speed.
The arithmetic is float32 as before, and gives the same bits.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from roundel.kernels.gemm.microkernels.base import ChannelBlock, Microkernel, blocks_of
from roundel.lang.targets.base import Isa
from roundel.lang.types import F32, U32
from roundel.lang.values import Value

#: Weights are tested in pieces of this many, so that other weights are turned down at once.
_PIECE = 1 << 16
#: The bits of a float32's mantissa that each narrow type lacks.
_NOT_IN_FLOAT16, _NOT_IN_BFLOAT16 = (1 << 13) - 1, (1 << 16) - 1


@dataclass(frozen=True)
class NarrowWeightsMicrokernel(Microkernel):
    is_bfloat16: bool = False

    def blocks(self, channels: int) -> list[ChannelBlock]:
        # Only whole vectors widen in one instruction.
        return blocks_of(channels, self.isa.lanes, min_lanes=self.isa.lanes)

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if self.is_bfloat16:
            return super().pack((steps.view(np.uint32) >> 16).astype(np.uint16))
        return super().pack(steps.astype(np.float16).view(np.uint16))

    def widened(self, stored: Value) -> Value:
        if self.is_bfloat16:
            return (stored.to(U32) << 16).bitcast(F32)
        return self.isa.widen_half(stored)


def narrow_weights_microkernel(isa: Isa, weights: npt.NDArray[Any]) -> Microkernel | None:
    """Returns a microkernel for float32 weights, if a 16-bit type holds each of them exactly."""
    rows = max(_PIECE // weights[0].size, 1)
    pieces = [weights[first : first + rows] for first in range(0, len(weights), rows)]
    if not any((piece.view(np.uint32) & _NOT_IN_BFLOAT16).any() for piece in pieces):
        return NarrowWeightsMicrokernel(isa, is_bfloat16=True)
    return NarrowWeightsMicrokernel(isa) if all(map(_fits_float16, pieces)) else None


def _fits_float16(weights: npt.NDArray[Any]) -> bool:
    if (weights.view(np.uint32) & _NOT_IN_FLOAT16).any():
        return False
    if not np.abs(weights).max() <= np.finfo(np.float16).max:
        return False
    # The smallest numbers have fewer bits still: all are multiples of 2**-24.
    multiples = weights * np.float32(2**24)
    return bool((multiples == np.rint(multiples)).all())
