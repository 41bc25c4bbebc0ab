"""Lowers casts, quantization and dequantization to elementwise expressions."""

import numpy as np

from roundel.ir import DType
from roundel.kernels.arithmetic import casts, formulas
from roundel.kernels.arithmetic.lookup_tables import by_table
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.arithmetic.rescale import dequantized, quantized, requantized
from roundel.kernels.control import Action
from roundel.kernels.expression import Apply, Expression
from roundel.kernels.kernel import map_views
from roundel.kernels.lowering.registry import (
    EXPRESSIONS,
    LoweringContext,
    always,
    expresses,
    lowers,
)
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.ops.math import conversion as ops

_OF_COMPLEX = {
    ops.Real: casts.real_part,
    ops.Imag: casts.imaginary_part,
    ops.ComplexAbs: casts.magnitude,
}


def _has_channels_last(op: ops.PerChannelConversion) -> bool:
    return not op.axes_after_channels


@expresses(ops.Quantize, when=_has_channels_last)
def quantize(op: ops.Quantize, x: Expression) -> Expression:
    if op.x.dtype is DType.FLOAT32:
        return quantized(x, op.output)
    if all(end.dtype.numpy.itemsize == end.scales.size == 1 for end in op.quantized_tensors):
        return by_table(op.evaluate, x, op.x.dtype)
    return requantized(x, op.x, op.output)


@expresses(ops.Dequantize, when=_has_channels_last)
def dequantize(op: ops.Dequantize, x: Expression) -> Expression:
    if op.x.dtype is DType.FLOAT16:
        return formulas.widen_half(x)
    return dequantized(x, op.x)


@lowers(ops.Quantize, ops.Dequantize, fuses_epilogue=always)
def per_channel_conversion(op: ops.PerChannelConversion, context: LoweringContext) -> list[Action]:
    """Lowers per-channel conversion along an axis other than the last."""
    x = context.view(op.x)

    def aligned(view: View) -> View:
        return view if view is x else view.reshaped(view.shape + (1,) * op.axes_after_channels)

    return [Map.of(context.epilogue(map_views(EXPRESSIONS[op.name].express(op, x), aligned)))]


@expresses(ops.FakeQuant)
def fake_quant(op: ops.FakeQuant, x: Expression) -> Expression:
    return formulas.fake_quantize(x, *parameters(np.float32, *map(float, op.levels)))


def _without_clamp(x: Expression, least: int, greatest: int) -> Expression:
    """Drops a clamp to the limits at which the cast saturates anyway, as in ONNX's quantization."""
    for formula, limit in (formulas.minimum, greatest), (formulas.maximum, least):
        if isinstance(x, Apply) and x.formula is formula:
            inner, bound = x.arguments
            if isinstance(bound, View) and bound.value is not None and (bound.value == limit).all():
                x = inner
    return x


@expresses(ops.Cast)
def cast(op: ops.Cast, x: Expression) -> Expression:
    if op.x.dtype is DType.FLOAT32 and op.output.dtype in (DType.INT8, DType.UINT8):
        x = _without_clamp(x, *op.output.dtype.limits)
    return x if op.x.dtype is op.output.dtype else casts.cast(op.x.dtype, op.output.dtype)(x)


@expresses(*_OF_COMPLEX)
def of_complex(op: ops.ComplexToReal, z: Expression) -> Expression:
    return _OF_COMPLEX[type(op)](z)
