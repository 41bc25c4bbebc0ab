"""Declares L2, RMS and local response normalization.

Their quantized forms compute in units of the input's scale, as `ops.numerics.float_fallback`
describes, so each epsilon is scaled likewise.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    REAL_TYPES,
    expect,
    expect_finite,
    expect_quantized,
    expect_quantized_weights,
    expect_rank,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.fused_activation import Activated, without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.shapes import must_broadcast_to
from roundel.ops.core.traits import FixedScale, Forms, Support, Versions
from roundel.ops.core.value import Value
from roundel.ops.nn.norm_formulas import apply_gain, rms_normalize
from roundel.ops.numerics.fixed_point import doubling_high_multiply, rounding_shift
from roundel.ops.numerics.fixed_point_functions import inverse_root
from roundel.ops.numerics.float_fallback import real_mean, round_to_output, to_float32


def channel_parameters(tensor: Tensor) -> tuple[Array, Array]:
    """Returns the scales and zero points of a gamma or beta: one of each, or one per element."""
    assert tensor.quantization is not None
    return tensor.scales, np.resize(tensor.quantization.zero_points, tensor.scales.shape)


def real_values(values: Array, tensor: Tensor) -> Array:
    if tensor.dtype is DType.FLOAT32:
        return values.reshape(-1)
    scales, zero_points = channel_parameters(tensor)
    return np.asarray((values.reshape(-1) - zero_points).astype(np.float32) * scales)


class Normalization(Operator):
    x: Tensor

    signatures = tuple((dtype, dtype) for dtype in REAL_TYPES)

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 1, MAX_RANK)
        if self.x.dtype is not DType.FLOAT32:
            expect_quantized(self.x, self.output)

    def expect_per_channel(self, axis: int, *tensors: Tensor) -> None:
        for tensor in tensors:
            expect(
                must_broadcast_to(tensor.size, self.x.shape[axis]),
                f"tensor {tensor} should have one element, "
                f"or one for each entry of axis {axis} of tensor {self.x}",
            )
            if tensor.dtype is not DType.FLOAT32:
                expect_quantized_weights(replace(tensor, shape=(tensor.size,)), 0)
                low, high = tensor.dtype.limits
                zero_points = channel_parameters(tensor)[1]
                expect(
                    ((low <= zero_points) & (zero_points <= high)).all(),
                    f"tensor {tensor} has a zero point outside its type",
                )

    def infer(self) -> InferredShape:
        return self.x.shape

    @property
    def unit(self) -> float:
        """The input's scale, or 1 for floats."""
        return 1.0 if self.x.dtype is DType.FLOAT32 else self.x.scale

    @property
    def real(self) -> type[np.floating]:
        """The float type in which the reference computes."""
        return np.float64 if self.x.dtype is DType.FLOAT32 else np.float32

    def scaled_epsilon(self, epsilon: float) -> float:
        return to_float32(to_float32(epsilon) / self.unit**2)


@operator("L2_NORMALIZATION", options="L2NormOptions")
class L2Normalization(Normalization, Activated):
    """x divided by the L2 norm of the last axis, or by 1e-6 if that is more."""

    quantized_forms = Forms.INT8 | Forms.ONE
    tflite_scale = FixedScale((1 / 128, 0))
    litert = Support("float32 qint8 quint8")
    tflite_micro = Support("float32 qint8", ranks=(0, 4))
    tflite_versions = Versions(int8=2)

    @property
    def min_norm(self) -> float:
        return to_float32(1e-6 / self.unit)

    @property
    def has_tflite_scale(self) -> bool:
        """Whether the output has TFLite's prescribed scale, so that its arithmetic applies."""
        middle = {DType.INT8: 0, DType.UINT8: 128}.get(self.x.dtype)
        return self.output.zero_point == middle and self.output.scale == 1 / 128

    def evaluate(self, x: Array) -> Array:
        quantized = without_zero_point(x, self.x)
        squares = (quantized**2).sum(-1, keepdims=True)
        if not self.has_tflite_scale:
            length = np.maximum(np.sqrt(squares.astype(self.real)), self.min_norm)
            scaled = quantized.astype(self.real) * (1 / length)
            return round_to_output(scaled, self.output, self.fused_activation_function)
        mantissa, shift = inverse_root(squares)
        # The output has seven bits of fraction. For int8, they come off the shift where they can.
        cancelled = np.minimum(shift, 7 if self.x.dtype is DType.INT8 else 0)
        scaled = doubling_high_multiply(quantized << (7 - cancelled), mantissa)
        return self.activate(rounding_shift(scaled, shift - cancelled) + self.output.zero_point)

    def decompose(self, x: Value) -> list[Value]:
        squares = (x * x).sum(x.rank - 1, keepdims=True).apply("MAXIMUM", self.min_norm**2)
        return [(x * squares.apply("RSQRT")).clip(*self.bounds)]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_row(self, self.x)


