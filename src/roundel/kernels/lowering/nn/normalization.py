"""Lowers normalizations to reductions that find the statistics, and a map that applies them."""

from math import inf
from typing import NamedTuple

import numpy as np

from roundel.ir import DType, Tensor
from roundel.ir.dims import product
from roundel.kernels.arithmetic.fixed_point_functions import rsqrt_mantissa, rsqrt_shift
from roundel.kernels.arithmetic.float_fallback import as_float, round_to_output, subtract_zero_point
from roundel.kernels.arithmetic.formulas import (
    add,
    clamp,
    dequantize,
    multiply,
    rsqrt,
    square,
    subtract,
)
from roundel.kernels.arithmetic.transcendental import exp, log
from roundel.kernels.copy import Copy
from roundel.kernels.creation import WriteShape
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula, Table
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.map import Map
from roundel.kernels.reductions.fold import Average, ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.view import View, require_static
from roundel.lang import F32, F64, I32, Value, maximum, minimum
from roundel.lang.targets import Isa
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.instance_norm import FusedBatchNorm, InstanceNorm, Standardization
from roundel.ops.nn.normalization import (
    L2Normalization,
    LocalResponseNormalization,
    Normalization,
    RmsNorm,
    channel_parameters,
)
from roundel.ops.numerics.float_fallback import to_float32


def _statistic(op: Normalization, axes: tuple[int, ...], dtype: DType = DType.FLOAT32) -> View:
    return View.scratch(dtype, tuple(1 if n in axes else dim for n, dim in enumerate(op.x.shape)))


def _by_channel(
    op: Normalization, context: LoweringContext, tensor: Tensor, axis: int
) -> Expression:
    """Returns the dequantized values of a tensor that is a scalar or runs along an axis."""

    def spread(view: View) -> View:
        return view.reshaped([product(view.shape), *[1] * (op.x.rank - 1 - axis)])

    stored = spread(context.view(tensor))
    if tensor.dtype is DType.FLOAT32:
        return stored
    scales, zero_points = channel_parameters(tensor)
    numbers = View.constant(scales), View.constant(zero_points.astype(np.int32))
    return dequantize(stored, *map(spread, numbers))


def _squares(op: Normalization, average: Average | None = None) -> Reducer:
    return Reducer(ReduceOp.SUM, square(subtract_zero_point(op.x)), average, wide=True)


@Formula
def _inverse_length(_: Isa, squares: Value, least: float) -> Value:
    return 1.0 / maximum(squares.to(F32).math("sqrt"), least)


@Formula
def _times_rsqrt(
    isa: Isa, quantized: Value, mantissa: Value, shift: Value, max_cancelled: int
) -> Value:
    """Multiplies by a fixed-point inverse square root, to give seven bits of fraction.

    Up to `max_cancelled` of them come off the right shift instead of being shifted in.
    """
    cancelled = minimum(shift, max_cancelled)
    scaled = isa.high_multiply(quantized << (7 - cancelled), mantissa)
    return isa.rounding_shift(scaled, shift - cancelled)


@lowers(L2Normalization, layouts=Layouts.BORDERED, fuses_epilogue=always)
def l2_normalization(op: L2Normalization, context: LoweringContext) -> list[Kernel]:
    x, last = context.view(op.x), (op.x.rank - 1,)
    if not op.has_tflite_scale:
        factor = _statistic(op, last)
        inverse = Epilogue(factor, _inverse_length(RESULT, op.min_norm))
        real = multiply(as_float(subtract_zero_point(op.x, x)), factor)
        result = context.epilogue(round_to_output(real, op.output, op.fused_activation_function))
        return [Reduce.of(_squares(op), x, last, inverse), Map.of(result)]
    squares = _statistic(op, last, DType.INT64)
    mantissa, shift = (_statistic(op, last, DType.INT32) for _ in range(2))
    quantized = _times_rsqrt(
        subtract_zero_point(op.x, x), mantissa, shift, 7 if op.x.dtype is DType.INT8 else 0
    )
    return [
        Reduce.of(_squares(op), x, last, Epilogue(squares)),
        Map.of(Epilogue(mantissa, rsqrt_mantissa(squares))),
        Map.of(Epilogue(shift, rsqrt_shift(squares))),
        Map.of(context.epilogue(clamp(add(quantized, op.output.zero_point), *op.bounds))),
    ]


