"""Declares the elementwise mathematical functions, such as EXP and SQRT."""

import math
from functools import partial
from typing import ClassVar

import numpy as np

from roundel.ir import Array, DType
from roundel.lang.interpreter import interpret
from roundel.lang.libm import exponential, trigonometric
from roundel.lang.targets.base import PORTABLE
from roundel.ops.core.checks import NUMBER_TYPES, REAL_TYPES
from roundel.ops.core.fused_activation import without_zero_point
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, Versions
from roundel.ops.core.value import Gradients, Value
from roundel.ops.math.conversion import round_to_integers
from roundel.ops.math.elementwise import (
    Numeric,
    Requantizing,
    Unary,
    dequantized,
    positive_zero,
    same_type,
    scale_ratio,
)
from roundel.ops.numerics import int16_luts
from roundel.ops.numerics.fixed_point import Multiplier
from roundel.ops.numerics.fixed_point_functions import inverse_root

_STRICT_SIN = partial(trigonometric.sin, PORTABLE)
_STRICT_COS = partial(trigonometric.cos, PORTABLE)


class UnaryFunction(Numeric, Unary):
    """A function of each element.

    Its quantized form dequantizes, applies the float32 function and quantizes, with NaN as zero.
    Kernels turn that into a lookup table.
    """

    #: The function, which is given float64 in place of float32.
    exact: ClassVar[np.ufunc | np.vectorize]
    #: Whether TensorFlow Lite computes int16 by `int16_luts.interpolated`.
    interpolates: ClassVar[bool] = False

    signatures = same_type(2, *REAL_TYPES)
    takes_plain_integers = False
    quantized_forms = Forms.ONE

    def plain(self, x: Array) -> Array:
        return np.asarray(self.formula(x.astype(np.float64) if x.dtype.kind == "f" else x), x.dtype)

    def formula(self, x: Array) -> Array:
        return np.asarray(self.exact(x))

    def tabulated(self, x: Array) -> Array:
        """Evaluates the float32 function that quantized results are taken from."""
        return self.plain(x)

    def quantized(self, x: Array) -> Array:
        return self.quantized_function(without_zero_point(x, self.x)) + self.output.zero_point

    def quantized_function(self, x: Array) -> Array:
        """Maps quantized inputs to quantized outputs, both with their zero points subtracted."""
        symmetric = self.x.dtype is DType.INT16 and self.x.zero_point == self.output.zero_point == 0
        if self.interpolates and symmetric:
            return int16_luts.interpolated(self.tabulated, x, self.x.scale, self.output.scale)
        real = self.tabulated(np.asarray(x * self.x.scale, np.float32))
        return round_to_integers(real * (1 / np.float32(self.output.scale)))


class IntegerFunction(UnaryFunction):
    """A function that is also defined on integers that have no scale."""

    signatures = same_type(2, *NUMBER_TYPES)
    takes_plain_integers = True


@operator("ABS", options="AbsOptions")
class Abs(IntegerFunction, Requantizing):
    """|x|"""

    exact = np.abs
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 16 int32")
    tflite_micro = Support("float32 qint8 16")

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, self.x.scale)

    def quantized(self, x: Array) -> Array:
        return self.stored(np.abs(without_zero_point(x, self.x)))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [x.apply("SIGN") * g]


@operator("NEG", options="NegOptions")
class Neg(IntegerFunction):
    """-x"""

    exact = np.negative
    litert = Support("float32 int8 int16 int32 int64")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [-g]


@operator("SQUARE", options="SquareOptions")
class Square(IntegerFunction):
    """x²"""

    exact = np.square
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g * x * 2]


@operator("SIGN", options="SignOptions")
class Sign(IntegerFunction):
    """1 where x > 0, -1 where x < 0, and otherwise 0, even for NaN."""

    litert = Support("float32 int32")
    tflite_versions = Versions(int32=2)

    def formula(self, x: Array) -> Array:
        return np.asarray((x > 0).astype(np.int8) - (x < 0))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return []


@operator("SQRT")
class Sqrt(UnaryFunction):
    """√x. As in LiteRT, int8 and int16 results are rounded down."""

    exact = np.sqrt
    litert = Support("float32 qint8 qint16")
    tflite_micro = Support("float32")
    tflite_versions = Versions(int16=2, int8=2)

    def quantized(self, x: Array) -> Array:
        quantized = self.plain(dequantized(x, self.x)) / np.float32(self.output.scale)
        quantized = quantized if self.x.dtype is DType.UINT8 else np.floor(quantized)
        return round_to_integers(quantized) + self.output.zero_point

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g * 0.5 / y]


@operator("RSQRT")
class Rsqrt(UnaryFunction, Requantizing):
    """1 / √x. Quantized, it is the greatest value where x <= 0."""

    _FRACTION_BITS: ClassVar[int] = 20
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def formula(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt(x))

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, 2.0**-self._FRACTION_BITS / math.sqrt(self.x.scale))

    def quantized(self, x: Array) -> Array:
        quantized = without_zero_point(x, self.x)
        mantissa, shift = inverse_root(quantized)
        root = Multiplier(mantissa, self._FRACTION_BITS - shift).apply(np.ones_like(quantized))
        return np.where(quantized > 0, self.stored(root), self.output.dtype.limits[1])

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g * y / x * -0.5]

    def evaluate_strict(self, x: Array) -> Array:
        return np.asarray(np.float32(1) / np.sqrt(positive_zero(x)))


@operator("EXP", options="ExpOptions")
class Exp(UnaryFunction):
    """e to the power x"""

    exact = np.exp
    interpolates = True
    litert = Support("float32 qint8 qint16")
    tflite_micro = Support("float32")
    tflite_versions = Versions(int16=2, int8=2)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g * y]

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.exp, x)


@operator("LOG")
class Log(UnaryFunction):
    """The natural logarithm. Quantized, it is the least value where x <= 0."""

    exact = np.log
    interpolates = True
    litert = Support("float32 qint8 qint16")
    tflite_micro = Support("float32")
    tflite_versions = Versions(int16=2, int8=2)

    def tabulated(self, x: Array) -> Array:
        least = np.float32(self.output.dtype.limits[0] - self.output.zero_point)
        return np.where(x > 0, self.plain(x), least * np.float32(self.output.scale))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g / x]

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.log, x)


@operator("SIN")
class Sin(UnaryFunction):
    """sin x"""

    exact = np.sin
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [x.apply("COS") * g]

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(_STRICT_SIN, x)


@operator("COS", options="CosOptions")
class Cos(UnaryFunction):
    """cos x"""

    exact = np.cos
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [-x.apply("SIN") * g]

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(_STRICT_COS, x)


@custom_operator("Erf")
class Erf(UnaryFunction):
    """The error function."""

    exact = np.vectorize(math.erf, otypes=[np.float64])

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [(-(x * x)).apply("EXP") * g * (2 / math.sqrt(math.pi))]

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(exponential.erf, x)


@operator("FLOOR")
class Floor(UnaryFunction):
    """The greatest whole number that is not above x."""

    exact = np.floor
    one_scale = ScaleRule.WHOLE
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return []


@operator("CEIL")
class Ceil(UnaryFunction):
    """The least whole number that is not below x."""

    exact = np.ceil
    one_scale = ScaleRule.WHOLE
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return []


@operator("ROUND")
class Round(UnaryFunction):
    """The nearest whole number, and of two the even one."""

    exact = np.rint
    litert = Support("float32")
    tflite_micro = Support("float32")

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return []