@operator("RMS_NORM", options="RmsNormOptions")
class RmsNorm(Normalization):
    """gamma * x / sqrt(epsilon + the mean square of the last axis)"""

    gamma: Tensor
    epsilon: float = 0.0

    signatures = tuple((dtype, REAL_TYPES, dtype) for dtype in REAL_TYPES)
    learned_inputs = ("gamma",)
    quantized_forms = Forms.ONE
    has_channel_constants = True

    def check(self) -> None:
        super().check()
        expect_finite(epsilon=self.epsilon)
        self.expect_per_channel(self.x.rank - 1, self.gamma)

    def evaluate(self, x: Array, gamma: Array) -> Array:
        quantized = without_zero_point(x, self.x)
        factor = 1 / np.sqrt(real_mean(quantized**2, (-1,)) + self.scaled_epsilon(self.epsilon))
        return round_to_output(
            quantized.astype(self.real) * factor * real_values(gamma, self.gamma), self.output
        )

    def decompose(self, x: Value, gamma: Value) -> list[Value]:
        return [apply_gain(rms_normalize(x, [-1], self.epsilon), gamma.ravel())]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_row(self, self.x)


@operator("LOCAL_RESPONSE_NORMALIZATION", options="LocalResponseNormalizationOptions")
class LocalResponseNormalization(Normalization):
    """x / (bias + alpha * the sum of squares within `radius` along the last axis) ** beta"""

    radius: int = 0
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5

    #: Quantized, the power is interpolated between this many bits of its base's mantissa.
    TABLE_BITS: ClassVar[int] = 9
    quantized_forms = Forms.ONE
    litert = Support("float32", ranks=(4, 4))

    def check(self) -> None:
        super().check()
        expect(self.radius >= 0, f"option `radius` is {self.radius}, but may not be negative")
        expect_finite(bias=self.bias, alpha=self.alpha, beta=self.beta)
        if min(self.bias, self.alpha) < 0:
            raise UnsupportedError("with a negative bias or alpha")

    @property
    def reach(self) -> int:
        """The radius, limited to the channels that exist."""
        return min(self.radius, max(require_static(self.x.shape[-1]) - 1, 0))

    @property
    def weight(self) -> float:
        """Alpha, scaled to apply to squares of quantized values."""
        return to_float32(to_float32(self.alpha) * self.unit**2)

    def power_tables(self) -> tuple[Array, Array]:
        """Returns tables of x ** -beta for each float32 exponent and for spaced mantissas."""
        twos = np.array([0, *2.0 ** np.arange(-126, 128), np.inf])
        mantissas = np.linspace(1, 2, 2**self.TABLE_BITS + 1)
        power = -to_float32(self.beta)
        with np.errstate(all="ignore"):
            return (twos**power).astype(np.float32), (mantissas**power).astype(np.float32)

    def evaluate(self, x: Array) -> Array:
        quantized = without_zero_point(x, self.x)
        squares = quantized**2
        sums = squares.copy()
        for distance in range(1, self.reach + 1 if x.size else 0):
            sums[..., distance:] += squares[..., :-distance]
            sums[..., :-distance] += squares[..., distance:]
        base = sums.astype(self.real) * self.weight + to_float32(self.bias)
        if self.x.dtype is DType.FLOAT32:
            return round_to_output(quantized * base ** -to_float32(self.beta), self.output)
        of_twos, of_mantissas = self.power_tables()
        exponent, mantissa = np.divmod(base.view(np.int32), 2**23)
        spacing = 2 ** (23 - self.TABLE_BITS)
        entry, rest = np.divmod(mantissa, spacing)
        slope = of_mantissas[entry + 1] - of_mantissas[entry]
        power = slope * (rest.astype(np.float32) / spacing) + of_mantissas[entry]
        power *= of_twos[exponent]
        return round_to_output(quantized.astype(np.float32) * power, self.output, unit=self.unit)

    def decompose(self, x: Value) -> list[Value]:
        channels = np.arange(require_static(x.shape[-1]))
        is_near = np.abs(channels - channels[:, np.newaxis]) <= self.reach
        sums = (x * x).reshape([-1, len(channels)]).matmul(is_near.astype(np.float32))
        return [(sums.reshape(x.shape) * self.alpha + self.bias).apply("POW", -self.beta) * x]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_row(self, self.x)
