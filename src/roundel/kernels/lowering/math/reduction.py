"""Lowers reductions and cumulative sums to the reduce and scan kernels."""

from math import inf

import numpy as np

from roundel.ir import DType
from roundel.kernels.arithmetic.fixed_point_functions import shifted_half_away
from roundel.kernels.arithmetic.float_fallback import subtract_zero_point
from roundel.kernels.arithmetic.formulas import as_int32, clamp, subtract
from roundel.kernels.arithmetic.requantize import parameters, scaled, scaled_wide, scaled_wide_by
from roundel.kernels.arithmetic.rescale import rescaled, saturated
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.reductions.fold import Average, ReduceOp, Reducer
from roundel.kernels.reductions.mean_multiplier import FillSumParameters
from roundel.kernels.reductions.reduce import RescaledProduct, reduced
from roundel.kernels.reductions.scan import Scan
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Value, maximum, minimum
from roundel.lang.targets import Isa
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.ops.math import reduction
from roundel.ops.math.cumprod import Cumprod
from roundel.ops.math.reduction import Cumsum, Reduction
from roundel.ops.numerics.fixed_point import INT32_MAX, wrap32


def _reduce(
    op: Reduction, context: LoweringContext, reducer: Reducer, result: Expression
) -> list[Kernel]:
    return reduced(
        context.target, reducer, context.view(op.x), op.reduced_axes, context.epilogue(result)
    )


@lowers(reduction.ReduceAny, reduction.ReduceAll, reduction.All, fuses_epilogue=always)
def logical(op: Reduction, context: LoweringContext) -> list[Kernel]:
    reduce_op = ReduceOp.MAX if isinstance(op, reduction.ReduceAny) else ReduceOp.MIN
    return _reduce(op, context, Reducer(reduce_op), clamp(RESULT, 0, 1))


@lowers(reduction.ReduceMax, reduction.ReduceMin, layouts=Layouts.BORDERED, fuses_epilogue=always)
def extreme(op: reduction.ReduceMinMax, context: LoweringContext) -> list[Kernel]:
    reduce_op = ReduceOp.MAX if isinstance(op, reduction.ReduceMax) else ReduceOp.MIN
    least, greatest = op.limits
    if op.x.dtype is DType.FLOAT32:
        least, greatest = (least, inf) if reduce_op is ReduceOp.MAX else (-inf, greatest)
    result = clamp(RESULT, least, greatest)
    return _reduce(op, context, Reducer(reduce_op), rescaled(result, op.x, op.output))


def _quantized_sum_of_any_count(op: reduction.Sum, context: LoweringContext) -> list[Kernel]:
    (mantissa,), (exponent,) = op.multiplier(count=1)
    constants = View.constant(np.array([op.x.zero_point, mantissa, exponent], np.int64))
    table = View.scratch(DType.INT64, (6,))
    zero_points, *factor = map(table.at, range(6))
    result = saturated(scaled_wide_by(subtract(RESULT, zero_points), *factor), op.output)
    fill = FillSumParameters(op.count, isinstance(op, reduction.Mean), constants, table)
    return [fill, *_reduce(op, context, Reducer(ReduceOp.SUM, wide_total=True), result)]


@lowers(reduction.Sum, reduction.Mean, layouts=Layouts.BORDERED, fuses_epilogue=always)
def sum_or_mean(op: reduction.Sum, context: LoweringContext) -> list[Kernel]:
    if op.x.dtype in QUANTIZED_TYPES:
        if not isinstance(count := op.count, int):
            return _quantized_sum_of_any_count(op, context)
        least, greatest = op.x.dtype.limits
        largest = max(op.x.zero_point - least, greatest - op.x.zero_point)
        if count * largest > INT32_MAX:
            rescaled_sum = scaled_wide(RESULT, op.multiplier(count))
            reducer = Reducer(ReduceOp.SUM, subtract_zero_point(op.x), wide=True)
            return _reduce(op, context, reducer, saturated(rescaled_sum, op.output))
        sums = subtract(RESULT, *parameters(np.int32, wrap32(count * op.x.zero_point)))
        rescaled_sum = scaled(sums, op.multiplier(max(count, 1)))
        return _reduce(op, context, Reducer(ReduceOp.SUM), saturated(rescaled_sum, op.output))
    if not isinstance(op, reduction.Mean):
        return _reduce(op, context, Reducer(ReduceOp.SUM), RESULT)
    if op.x.dtype is DType.FLOAT32:
        return _reduce(op, context, Reducer(ReduceOp.SUM, average=Average.REAL), RESULT)
    result = as_int32(RESULT) if op.x.dtype is DType.INT32 else RESULT
    return _reduce(
        op, context, Reducer(ReduceOp.SUM, average=Average.TOWARD_ZERO, wide=True), result
    )


@lowers(reduction.ReduceProd, layouts=Layouts.BORDERED)
def product(op: reduction.ReduceProd, context: LoweringContext) -> list[Kernel]:
    if op.x.dtype not in QUANTIZED_TYPES:
        return _reduce(op, context, Reducer(ReduceOp.PRODUCT), RESULT)
    if not (count := require_static(op.count)):
        return [Copy.filling(context.view(op.output), op.stored_one)]
    x, epilogue = context.view(op.x), context.epilogue(saturated(RESULT, op.output))
    return [RescaledProduct.of(x, op.reduced_axes, epilogue, op.x.zero_point, *op.step(count))]


@Formula
def _scaled_running_sum(_: Isa, sums: Value, mantissa: int, shift: int) -> Value:
    bounded = minimum(maximum(sums, -INT32_MAX), INT32_MAX)
    lost = 31 - Cumsum.HEADROOM
    rescaled_sum = shifted_half_away((bounded * mantissa + (1 << (lost - 1))) >> lost, shift)
    return minimum(maximum(rescaled_sum, -(2**30)), 2**30).to(I32)


@lowers(Cumsum, layouts=Layouts.UNSIGNED)
def running_sum(op: Cumsum, context: LoweringContext) -> list[Kernel]:
    x, output = (context.view(tensor).reshaped(op.outer_axis_inner) for tensor in (op.x, op.output))
    reducer, epilogue = Reducer(ReduceOp.SUM), Epilogue(output)
    if op.x.dtype in QUANTIZED_TYPES:
        (mantissa,), (exponent,) = op.multiplier()
        reducer = Reducer(ReduceOp.SUM, subtract_zero_point(op.x), wide=True)
        rescaled_sum = _scaled_running_sum(RESULT, int(mantissa), -int(exponent))
        epilogue = Epilogue.of(output, saturated(rescaled_sum, op.output))
    return [Scan(x, epilogue, reducer, op.exclusive, op.reverse)]


@lowers(Cumprod)
def running_product(op: Cumprod, context: LoweringContext) -> list[Kernel]:
    x, output = (context.view(tensor).reshaped(op.outer_axis_inner) for tensor in (op.x, op.output))
    return [Scan(x, Epilogue(output), Reducer(ReduceOp.PRODUCT), op.exclusive, op.reverse)]
