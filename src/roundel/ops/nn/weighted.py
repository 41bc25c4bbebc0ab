"""Defines the base of convolutions and FULLY_CONNECTED, in float, hybrid and integer forms."""

from enum import Enum, auto
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_quantized,
    expect_quantized_weights,
    expect_rank,
)
from roundel.ops.core.declaration import TypeSignature
from roundel.ops.core.fused_activation import Activated, without_zero_point
from roundel.ops.core.traits import Forms
from roundel.ops.core.value import Value
from roundel.ops.numerics.fixed_point import Multiplier
from roundel.ops.numerics.hybrid import quantize_rows

_FLOATS = (DType.FLOAT32, DType.FLOAT16)
_BYTES = (DType.INT8, DType.UINT8)
#: The types of the input, the weights, the bias and the output.
WEIGHTED_TYPES: tuple[TypeSignature, ...] = (
    (DType.FLOAT32, (*_FLOATS, *_BYTES, DType.INT16), _FLOATS, DType.FLOAT32),
    (DType.INT8, DType.INT8, DType.INT32, (DType.INT8, DType.INT16)),
    (DType.UINT8, DType.UINT8, DType.INT32, (DType.UINT8, DType.INT16)),
    (DType.INT16, (DType.INT8, DType.INT16), (DType.INT32, DType.INT64), DType.INT16),
)
#: With this exponent, any sum but zero saturates an int16 output.
_MAX_WIDE_EXPONENT = 18
#: The largest sum whose product with a 16-bit mantissa fits in 64 bits.
_MAX_WIDE_SUM = 2**48 - 1


class Arithmetic(Enum):
    """The kind of arithmetic that a layer's types call for."""

    #: Weights that are not float32 are turned into it.
    FLOAT = auto()
    #: Weights are int8, and inputs are quantized dynamically on each run.
    HYBRID = auto()
    #: Accumulators have 32 bits, and wrap.
    INTEGER = auto()
    #: Accumulators have 64 bits.
    WIDE = auto()


class Int64Requantization(NamedTuple):
    """TFLite's requantization of 64-bit accumulators: a 16-bit mantissa and one rounding shift."""

    mantissa: Array
    shift: Array
    #: Sums are clamped to this magnitude, where the output is saturated and nothing overflows.
    limit: Array

    @classmethod
    def of(cls, multiplier: Multiplier) -> "Int64Requantization":
        exponent = np.minimum(multiplier.exponent, _MAX_WIDE_EXPONENT)
        mantissa = np.minimum((multiplier.mantissa + 2**15) >> 16, 2**15 - 1)
        shift = np.maximum(15 - exponent, 1)
        limit = np.minimum(1 << (30 - exponent), _MAX_WIDE_SUM)
        return cls(mantissa << (shift + exponent - 15), shift, limit)