@lowers(RmsNorm, layouts=Layouts.BORDERED, fuses_epilogue=always)
def rms_norm(op: RmsNorm, context: LoweringContext) -> list[Kernel]:
    x, last = context.view(op.x), op.x.rank - 1
    factor = _statistic(op, (last,))
    inverse = Epilogue(factor, rsqrt(add(RESULT, op.scaled_epsilon(op.epsilon))))
    normal = multiply(as_float(subtract_zero_point(op.x, x)), factor)
    result = round_to_output(multiply(normal, _by_channel(op, context, op.gamma, last)), op.output)
    return [
        Reduce.of(_squares(op, Average.REAL), x, [last], inverse),
        Map.of(context.epilogue(result)),
    ]


class _Moments(NamedTuple):
    kernels: list[Kernel]
    #: The input less its mean.
    deviations: Expression
    mean: Expression
    variance: Expression


def _strict_moments(op: Standardization, x: View) -> _Moments:
    """Computes the mean and variance in two passes, as the operator's decomposition does."""
    axes = op.normalized_axes
    mean, variance = _statistic(op, axes), _statistic(op, axes)
    passes: list[tuple[Expression, View]] = [
        (RESULT, mean),
        (square(subtract(RESULT, mean)), variance),
    ]
    kernels: list[Kernel] = [
        Reduce.of(Reducer(ReduceOp.SUM, term, Average.REAL), x, axes, Epilogue(statistic))
        for term, statistic in passes
    ]
    return _Moments(kernels, subtract(x, mean), mean, variance)


def _moments(op: Standardization, x: View) -> _Moments:
    """Computes the mean and variance about a first estimate of the mean, to limit cancellation."""
    axes, is_float = op.normalized_axes, op.x.dtype is DType.FLOAT32
    if is_float and op.node.strict:
        return _strict_moments(op, x)
    estimate = _statistic(op, axes, DType.FLOAT32 if is_float else DType.INT32)
    residual, variance = _statistic(op, axes), _statistic(op, axes)
    offset = subtract(RESULT, estimate)
    spread = clamp(subtract(RESULT, square(residual)), 0.0, inf)
    passes: list[tuple[Expression, Average, Epilogue]] = [
        (RESULT, Average.REAL if is_float else Average.ROUNDED, Epilogue(estimate)),
        (offset, Average.REAL, Epilogue(residual)),
        (square(offset), Average.REAL, Epilogue(variance, spread)),
    ]
    kernels: list[Kernel] = [
        Reduce.of(Reducer(ReduceOp.SUM, term, average, wide=True), x, axes, epilogue)
        for term, average, epilogue in passes
    ]
    deviations = subtract(as_float(subtract(x, estimate)), residual)
    return _Moments(kernels, deviations, add(as_float(estimate), residual), variance)


def _standardize(
    op: Standardization, context: LoweringContext, moments: _Moments, activation: Activation
) -> list[Kernel]:
    factor = _statistic(op, op.normalized_axes)
    inverse = rsqrt(add(moments.variance, op.scaled_epsilon(op.epsilon)))
    gamma, beta = (_by_channel(op, context, t, op.channel_axis) for t in (op.gamma, op.beta))
    real = add(multiply(multiply(moments.deviations, factor), gamma), beta)
    result = context.epilogue(round_to_output(real, op.output, activation))
    return [*moments.kernels, Map.of(Epilogue.of(factor, inverse)), Map.of(result)]


