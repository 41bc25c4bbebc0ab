"""Lowers max, average and L2 pooling to windowed reductions."""

from roundel.ir import DType
from roundel.kernels.arithmetic.float_fallback import round_to_output, subtract_zero_point
from roundel.kernels.arithmetic.formulas import as_int32, clamp, sqrt, square
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.images.pool import Pool, PoolWithIndices
from roundel.kernels.images.separable_pool import separable_pool
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.reductions.fold import Average, ReduceOp, Reducer
from roundel.kernels.reductions.reduce import reduced
from roundel.ops.nn import pooling


def _window(op: pooling.Pooling, context: LoweringContext) -> Window:
    return Window.over(
        context.view(op.x), op.output.shape[1:3], op.window_axes, op.padding_mode, context.padding
    )


def _pooled(
    op: pooling.Pool, context: LoweringContext, reducer: Reducer, result: Expression
) -> list[Kernel]:
    operands = _window(op, context), context.epilogue(result), reducer
    return separable_pool(context.target, *operands) or [Pool(*operands)]


def _is_global(op: pooling.Pool) -> bool:
    return op.output.shape[1:3] == (1, 1) and op.x.shape[1:3] == (op.filter_height, op.filter_width)


@lowers(pooling.MaxPool2D, layouts=Layouts.BORDERED, fuses_epilogue=always, takes_slices=always)
def max_pool(op: pooling.MaxPool2D, context: LoweringContext) -> list[Kernel]:
    result = clamp(rescaled(RESULT, op.x, op.output), *op.bounds)
    return _pooled(op, context, Reducer(ReduceOp.MAX), result)


@lowers(pooling.AveragePool2D, layouts=Layouts.BORDERED, fuses_epilogue=always, takes_slices=always)
def average_pool(op: pooling.AveragePool2D, context: LoweringContext) -> list[Kernel]:
    largest_sum = op.filter_height * op.filter_width * 256**op.x.dtype.numpy.itemsize
    wide = largest_sum >= 2**31
    if op.averages_stored_values:
        average = Average.ROUNDED_SMALL if largest_sum < 2**23 else Average.ROUNDED
        reducer = Reducer(ReduceOp.SUM, RESULT, average, wide)
        result: Expression = clamp(as_int32(RESULT), *op.bounds)
    else:
        reducer = Reducer(ReduceOp.SUM, subtract_zero_point(op.x), Average.REAL, wide)
        result = round_to_output(RESULT, op.output, op.fused_activation_function, op.unit)
    may_reorder = op.x.dtype is DType.FLOAT32 and not context.target.options.strict
    if context.target.options.threads > 1 and may_reorder and _is_global(op):
        mean = Reducer(ReduceOp.SUM, average=Average.REAL)
        return reduced(context.target, mean, context.view(op.x), [1, 2], context.epilogue(result))
    return _pooled(op, context, reducer, result)


@lowers(pooling.L2Pool2D, layouts=Layouts.BORDERED, fuses_epilogue=always)
def l2_pool(op: pooling.L2Pool2D, context: LoweringContext) -> list[Kernel]:
    reducer = Reducer(ReduceOp.SUM, square(subtract_zero_point(op.x)), Average.REAL, wide=True)
    result = round_to_output(sqrt(RESULT), op.output, op.fused_activation_function, op.unit)
    return _pooled(op, context, reducer, result)


@lowers(pooling.MaxPoolWithArgmax, layouts=Layouts.BORDERED)
def max_pool_with_argmax(op: pooling.MaxPoolWithArgmax, context: LoweringContext) -> list[Kernel]:
    values = Epilogue.of(context.view(op.output), rescaled(RESULT, op.x, op.output))
    indices = Epilogue(context.view(op.outputs[1]))
    return [PoolWithIndices(_window(op, context), values, indices, op.include_batch_in_index)]