class WeightedSum(Activated):
    """A layer that sums inputs times weights, and adds a bias for each output channel.

    Subclasses declare `x`, `weights` and `bias`, in the order that their operator has them.
    """

    weights_rank: ClassVar[int] = 4
    channel_axis: ClassVar[int] = 0
    #: Whether TFLite has a kernel for int16 inputs that accumulates in 32 bits.
    has_narrow_16x8_kernel: ClassVar[bool] = True

    learned_inputs = ("weights", "bias")
    defines_channels = True

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, the weights and the bias."""
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        x, weights, bias = self.operands
        expect_rank(weights, self.weights_rank)
        if bias is not None:
            expect_equal("the output channel count", weights, self.channels, bias, bias.size)
        if weights.dtype not in _FLOATS:
            expect_quantized_weights(weights, self.channel_axis)
            least, greatest = weights.dtype.limits
            zero_points = self.weight_zero_points
            expect(
                zero_points.size in (1, weights.scales.size)
                and ((least <= zero_points) & (zero_points <= greatest)).all(),
                f"tensor {weights} should have a zero point within its type for each scale",
            )
        if x.dtype is not DType.FLOAT32:
            expect_quantized(x, self.output)

    @property
    def arithmetic(self) -> Arithmetic:
        x, weights, bias = self.operands
        if x.dtype is DType.FLOAT32:
            # Early converters wrote a hybrid layer's int8 weights under the type uint8.
            mislabelled = (
                weights.file_dtype is DType.UINT8
                and self.weight_zero_points.tolist() == [0]
                and weights.scales.size == 1
            )
            return (
                Arithmetic.HYBRID
                if weights.dtype is DType.INT8 or mislabelled
                else Arithmetic.FLOAT
            )
        if x.dtype is not DType.INT16:
            return Arithmetic.INTEGER
        # A 16x8 layer asks for 32-bit accumulators by having an int32 bias.
        is_narrow = weights.dtype is DType.INT8 and bias is not None and bias.dtype is DType.INT32
        return Arithmetic.INTEGER if is_narrow and self.has_narrow_16x8_kernel else Arithmetic.WIDE

    @property
    def channels(self) -> Dim:
        return self.operands[1].shape[self.channel_axis]

    @property
    def weight_zero_points(self) -> Array:
        """Signed filters are symmetric by definition: engines ignore what the file says."""
        weights = self.operands[1]
        if weights.dtype is DType.UINT8 and weights.quantization:
            stated = weights.quantization.zero_points
            return stated if stated.size else np.zeros(1, np.int64)
        return np.zeros(1, np.int64)

    @property
    def quantizes_asymmetrically(self) -> bool:
        """Whether a hybrid layer quantizes its input with a zero point."""
        return self.operands[1].scales.size > 1

    @property
    def has_shuffled_weights(self) -> bool:
        """Whether `plain_weights` also has to reorder the weights."""
        return False

    @property
    def hybrid_axes(self) -> int:
        """The trailing axes of the input that share a scale in a hybrid layer."""
        return 3

    def multiplier(self) -> Multiplier:
        x, weights, _ = self.operands
        return Multiplier.of(x.scale * weights.scales.astype(np.float64) / self.output.scale)

    def along_channels(self, values: Array) -> Array:
        """Reshapes per-channel values so that they broadcast against the weights."""
        return values.reshape(-1, *[1] * (self.weights_rank - 1 - self.channel_axis))

    def plain_weights(self, stored: Array) -> Array:
        """Returns the weights minus their zero points, and dequantized for float arithmetic."""
        if stored.dtype.kind == "f":
            return stored.astype(np.float32, copy=False)
        if self.arithmetic is Arithmetic.HYBRID:
            return stored.view(np.int8)
        zero_points = self.along_channels(self.weight_zero_points).astype(np.int16)
        quantized = stored.astype(np.int16) - zero_points
        if self.arithmetic is Arithmetic.FLOAT:
            return np.asarray(quantized * self.along_channels(self.operands[1].scales), np.float32)
        return np.asarray(quantized)

    def sums(self, x: Array, weights: Array) -> Array:
        """Returns the accumulators, from float64 operands whose zero points are subtracted."""
        raise NotImplementedError

    def evaluate_layer(self, x: Array, weights: Array, bias: Array | None) -> Array:
        """Evaluates the layer. It accumulates in float64, which holds integer sums exactly."""
        source, stored, _ = self.operands
        weights = self.plain_weights(weights).astype(np.float64)
        offsets = 0 if bias is None else bias.reshape(-1)
        if self.arithmetic is Arithmetic.FLOAT:
            return self.activate(self.sums(x.astype(np.float64), weights) + offsets)
        if self.arithmetic is Arithmetic.HYBRID:
            leading = x.shape[: x.ndim - self.hybrid_axes]
            rows = x.reshape(*leading, prod(x.shape[len(leading) :]))
            quantized, scales = quantize_rows(rows, asymmetric=self.quantizes_asymmetrically)
            sums = self.sums(quantized.reshape(x.shape).astype(np.float64), weights)
            scales = scales.reshape(*leading, *[1] * self.hybrid_axes)
            return self.activate(sums * scales * stored.scales + offsets)
        sums = (
            self.sums(without_zero_point(x, source).astype(np.float64), weights).astype(np.int64)
            + offsets
        )
        if self.arithmetic is Arithmetic.INTEGER:
            return self.requantize(sums, self.multiplier())
        return self.activate(requantize_int64(sums, self.multiplier(), self.output.zero_point))

    def real_weights(self, weights: Value) -> Value:
        """For a derivative, which takes no notice of how a hybrid layer rounds its input."""
        if weights.tensor.value is not None:
            plain = self.plain_weights(weights.tensor.value)
            if self.arithmetic is Arithmetic.HYBRID:
                plain = plain * self.along_channels(weights.tensor.scales)
            return weights.builder.value(plain.astype(np.float32, copy=False))
        if weights.tensor.dtype is not DType.FLOAT32:
            raise UnsupportedError(f"with {weights.tensor.dtype} weights that come at run time")
        return weights

    @staticmethod
    def bias_gradient(g: Value, bias: Value | None) -> Value | None:
        return bias and g.sum(range(g.rank - 1), keepdims=True).reshape(bias.shape)

    def tflite_scale_ratio(self) -> float:
        """LiteRT's default kernels take multipliers below 256."""
        x, weights, *_ = self.operands
        return x.scale * float(weights.scales.max()) / self.output.scale / 256


def requantize_int64(sums: Array, multiplier: Multiplier, zero_point: int) -> Array:
    mantissa, shift, limit = Int64Requantization.of(multiplier)
    products = np.clip(sums, -limit, limit) * mantissa
    return np.asarray(((products + (1 << (shift - 1))) >> shift) + zero_point)


class Weighted(WeightedSum):
    x: Tensor
    weights: Tensor
    bias: Tensor | None

    signatures = WEIGHTED_TYPES
    quantized_forms = Forms.ALL_INTEGER | Forms.HYBRID

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.x, self.weights, self.bias

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Array:
        return self.evaluate_layer(x, weights, bias)
