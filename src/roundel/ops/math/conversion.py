"""Declares casts, and quantization, dequantization and requantization."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Node, Tensor
from roundel.ir.dtypes import INTERFACE_TYPES
from roundel.lang.interpreter import interpret
from roundel.lang.libm.hypot import hypot
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    MOVABLE_TYPES,
    QUANTIZED_TYPES,
    expect,
    expect_quantized,
    expect_quantized_weights,
    has_scale,
    resolve_axis,
)
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.math.elementwise import Unary, same_type, zero_points_of
from roundel.ops.numerics.fixed_point import Multiplier, round_half_away, wrap32

_STORED_TYPES = (*QUANTIZED_TYPES, DType.INT32)


def round_to_integers(quantized: npt.ArrayLike) -> Array:
    """Rounds with ties away from zero, and clamps to near int32's range. NaN becomes zero."""
    return round_half_away(np.clip(np.nan_to_num(quantized), -(2**33), 2**33)).astype(np.int64)


class Requantization(NamedTuple):
    """Converts quantized values from one scale and zero point to another.

    Each field holds one number, or one for each channel.
    """

    source_zero_point: Array
    multiplier: Multiplier
    zero_point: Array
    dtype: DType

    @classmethod
    def between(cls, source: Tensor, destination: Tensor) -> "Requantization":
        ratio = source.scales.astype(np.float64) / destination.scales
        zero_points = zero_points_of(source), zero_points_of(destination)
        return cls(zero_points[0], Multiplier.of(ratio), zero_points[1], destination.dtype)

    @property
    def may_overflow_int32(self) -> bool:
        """Whether the product must be taken in 64 bits, rounded by `wide_shift` and saturated."""
        return self.dtype is DType.INT32 and bool(self.multiplier.left_shift.any())

    @property
    def wide_shift(self) -> Array:
        return np.asarray(np.maximum(31 - self.multiplier.exponent, 0))

    def apply(self, x: Array) -> Array:
        quantized = wrap32(x.astype(np.int64) - self.source_zero_point)
        if self.may_overflow_int32:
            scaled = (
                quantized * self.multiplier.mantissa + (1 << self.wide_shift >> 1)
            ) >> self.wide_shift
            stored = scaled + self.zero_point
        else:
            stored = wrap32(self.multiplier.apply(quantized) + self.zero_point)
        stored = np.clip(stored, *self.dtype.limits)
        return np.asarray(stored, self.dtype.numpy).reshape(x.shape)


def needs_rescaling(source: Tensor, destination: Tensor) -> bool:
    """Checks whether a quantized value would change its meaning if it were copied unchanged.

    Raises ModelError if it would and the scales are unusable, so call it from `check` too.
    """
    if not all(has_scale(end) and end.scales.size == 1 for end in (source, destination)):
        return False
    same_scale = abs(source.scale - destination.scale) <= 1e-6 * destination.scale
    same_zero = source.zero_point == destination.zero_point
    if same_scale and same_zero and source.dtype is destination.dtype:
        return False
    expect_quantized(source, destination)
    return True


def rescale(x: Array, source: Tensor, destination: Tensor) -> Array:
    """Requantizes values of `source` to the scale of `destination`, as QUANTIZE does."""
    if not needs_rescaling(source, destination):
        return x
    return Requantization.between(source, destination).apply(x)


class PerChannelConversion(Unary):
    """A conversion whose integer tensors may have a scale and zero point for each channel."""

    exact_in_floats = True
    keeps_range = True

    @property
    def quantized_tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.x, self.output) if tensor.dtype in _STORED_TYPES]

    @property
    def axes_after_channels(self) -> int:
        axes = {
            # Files name the weights' axis for a bias too.
            resolve_axis(end.quantization.axis, self.x) if self.x.rank != 1 else 0
            for end in self.quantized_tensors
            if end.quantization and end.scales.size > 1
        }
        if len(axes) > 1:
            raise UnsupportedError("between scales along different axes")
        return self.x.rank - 1 - axes.pop() if axes else 0

    def check(self) -> None:
        for end in self.quantized_tensors:
            if end.is_quantized and end.scales.size > 1:
                axis = self.x.rank - 1 - self.axes_after_channels
                expect_quantized_weights(replace(end, shape=self.x.shape), axis)
            else:
                expect_quantized(end)
            zero_points_of(end)

    def evaluate(self, x: Array) -> Array:
        if not self.axes_after_channels:
            return self.convert(x)
        axis = -1 - self.axes_after_channels
        return np.moveaxis(self.convert(np.moveaxis(x, axis, -1)), -1, axis)

    def convert(self, x: Array) -> Array:
        """Converts values whose channels, if any, are along the last axis."""
        raise NotImplementedError

    def vmap(self, batch: Batch) -> BatchResults:
        is_per_channel = any(tensor.scales.size > 1 for tensor in self.quantized_tensors)
        return None if is_per_channel else super().vmap(batch)


