"""Declares SOFTMAX and LOG_SOFTMAX along the last axis.

Where the output has the scale and zero point that TFLite prescribes, the arithmetic is TFLite's.
Otherwise the same sum of fixed-point exponentials is converted to the output as
`ops.numerics.float_fallback` describes.
"""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import REAL_TYPES, expect_finite, expect_quantized, expect_rank
from roundel.ops.core.fused_activation import Activation, activate
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import ActivationKind, FixedScale, Forms, Support, Versions
from roundel.ops.core.value import Gradients, Value
from roundel.ops.math.elementwise import Unary
from roundel.ops.numerics import fixed_point
from roundel.ops.numerics.fixed_point import (
    INT32_MAX,
    Multiplier,
    bit_length,
    doubling_high_multiply,
    rounding_shift,
)
from roundel.ops.numerics.fixed_point_functions import (
    int16_table,
    interpolate,
    leading_bits,
    log_of_sum,
)
from roundel.ops.numerics.float_fallback import round_to_output, to_float32

#: Exponentials are Q0.31; they lose this many bits so that their sum has room to grow.
SUM_INTEGER_BITS = 12
#: The bits of fraction in an exponent, and in the logarithm of a sum.
EXPONENT_BITS = 26


class SoftmaxBase(Unary):
    """The base of SOFTMAX and LOG_SOFTMAX, which subtract each row's maximum first."""

    signatures = tuple((dtype, dtype) for dtype in REAL_TYPES)
    ranks_values = True
    defines_channels = True

    @property
    def is_elementwise(self) -> bool:
        return False

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        if self.x.dtype is not DType.FLOAT32:
            expect_quantized(self.x, self.output)

    @property
    def rate(self) -> float:
        """How much one quantized unit of the input adds to the exponent."""
        return self.x.scale

    def has_output(self, scale: float, zero_point: int) -> bool:
        return self.output.zero_point == zero_point and abs(self.output.scale / scale - 1) <= 1e-3

    def exponents(self) -> Array:
        """Returns the Q5.26 exponent, or -2**31, for inputs 0 to 255 below the row's maximum."""
        # The factor may pass Multiplier's limit, so it is taken in two parts.
        mantissa, exponent = Multiplier.of(min(self.rate * 2**EXPONENT_BITS, INT32_MAX) / 4)
        multiplier = Multiplier(mantissa, exponent + 2)
        distances = np.arange(256)
        representable = distances <= 31 * 2.0 ** (EXPONENT_BITS - multiplier.exponent)
        scaled = multiplier.apply(np.where(representable, -distances, 0))
        return np.where(representable, scaled, -(2**31))

    def exponentials(self) -> Array:
        """Returns Q0.31 exp tables, one for each byte of the distance to the row's maximum."""
        if self.x.dtype is DType.INT16:
            exact = np.outer([1, 256], np.arange(256)) * self.rate * 2**EXPONENT_BITS
            exponents = -np.rint(np.minimum(exact, 2**31)).astype(np.int64)
        else:
            exponents = self.exponents()[np.newaxis]
        return np.where(exponents > -(2**31), fixed_point.exp_of_negative(exponents), 0)

    def weights(self, below: Array) -> Array:
        low, *high = self.exponentials()
        return doubling_high_multiply(low[below & 255], high[0][below >> 8]) if high else low[below]

    def evaluate(self, x: Array) -> Array:
        if x.size == 0:
            return x.astype(self.output.dtype.numpy)
        if self.x.dtype is DType.FLOAT32:
            wide = x.astype(np.float64)
            return np.asarray(self.from_floats(wide - wide.max(-1, keepdims=True)), np.float32)
        return self.from_quantized(x.max(-1, keepdims=True).astype(np.int64) - x)

    def from_floats(self, lowered: Array) -> Array:
        """Computes the result from the input minus its row's maximum."""
        raise NotImplementedError

    def from_quantized(self, below: Array) -> Array:
        """Computes the result from each quantized value's distance to its row's maximum."""
        raise NotImplementedError

    def stored(self, quantized: Array) -> Array:
        return activate(quantized + self.output.zero_point, Activation.NONE, self.output)


def _total(weights: Array) -> Array:
    return np.asarray(rounding_shift(weights, SUM_INTEGER_BITS).sum(-1, keepdims=True))


