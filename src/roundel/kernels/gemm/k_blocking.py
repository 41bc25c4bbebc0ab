"""Splits a deep float product along K into products whose operands stay in the L2 cache.

With thousands of inputs for each output, neither the inputs of enough pixels nor two panels of
weights fit. Each block of K is therefore a GEMM of its own, which adds to the sums before it.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from roundel.ir import DType
from roundel.ir.dims import ceil_div, product, size_hint
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, with_result
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target

#: The most inputs in a block, and what their number is a multiple of.
_BLOCK, _MULTIPLE = 384, 48
#: Only layers with at least these inputs, pixels and channels outgrow the cache.
_MIN_DEPTH, _MIN_PIXELS, _MIN_CHANNELS = 1536, 32, 256


class Product(NamedTuple):
    window: Window
    operands: GemmOperands
    make_epilogue: Callable[[Expression], Epilogue]


def k_blocks(target: Target, whole: Product) -> list[Product]:
    """Returns the products to compute in order, which for most layers is just the whole."""
    window, operands, make_epilogue = whole
    if not _is_deep(target, window, operands):
        return [whole]
    channels, _, _, depth = map(require_static, operands.weights.shape[-4:])
    size = ceil_div(depth, ceil_div(depth, _BLOCK) * _MULTIPLE) * _MULTIPLE
    sums = View.scratch(DType.FLOAT32, (*window.image.shape[:-3], *window.outputs, channels))

    def block(first: int, end: int) -> Product:
        def epilogue(own: Expression) -> Epilogue:
            total = add(own, sums) if first else own
            if end < depth:
                return Epilogue.of(sums, total)
            last = make_epilogue(operands.output_expression(RESULT))
            return Epilogue.of(last.output, with_result(last.expression, total))

        image, weights = (
            view.sliced(view.rank - 1, first, end - first)
            for view in (window.image, operands.weights)
        )
        part = GemmOperands(weights, None if first else operands.bias)
        return Product(replace(window, image=image), part, epilogue)

    return [block(*ends) for ends in pairwise([*range(0, depth, size), depth])]


def _is_deep(target: Target, window: Window, operands: GemmOperands) -> bool:
    options = target.options
    if not (operands.is_float and operands.is_packable) or options.strict or options.minimize_ram:
        return False
    channels, height, width, depth = map(require_static, operands.weights.shape[-4:])
    is_pointwise = height == width == 1 and window.padding.is_empty
    return (
        is_pointwise
        and window.image.shape[-1] == depth >= _MIN_DEPTH
        # A wider layer, such as a vocabulary's, would pass over more sums than it saves.
        and _MIN_CHANNELS <= channels <= depth
        and size_hint(product(window.outputs)) >= _MIN_PIXELS
    )
