"""Prepares the operands of a convolution or matrix product in the types that kernels multiply."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.formulas import add, clamp, dequantize, subtract, widen_half
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.hybrid import DynamicQuantized, dot_input_for
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.ops.nn.weighted import Arithmetic, WeightedSum


class LayerOperands(NamedTuple):
    x: View
    gemm: GemmOperands
    #: Builds the epilogue from the output expression of `gemm`.
    epilogue: Callable[[Expression], Epilogue]
    #: The kernels that must run before the product.
    setup: Sequence[Kernel]
    #: The run-time zero points of a hybrid layer's x, unless they were subtracted.
    zero_points: View | None = None

    @classmethod
    def of(
        cls,
        op: WeightedSum,
        context: LoweringContext,
        x: View,
        arrange: Callable[[View], View],
        *,
        may_keep_zero_points: bool = False,
    ) -> "LayerOperands":
        """Prepares a layer. `arrange` takes the file's weights to the axes of `GemmOperands`."""
        source, weights, stored_bias = op.operands
        setup: list[Kernel] = []
        filters = arrange(_plain_weights(op, context.view(weights), setup))
        bias = (
            plain_bias(stored_bias, context, setup).reshaped([op.channels]) if stored_bias else None
        )
        if op.arithmetic is Arithmetic.FLOAT:
            return cls(x, GemmOperands(filters, bias, op.bounds), context.epilogue, setup)
        if op.arithmetic is Arithmetic.HYBRID:
            dot_input = dot_input_for(context.target.isa, filters) if may_keep_zero_points else None
            inputs = DynamicQuantized.of(
                context.target,
                x,
                op.hybrid_axes,
                asymmetric=op.quantizes_asymmetrically,
                dot_input=dot_input,
            )
            return cls.of_hybrid(op, context, inputs, filters, bias, setup)
        gemm = GemmOperands(
            filters,
            bias,
            op.bounds,
            op.multiplier(),
            input_zero_point=source.zero_point,
            output_zero_point=op.output.zero_point,
            input_limits=source.dtype.limits,
            output_type=op.output.dtype,
            wide=op.arithmetic is Arithmetic.WIDE,
            is_int4=_is_int4(op),
        )
        return cls(x, gemm, context.epilogue, setup)

    @classmethod
    def of_hybrid(
        cls,
        op: WeightedSum,
        context: LoweringContext,
        inputs: DynamicQuantized,
        filters: View,
        bias: View | None,
        setup: Sequence[Kernel],
        gain: float = 1.0,
    ) -> "LayerOperands":
        """Prepares a hybrid layer, whose input is `gain` times what `inputs` stand for."""
        inputs = inputs.reshaped((*op.output.shape[: -op.hybrid_axes], *[1] * op.hybrid_axes))
        plain = replace(inputs.gemm_operands(filters), is_int4=_is_int4(op))

        def finish(sums: Expression) -> Epilogue:
            real = inputs.dequantize(sums, plain, op.operands[1].scales * gain)
            return context.epilogue(clamp(add(real, bias) if bias else real, *op.bounds))

        return cls(inputs.values, plain, finish, [*setup, *inputs.kernels], inputs.zero_points)


def _is_int4(op: WeightedSum) -> bool:
    return op.operands[1].file_dtype is DType.INT4 and not op.weight_zero_points.any()


def _computed(expression: Expression, dtype: DType, like: View, setup: list[Kernel]) -> View:
    scratch = View.scratch(dtype, like.shape)
    if 0 not in like.shape:
        setup.append(Map.of(Epilogue.of(scratch, expression)))
    return scratch


def _plain_weights(op: WeightedSum, stored: View, setup: list[Kernel]) -> View:
    is_float = op.arithmetic is Arithmetic.FLOAT
    changes = op.weight_zero_points.any() or (is_float and stored.dtype is not DType.FLOAT32)
    if stored.value is not None and (changes or op.has_shuffled_weights):
        return View.constant(op.plain_weights(stored.value))
    if not changes:
        return replace(stored, dtype=DType.INT8) if op.arithmetic is Arithmetic.HYBRID else stored
    if stored.dtype is DType.FLOAT16:
        return _computed(widen_half(stored), DType.FLOAT32, stored, setup)
    zero_points = View.constant(op.along_channels(op.weight_zero_points).astype(np.int32))
    if not is_float:
        return _computed(subtract(stored, zero_points), DType.INT16, stored, setup)
    scales = View.constant(op.along_channels(op.operands[1].scales))
    return _computed(dequantize(stored, scales, zero_points), DType.FLOAT32, stored, setup)


def plain_bias(bias: Tensor, context: LoweringContext, setup: list[Kernel]) -> View:
    view = context.view(bias)
    if bias.dtype is not DType.FLOAT16:
        return view
    if view.value is not None:
        return View.constant(view.value.astype(np.float32))
    return _computed(widen_half(view), DType.FLOAT32, view, setup)
