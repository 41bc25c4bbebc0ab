"""Declares windowing and scaling of audio frames before the FFT, and the energy after it."""

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import expect, expect_equal, expect_rank, expect_within
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.traits import Support


@custom_operator("SignalWindow")
class SignalWindow(Operator):
    """x times a weight for each entry of the last axis, shifted right and saturated."""

    x: Tensor
    weights: Tensor
    shift: int = 0

    signatures = ((DType.INT16,),)
    tflite_micro = Support()

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        expect_rank(self.weights, 1)
        expect_equal("the frame length", self.x, self.x.shape[-1], self.weights, self.weights.size)
        expect_within(0, 31, shift=self.shift)

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array, weights: Array) -> Array:
        products = (x.astype(np.int64) * weights) >> self.shift
        return np.asarray(np.clip(products, *DType.INT16.limits), np.int16)


@custom_operator("SignalFftAutoScale")
class FftAutoScale(Operator):
    """x shifted left as far as its largest magnitude allows, and the number of bits."""

    x: Tensor

    signatures = ((DType.INT16, DType.INT16, DType.INT32),)
    output_count = 2
    tflite_micro = Support()

    def infer_all(self) -> list[InferredShape]:
        return [self.x.shape, ()]

    def evaluate(self, x: Array) -> list[Array]:
        peak = int(np.abs(x.astype(np.int64)).max(initial=0))
        bits = max(15 - peak.bit_length(), 0)
        return [x << bits, np.array(bits, np.int32)]


@custom_operator("SignalEnergy")
class Energy(Operator):
    """The squared magnitudes of a range of (real, imaginary) pairs, and 0 outside the range."""

    x: Tensor
    start_index: int = 0
    end_index: int = 0

    signatures = ((DType.INT16, DType.UINT32),)
    tflite_micro = Support()

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        expect(
            require_static(self.x.shape[-1]) % 2 == 0, f"tensor {self.x} does not divide into pairs"
        )
        expect_within(0, self.bins, start_index=self.start_index)
        expect_within(self.start_index, self.bins, end_index=self.end_index)

    @property
    def bins(self) -> int:
        return require_static(self.x.shape[-1]) // 2

    def infer(self) -> InferredShape:
        return [*self.x.shape[:-1], self.bins]

    def evaluate(self, x: Array) -> Array:
        squares = x.astype(np.int64) ** 2
        energies = squares[..., ::2] + squares[..., 1::2]
        energies[..., : self.start_index] = energies[..., self.end_index :] = 0
        return energies.astype(np.uint32)
