"""Lowers a matrix multiplication to a GEMV, or to a GEMM over an image that is one pixel wide."""

from collections.abc import Callable

from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.dynamic_int8_matmul import dynamic_int8_matmul, suits_dynamic_int8_matmul
from roundel.kernels.gemm.gemv import gemv, suits_gemv
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.view import View
from roundel.lang.targets import Target

#: Extends a layer's output expression with the operators fused after it, and names the output.
MakeEpilogue = Callable[[Expression], Epilogue]


def as_filters(matrices: View) -> View:
    """Views [*batch, channels, depth] as the 1×1 filters that `GemmOperands` takes."""
    return matrices.expanded(matrices.rank - 1).expanded(matrices.rank)


def as_window(x: View) -> Window:
    return Window(x.expanded(x.rank - 1), (x.shape[-2], 1))


def matmul(
    target: Target, x: View, operands: GemmOperands, make_epilogue: MakeEpilogue
) -> list[Kernel]:
    """Returns the kernels for x [*batch, rows, depth]. The output may be reshaped in any way."""
    if suits_gemv(target, x, operands):
        return [gemv(x, operands, make_epilogue)]
    *leading, _ = x.shape

    def as_image(expression: Expression) -> Epilogue:
        shape = (*leading, 1, operands.weights.shape[-4])
        return make_epilogue(expression).changed(lambda view: view.reshaped(shape))

    if suits_dynamic_int8_matmul(target, x, operands):
        return dynamic_int8_matmul(target, x, operands, as_image)
    return conv_gemm(target, as_window(x), operands, as_image)
