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
from roundel.ops.nn.integer_products import ConvInteger, IntegerProduct, MatMulInteger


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
    require_static(op.x.shape[-1])
    operands, finish = _operands(op, context)
    image, sizes, axes = context.view(op.x), op.output.shape[1:3], op.geometry.window_axes

    def as_image(view: View) -> View:
        return view if view.rank == 4 else view.reshaped([*view.shape[:2], 1, view.shape[2]])

    if image.rank == 3:
        # Kernels block for the cache and divide among threads by rows, so a signal is a column.
        image, sizes, axes = as_image(image), (sizes[0], 1), (axes[1], axes[0])
        operands = replace(operands, weights=operands.weights.transposed([0, 2, 1, 3]))
    window = Window.over(image, sizes, axes, op.padding)
    padded = replace(window, fill=context.view(op.x_zero_point).reshaped([]))
    return conv_gemm(context.target, padded, operands, lambda sums: finish(sums).changed(as_image))