@operator("SOFTMAX", options="SoftmaxOptions")
class Softmax(SoftmaxBase):
    """exp(beta * x), scaled so that the last axis sums to one."""

    beta: float = 1.0

    signatures = (*SoftmaxBase.signatures, ((DType.INT8, DType.UINT8), DType.INT16))
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = FixedScale((1 / 256, -128), (1 / 32768, 0))
    one_scale = FixedScale((1 / 255, 0), (1 / 32767, 0))
    activation_kind = ActivationKind.SOFTMAX
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def check(self) -> None:
        super().check()
        expect_finite(beta=self.beta)
        if self.beta < 0:
            raise UnsupportedError("with a negative beta")

    @property
    def rate(self) -> float:
        return to_float32(self.beta) * self.x.scale

    @property
    def output_bits(self) -> int:
        return 8 * self.output.dtype.numpy.itemsize

    @property
    def has_tflite_scale(self) -> bool:
        if self.x.dtype is DType.INT16:
            return self.has_output(2.0**-15, 0)
        return self.has_output(2.0**-self.output_bits, self.output.dtype.limits[0])

    def int16_multiplier(self) -> Multiplier:
        """Returns the multiplier from the input to the exp table, where 65,535 units span 10."""
        return Multiplier.of(min(self.rate / (10 / 65535), 2.0**16))

    @staticmethod
    def int16_tables() -> Array:
        """Returns lookup tables of e**x from -10 to 0, and of 1 / (1 + x) from 0 to 1."""
        return np.stack([int16_table(np.exp, -10, 0), int16_table(lambda x: 1 / (1 + x), 0, 1)])

    def from_floats(self, lowered: Array) -> Array:
        weights = np.exp(lowered * self.beta)
        return np.asarray(weights / weights.sum(-1, keepdims=True))

    def from_quantized(self, below: Array) -> Array:
        if self.has_tflite_scale and self.x.dtype is DType.INT16:
            return self._by_int16_tables(below)
        weights = self.weights(below)
        if not self.has_tflite_scale:
            total = weights.sum(-1, keepdims=True)
            return round_to_output(
                weights.astype(np.float32) / total.astype(np.float32), self.output
            )
        total = _total(weights)
        reciprocal = fixed_point.reciprocal_of_one_plus(2 * leading_bits(total) - 2**31)
        shift = bit_length(total) + SUM_INTEGER_BITS - 1 - self.output_bits
        return self.stored(rounding_shift(doubling_high_multiply(weights, reciprocal), shift))

    def _by_int16_tables(self, below: Array) -> Array:
        exponentials, reciprocals = self.int16_tables()
        (mantissa,), (exponent,) = self.int16_multiplier()
        # All that lies beyond the table is alike, so saturating here loses nothing.
        lifted = np.minimum(below << max(exponent, 0), INT32_MAX)
        scaled = rounding_shift(doubling_high_multiply(-lifted, mantissa), max(-exponent, 0))
        weights = interpolate(exponentials, scaled + 2**16 - 1)
        total = weights.sum(-1, keepdims=True)
        reciprocal = interpolate(reciprocals, rounding_shift(leading_bits(total), 14) - 2**16)
        return self.stored(rounding_shift(weights * reciprocal, bit_length(total) - 1))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [(g - (g * y).sum(x.rank - 1, keepdims=True)) * y * self.beta]

    def tflite_scale_ratio(self) -> float:
        return 2**-26 / (self.x.scale * (self.beta or 1.0)) if self.x.dtype is DType.INT8 else 0.0


@operator("LOG_SOFTMAX", options="LogSoftmaxOptions")
class LogSoftmax(SoftmaxBase):
    """x less the logarithm of the sum of exp(x) along the last axis."""

    quantized_forms = Forms.INT8 | Forms.ONE
    tflite_scale = FixedScale((16 / 256, 127))
    activation_kind = ActivationKind.LOG_SOFTMAX
    litert = Support("float32 qint8 quint8")
    tflite_micro = Support("float32 qint8")
    tflite_versions = Versions(int8=2)

    @property
    def has_tflite_scale(self) -> bool:
        highest = self.output.dtype.limits[1]
        return self.x.dtype is not DType.INT16 and self.has_output(1 / 16, highest)

    def from_floats(self, lowered: Array) -> Array:
        return np.asarray(lowered - np.log(np.exp(lowered).sum(-1, keepdims=True)))

    def from_quantized(self, below: Array) -> Array:
        logarithm = log_of_sum(_total(self.weights(below)))
        if self.has_tflite_scale:
            exact = self.exponents()[below] - logarithm
            return self.stored(rounding_shift(exact, EXPONENT_BITS - 4))
        lowered = -below.astype(np.float32) * np.float32(self.x.scale)
        return round_to_output(
            lowered - logarithm.astype(np.float32) / 2**EXPONENT_BITS, self.output
        )

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g - y.apply("EXP") * g.sum(x.rank - 1, keepdims=True)]
