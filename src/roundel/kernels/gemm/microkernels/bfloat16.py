"""Implements the opt-in bfloat16 GEMM microkernel, and rounding from float32 to bfloat16."""

from typing import Any

import numpy as np
import numpy.typing as npt

from roundel.kernels.gemm.microkernels.base import Int8DotMicrokernel
from roundel.lang.types import U16, Type
from roundel.lang.values import Value


def array_to_bfloat16(x: npt.NDArray[Any]) -> npt.NDArray[np.uint16]:
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(x), 0x7FC0, nearest).astype(np.uint16)


class Bfloat16Microkernel(Int8DotMicrokernel):
    """Multiplies two bfloat16 per step, and accumulates in float32."""

    depth = 2

    @property
    def input_type(self) -> Type | None:
        return U16

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        return self.isa.bfloat_dot(
            accumulators, inputs.resized(accumulators.lanes).bitcast(U16), weights
        )