@operator("QUANTIZE", options="QuantizeOptions")
class Quantize(PerChannelConversion):
    """x / scale with ties away from zero, plus the zero point, saturated. NaN counts as zero."""

    signatures = (((DType.FLOAT32, *_STORED_TYPES), _STORED_TYPES),)
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        super().check()
        expect(self.output.scales.all(), f"tensor {self.output} has a scale of 0")
        if self.x.dtype is not DType.FLOAT32:
            Requantization.between(self.x, self.output)

    def convert(self, x: Array) -> Array:
        if self.x.dtype is not DType.FLOAT32:
            return Requantization.between(self.x, self.output).apply(x)
        stored = round_to_integers(x / self.output.scales.squeeze()) + zero_points_of(self.output)
        return np.asarray(np.clip(stored, *self.output.dtype.limits), self.output.dtype.numpy)


@operator("DEQUANTIZE", options="DequantizeOptions")
class Dequantize(PerChannelConversion):
    """scale * (x - zero_point), or float16 as float32"""

    signatures = (((DType.FLOAT16, *_STORED_TYPES), DType.FLOAT32),)
    litert = Support("float16 qint8 quint8 qint16")
    tflite_micro = Support("qint8 quint8 qint16")

    def check_types(self) -> None:
        # Blockwise codes arrive decoded.
        if not (self.x.blocks and self.x.is_decoded and self.output.dtype is DType.FLOAT32):
            super().check_types()

    def convert(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            return x.astype(np.float32, copy=False)
        quantized = np.subtract(x, zero_points_of(self.x).astype(np.int32), dtype=np.int32)
        return np.asarray(quantized.astype(np.float32) * self.x.scales.squeeze())


@operator("FAKE_QUANT", options="FakeQuantOptions")
class FakeQuant(Unary):
    """x at the nearest of 2**num_bits levels from min to max, which move so that one is zero."""

    min: float = 0.0
    max: float = 0.0
    num_bits: int = 8
    narrow_range: bool = False

    signatures = same_type(2, DType.FLOAT32)
    keeps_range = True
    litert = Support()

    def check(self) -> None:
        bits = self.num_bits
        expect(2 <= bits <= 16, f"option `num_bits` is {bits}, but must be from 2 to 16")
        expect(
            self.min < self.max and all(map(isfinite, self.levels)),
            f"options `min` and `max` are {self.min:g} and {self.max:g}, which is no usable range",
        )

    @property
    def levels(self) -> tuple[np.float32, np.float32, np.float32, np.float32]:
        """The lowest level, the highest, the step between levels and its reciprocal."""
        first, last = np.float32(self.narrow_range), np.float32(2**self.num_bits - 1)
        with np.errstate(all="ignore"):
            step = (np.float32(self.max) - np.float32(self.min)) / (last - first)
            zero = np.clip(first - np.float32(self.min) / step, first, last)
            zero = np.float32(round_half_away(zero))
            return (first - zero) * step, (last - zero) * step, step, np.float32(1) / step

    def evaluate(self, x: Array) -> Array:
        lowest, highest, step, per_unit = self.levels
        level = round_half_away((np.clip(x, lowest, highest) - lowest) * per_unit)
        return np.asarray(level.astype(np.float32) * step + lowest)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        """Straight through the rounding, as training for quantization takes it."""
        lowest, highest, *_ = map(float, self.levels)
        return [where(x < lowest, 0, where(x > highest, 0, g))]


@operator("CAST", options="CastOptions")
class Cast(Unary):
    """x in another type, ignoring scales. Integers wrap; floats truncate and saturate, NaN to 0."""

    signatures = (
        (MOVABLE_TYPES, MOVABLE_TYPES),
        (INTERFACE_TYPES, DType.FLOAT32),
        (DType.FLOAT32, INTERFACE_TYPES),
    )
    exact_in_floats = True
    keeps_range = True
    ignores_scales = True
    litert = Support("numbers float16 float64 uint16 uint32 bool complex64")
    tflite_micro = Support("float32 8 16 int32 uint32 bool")

    @property
    def permutable_inputs(self) -> Sequence[int]:
        """TRANSPOSE takes neither float64 nor bfloat16."""
        return [0] if {self.x.dtype, self.output.dtype}.isdisjoint(INTERFACE_TYPES) else []

    def evaluate(self, x: Array) -> Array:
        dtype = self.output.dtype.numpy
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            x = x.real
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x.astype(dtype)
        least, greatest = self.output.dtype.limits
        wide = np.nan_to_num(x.astype(np.float64))
        over = wide >= float(greatest + 1)
        inside = np.where(over, 0, np.maximum(wide, float(least))).astype(dtype)
        return np.where(over, dtype.type(greatest), inside)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g]


def gives_bfloat16(node: Node) -> bool:
    """Such a node is not folded, since a constant of that type is read as float32."""
    return any(tensor.dtype is DType.BFLOAT16 for tensor in node.outputs)


class ComplexToReal(Unary):
    """The base of operators that take complex numbers and give real ones."""

    signatures = ((DType.COMPLEX64, DType.FLOAT32),)


@operator("REAL")
class Real(ComplexToReal):
    """The real part."""

    litert = Support()

    def evaluate(self, x: Array) -> Array:
        return x.real


@operator("IMAG")
class Imag(ComplexToReal):
    """The imaginary part."""

    litert = Support()

    def evaluate(self, x: Array) -> Array:
        return x.imag


@operator("COMPLEX_ABS")
class ComplexAbs(ComplexToReal):
    """The distance from zero."""

    litert = Support()

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.hypot(x.real, x.imag))

    def evaluate_strict(self, x: Array) -> Array:
        return interpret(hypot, np.array(x.real), np.array(x.imag))
