"""Declares the activation functions that are operators of their own, and not fused options."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from roundel.ir import Array, DType, Quantization, Tensor
from roundel.lang.interpreter import interpret
from roundel.lang.libm import exponential
from roundel.lang.libm.exponential import GELU_CUBIC, GELU_SLOPE
from roundel.ops.core.checks import expect_quantized
from roundel.ops.core.fused_activation import without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import ActivationKind, FixedScale, Forms, ScaleRule, Support, Versions
from roundel.ops.core.value import Gradients, Value, clip_vjp, where
from roundel.ops.math.elementwise import Requantizing, scale_ratio
from roundel.ops.math.unary import IntegerFunction, UnaryFunction
from roundel.ops.numerics import int16_luts
from roundel.ops.numerics.fixed_point import Multiplier, wrap32

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class Rectifier(IntegerFunction, Requantizing):
    """The base of the ReLU family, which clamps x to a fixed range."""

    ends: ClassVar[tuple[float, float]]
    activation_kind = ActivationKind.RECTIFIER

    @property
    def real_bounds(self) -> tuple[float, float]:
        return self.ends

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, self.x.scale)

    def plain(self, x: Array) -> Array:
        return x

    def quantized(self, x: Array) -> Array:
        return self.stored(without_zero_point(x, self.x))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [clip_vjp(g, y, *self.ends)]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return cls.ends


@operator("RELU")
class Relu(Rectifier):
    """max(x, 0)"""

    ends = 0.0, math.inf
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, uint8=2, int16=3)

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@operator("RELU6")
class Relu6(Rectifier):
    """min(max(x, 0), 6)"""

    ends = 0.0, 6.0
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.FROM_INPUT
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        """This holds below 6, and equalization never widens a tensor's range."""
        return [self.x]


@operator("RELU_N1_TO_1")
class ReluN1To1(Rectifier):
    """min(max(x, -1), 1)"""

    ends = -1.0, 1.0
    quantized_forms = Forms.INT8 | Forms.ONE
    activation_kind = ActivationKind.TANH
    litert = Support("float32 qint8 quint8")


@operator("RELU_0_TO_1")
class Relu0To1(Rectifier):
    """min(max(x, 0), 1)"""

    ends = 0.0, 1.0
    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("float32 qint8 quint8")


@operator("LEAKY_RELU", options="LeakyReluOptions")
class LeakyRelu(UnaryFunction):
    """x, times alpha where x < 0"""

    alpha: float = 0.0

    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int16=2)

    def check_quantized(self) -> None:
        super().check_quantized()
        self.multipliers()

    def multipliers(self) -> tuple[Multiplier, Multiplier]:
        """Returns the requantization multipliers for x >= 0 and for x < 0."""
        return (
            scale_ratio(self.output, self.x.scale),
            scale_ratio(self.output, self.x.scale, self.alpha),
        )

    def formula(self, x: Array) -> Array:
        return np.where(x >= 0, x, x * self.alpha)

    def quantized(self, x: Array) -> Array:
        quantized, (above, below) = without_zero_point(x, self.x), self.multipliers()
        scaled = np.where(quantized >= 0, above.apply(quantized), below.apply(quantized))
        return wrap32(scaled + self.output.zero_point)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [where(x < 0, g * self.alpha, g)]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]

    def evaluate_strict(self, x: Array) -> Array:
        return np.where(x >= 0, x, x * np.float32(self.alpha))


@operator("ELU")
class Elu(UnaryFunction):
    """x, or where that is negative, EXP(x) - 1"""

    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("float32 qint8")
    tflite_micro = Support("float32 qint8")

    def formula(self, x: Array) -> Array:
        return np.where(x < 0, np.expm1(x), x)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [where(x < 0, (y + 1) * g, g)]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return -decay, math.inf

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.elu, x)


