"""Matrix products, as contractions over an image that is one pixel wide."""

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

MakeEpilogue = Callable[[Expression], Epilogue]


def as_filters(matrices: View) -> View:
    """[*batch, channels, depth] as the weights of a `GemmOperands`."""
    return matrices.expanded(matrices.rank - 1).expanded(matrices.rank)


def as_window(x: View) -> Window:
    return Window(x.expanded(x.rank - 1), (x.shape[-2], 1))


def matmul(target: Target, x: View, linear: GemmOperands, finish: MakeEpilogue) -> list[Kernel]:
    """x is [*batch, rows, depth]. The epilogue may have any shape with the output's elements."""
    if suits_gemv(target, x, linear):
        return [gemv(x, linear, finish)]
    *leading, _ = x.shape

    def as_image(expression: Expression) -> Epilogue:
        shape = (*leading, 1, linear.weights.shape[-4])
        return finish(expression).changed(lambda view: view.reshaped(shape))

    if suits_dynamic_int8_matmul(target, x, linear):
        return dynamic_int8_matmul(target, x, linear, as_image)
    return conv_gemm(target, as_window(x), linear, as_image)