@lowers(InstanceNorm, layouts=Layouts.BORDERED, fuses_epilogue=always)
def instance_norm(op: InstanceNorm, context: LoweringContext) -> list[Kernel]:
    return _standardize(op, context, _moments(op, context.view(op.x)), op.fused_activation_function)


@Formula
def _bessel_correction(_: Isa, count: Value) -> Value:
    return (count.to(F64) / maximum(count - 1, 1).to(F64)).to(F32)


@lowers(FusedBatchNorm, fuses_epilogue=lambda op: len(op.outputs) == 1)
def batch_norm(op: FusedBatchNorm, context: LoweringContext) -> list[Kernel]:
    x = context.view(op.x)
    if op.is_training:
        moments = _moments(op, x)
    else:
        assert op.mean and op.variance
        mean, variance = (
            _by_channel(op, context, t, op.channel_axis) for t in (op.mean, op.variance)
        )
        moments = _Moments([], subtract(x, mean), mean, variance)
    kernels = _standardize(op, context, moments, Activation.NONE)
    count = product(op.x.shape[axis] for axis in op.normalized_axes)
    correction: Expression = 1.0
    if isinstance(count, int):
        correction = op.correction
    elif op.is_training and len(op.outputs) > 1:
        stored = View.scratch(DType.INT64, (1,))
        kernels.append(WriteShape((count,), stored))
        correction = _bessel_correction(stored.at(0))
    unbiased = multiply(moments.variance, correction)
    statistics = moments.mean, unbiased, moments.mean, moments.variance
    shape = _statistic(op, op.normalized_axes).shape
    for tensor, statistic in zip(op.outputs[1:], statistics, strict=False):
        kernels.append(Map.of(Epilogue.of(context.view(tensor).reshaped(shape), statistic)))
    return [*kernels, *(Copy.filling(context.view(tensor), 0) for tensor in op.outputs[5:])]


@Formula
def _power_from_tables(isa: Isa, base: Value, of_twos: Table, of_mantissas: Table) -> Value:
    def read(table: Table, places: Value) -> Value:
        return isa.look_up(table.pointer(base.builder), places)

    bits, rest_bits = base.bitcast(I32), 23 - LocalResponseNormalization.TABLE_BITS
    entry = (bits & (2**23 - 1)) >> rest_bits
    fraction = (bits & (2**rest_bits - 1)).to(F32) * 2.0**-rest_bits
    low, high = read(of_mantissas, entry), read(of_mantissas, entry + 1)
    power: Value = (high - low) * fraction + low
    return power * read(of_twos, (bits >> 23) & 255)


@lowers(LocalResponseNormalization, layouts=Layouts.UNSIGNED, fuses_epilogue=always)
def local_response(op: LocalResponseNormalization, context: LoweringContext) -> list[Kernel]:
    x, last = context.view(op.x), op.x.rank - 1
    depth = require_static(op.x.shape[last])
    padded = View.scratch(op.x.dtype, (*op.x.shape[:last], depth + 2 * op.reach))
    windows = padded.restrided((*op.x.shape, 2 * op.reach + 1), (*padded.strides, 1))
    base = add(multiply(as_float(RESULT), op.weight), to_float32(op.bias))
    real = as_float(subtract_zero_point(op.x, x))
    if op.x.dtype is not DType.FLOAT32:
        real = multiply(real, _power_from_tables(base, *map(Table.of, op.power_tables())))
    elif op.beta == 0.5:
        real = multiply(real, rsqrt(base))
    elif op.beta:
        real = multiply(real, exp(multiply(log(base), -op.beta)))
    return [
        Copy.filling(padded, op.x.zero_point),
        Copy.of(x, padded.sliced(last, op.reach, depth)),
        Reduce.of(
            _squares(op),
            windows,
            [last + 1],
            context.epilogue(round_to_output(real, op.output, unit=op.unit)),
        ),
    ]
