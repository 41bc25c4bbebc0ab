"""Lowers MatMulInteger and ConvInteger to the int8 GEMM.

sum((x - z) * w) equals sum(x * w) - z * sum(w). The GEMM multiplies the inputs as they are, and
the epilogue subtracts the last term, since z is known only at run time.
"""

from dataclasses import replace

import numpy as np

from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import multiply, subtract
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.matmul import MakeEpilogue, as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, always, lowers
from roundel.kernels.view import View, require_static
from roundel.ops.core.checks import known
from roundel.ops.nn.integer_products import ConvInteger, IntegerProduct, MatMulInteger, image_shape


def _operands(op: IntegerProduct, context: LoweringContext) -> tuple[GemmOperands, MakeEpilogue]:
    has_zero_points = known(op.weight_zero_points).any()
    weights = View.constant(op.centered_weights()) if has_zero_points else context.view(op.weights)
    filters = as_filters(weights) if weights.rank == 2 else weights
    operands = GemmOperands(filters, input_limits=op.x.dtype.limits)
    weight_sums = View.constant(operands.weight_sums.astype(np.int32))
    excess = multiply(weight_sums, context.view(op.x_zero_point).reshaped([]))
    return operands, lambda sums: context.epilogue(subtract(sums, excess))


@lowers(MatMulInteger, fuses_epilogue=always)
def integer_matmul(op: MatMulInteger, context: LoweringContext) -> list[Kernel]:
    rows = context.view(op.x).reshaped([product(op.x.shape[:-1]), op.weights.shape[1]])
    return matmul(context.target, rows, *_operands(op, context))


@lowers(ConvInteger, fuses_epilogue=always)
def integer_convolution(op: ConvInteger, context: LoweringContext) -> list[Kernel]:
    def as_image(view: View) -> View:
        return view.reshaped(image_shape(view.shape))

    require_static(op.x.shape[-1])
    layer, image = op.geometry, as_image(context.view(op.x))
    window = Window.over(image, layer.output.shape[1:3], layer.window_axes, op.padding)
    padded = replace(window, fill=context.view(op.x_zero_point).reshaped([]))
    operands, finish = _operands(op, context)
    return conv_gemm(context.target, padded, operands, lambda sums: finish(sums).changed(as_image))