@operator("GELU", options="GeluOptions")
class Gelu(UnaryFunction):
    """x times the normal distribution function of x, or its approximation by tanh."""

    approximate: bool = False

    interpolates = True
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 qint16")
    tflite_versions = Versions(int8=2, uint8=2)

    def formula(self, x: Array) -> Array:
        if self.approximate:
            return np.asarray(x / (1 + np.exp(-2 * GELU_SLOPE * (x + GELU_CUBIC * x**3))))
        return np.asarray(x / 2 * _erfc(x * -math.sqrt(0.5)))

    def tabulated(self, x: Array) -> Array:
        """Rounds each operation to float32, as LiteRT does when it builds its lookup tables."""
        if self.approximate:
            inner = GELU_SLOPE * (x + GELU_CUBIC * x * x * x)
            return np.asarray(x / 2 * (1 + np.tanh(inner, dtype=np.float64).astype(np.float32)))
        return np.asarray(x / 2 * _erfc(x * -math.sqrt(0.5)).astype(np.float32))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        square = x * x
        if self.approximate:
            share = ((square * GELU_CUBIC + 1) * x * (2 * GELU_SLOPE)).apply("LOGISTIC")
            density = (square * (3 * GELU_CUBIC) + 1) * (2 * GELU_SLOPE) * share * (1 - share)
        else:
            # Circle has no error function, but the result holds one.
            share = where(square < 1e-12, 0.5, y / x)
            density = (square * -0.5).apply("EXP") * (GELU_SLOPE / 2)
        return [(density * x + share) * g]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return -decay / 2, math.inf

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.gelu_by_tanh if self.approximate else exponential.gelu, x)


@operator("HARD_SWISH", options="HardSwishOptions")
class HardSwish(UnaryFunction):
    """x * RELU6(x + 3) / 6"""

    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("float32 qint8 quint8")
    tflite_micro = Support("float32 qint8")

    def formula(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x + 3, 0, 6) / 6)

    def quantized_function(self, x: Array) -> Array:
        if self.x.dtype is not DType.INT16:
            quantized = int16_luts.hard_swish_8bit(x, self.x.scale, self.output.scale)
            if quantized is not None:
                return quantized
        return super().quantized_function(x)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [where(x > 3, g, where(x > -3, (x / 3 + 0.5) * g, 0))]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return -3.0, math.inf

    def tflite_scale_ratio(self) -> float:
        return self.x.scale / self.output.scale / 128

    def evaluate_strict(self, x: Array) -> Array:
        return np.asarray(x * (np.clip(x + 3, 0, 6) * np.float32(1 / 6)))


class Sigmoid(UnaryFunction):
    """The base of LOGISTIC and TANH.

    int8 and int16 use fixed-point arithmetic if the output has the scale that TFLite prescribes.
    """

    #: The output's fraction bits in int8.
    byte_bits: ClassVar[int]
    quantized_forms = Forms.ALL_INTEGER

    def check_quantized(self) -> None:
        # LiteRT takes any zero point for uint8, and files do give it that of int8.
        expect_quantized(*map(_with_any_zero_point, (self.x, self.output)))

    def quantized_function(self, x: Array) -> Array:
        scale, output_scale = self.x.scale, self.output.scale
        if self.x.dtype is DType.INT8 and scale < 4:
            if int16_luts.is_near_power_of_two(output_scale, -self.byte_bits):
                return self.int8_function(x, scale)
        elif self.x.dtype is DType.INT16 and int16_luts.is_near_power_of_two(output_scale, -15):
            return self.int16_function(x, min(scale, 16.0))
        return super().quantized_function(x)

    def int8_function(self, x: Array, scale: float) -> Array:
        raise NotImplementedError

    def int16_function(self, x: Array, scale: float) -> Array:
        raise NotImplementedError


def _with_any_zero_point(tensor: Tensor) -> Tensor:
    if tensor.dtype is DType.UINT8 and tensor.is_quantized and -128 <= tensor.zero_point < 0:
        return replace(tensor, quantization=Quantization.of(tensor.scales))
    return tensor


@operator("LOGISTIC")
class Logistic(Sigmoid):
    """1 / (1 + EXP(-x))"""

    byte_bits = 8
    int8_function = staticmethod(int16_luts.logistic_int8)
    int16_function = staticmethod(int16_luts.logistic_int16)
    tflite_scale = FixedScale((1 / 256, -128), (1 / 32768, 0))
    one_scale = FixedScale((1 / 256, 0), (1 / 32768, 0))
    activation_kind = ActivationKind.LOGISTIC
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def formula(self, x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [(1 - y) * y * g]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return -decay, decay

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.logistic, x)


@operator("TANH")
class Tanh(Sigmoid):
    """tanh x"""

    exact = np.tanh
    byte_bits = 7
    int8_function = staticmethod(int16_luts.tanh_int8)
    int16_function = staticmethod(int16_luts.tanh_int16)
    tflite_scale = FixedScale((1 / 128, 0), (1 / 32768, 0))
    one_scale = FixedScale((2 / 256, 128), (1 / 32768, 0))
    activation_kind = ActivationKind.TANH
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [(1 - y * y) * g]

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        return -decay / 2 - 0.35, decay / 2 + 0.35

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.tanh, x)
