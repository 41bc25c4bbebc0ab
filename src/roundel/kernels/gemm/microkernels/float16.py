"""Implements the opt-in float16 GEMM microkernels, on Armv8.2's FMLA with eight lanes.

FMLAL would accumulate in float32, but has four lanes and so is no faster than float32 itself. Sums
therefore stay in float16, and a long one is moved to float32 in parts, which bounds its error.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from roundel.kernels.gemm.microkernels.base import (
    Accumulators,
    ChannelBlock,
    Microkernel,
    blocks_of,
)
from roundel.kernels.gemm.microkernels.neon import NeonByLaneMicrokernel
from roundel.lang.builder import Variable
from roundel.lang.pointers import Pointer
from roundel.lang.targets import Isa
from roundel.lang.types import F16, F32, Type
from roundel.lang.values import Value

#: The products in one part of a long sum. Adding a part to the total costs about six more.
_PART = 128
#: Only the first 16 registers can give a 16-bit lane, and LLVM spills well before they are full.
_MAX_PIXELS = 8


class Float16Microkernel(NeonByLaneMicrokernel):
    """Multiplies and accumulates in float16. Its `isa` counts lanes of 16 bits."""

    span = 8

    @property
    def input_type(self) -> Type | None:
        return F16

    def fits(self, pixels: int, blocks: int) -> bool:
        return pixels <= _MAX_PIXELS and super().fits(pixels, blocks)

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes, min_lanes=4)

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return super().pack(steps.astype(np.float16))

    def widened(self, stored: Value) -> Value:
        return stored.bitcast(F16)


class Float16PartialSumMicrokernel(Float16Microkernel):
    """Adds its accumulators to float32 totals after every `_PART` steps, and clears them.

    The tile's rows are followed by as many rows of totals, which LLVM keeps on the stack, and by a
    row that counts the steps.
    """

    def init_accumulators(self, initial: Sequence[Value], pixels: int) -> list[list[Variable]]:
        builder = initial[0].builder
        return [
            *super().init_accumulators([builder.constant(v.type, 0) for v in initial], pixels),
            *super().init_accumulators([start.to(F32) for start in initial], pixels),
            [builder.variable(builder.index(0))],
        ]

    def pixel_results(self, accumulators: Accumulators, pixel: int) -> list[Value]:
        parts, totals = accumulators[pixel], accumulators[len(accumulators) // 2 + pixel]
        pairs = zip(parts, totals, strict=True)
        return [(total.value + part.value.to(F32)).to(F16) for part, total in pairs]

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
        parts, totals = accumulators[: len(inputs)], accumulators[len(inputs) : -1]
        (steps,), builder = accumulators[-1], inputs[0].base.builder
        with builder.when(steps.value >= _PART):
            for rows in zip(parts, totals, strict=True):
                for part, total in zip(*rows, strict=True):
                    total.value += part.value.to(F32)
                    part.value = builder.constant(part.value.type, 0)
            steps.value = builder.index(0)
        steps.value += len(weights)
        super().emit_steps(parts, inputs, weights, blocks, available=available, padded=padded)


def float16_microkernel(isa: Isa, products: int) -> Microkernel:
    """Returns the microkernel for sums of so many products."""
    kind = Float16Microkernel if products <= 2 * _PART else Float16PartialSumMicrokernel
    return kind(replace(isa, lanes=isa.lanes_of(F16)))
