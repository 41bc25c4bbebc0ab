"""Lowers 3x3 float convolutions by Winograd's method, where its cost model expects a gain."""

from collections.abc import Sequence

from roundel.kernels.control import Action
from roundel.kernels.conv.winograd import tile_side, whole_tiles, winograd
from roundel.kernels.layout import Layout
from roundel.kernels.lowering.nn.convolution import conv_operands, total_padding, window_of
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.view import Border
from roundel.lang.targets import Target
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.weighted import Arithmetic


def _is_float(op: Conv2D) -> bool:
    return op.arithmetic is Arithmetic.FLOAT


def _tile_side(op: Conv2D, target: Target) -> int | None:
    # The transforms round differently from the direct sum.
    return None if target.options.strict else tile_side(op, target)


def _padded_to_whole_tiles(op: Conv2D, target: Target, fused: Border) -> Layout | None:
    side = _tile_side(op, target)
    if side is None:
        return None
    padding = whole_tiles(total_padding(op, fused), op.output.shape[1:3], side)
    return Layout() if padding.is_empty else Layout(border=padding)


@lowering_candidate(Conv2D, priority=20, when=_is_float, input_layout=_padded_to_whole_tiles)
def winograd_convolution(op: Conv2D, context: LoweringContext) -> Sequence[Action] | None:
    side = _tile_side(op, context.target)
    if side is None:
        return None
    layer = conv_operands(op, context)
    window = window_of(op, context, layer.x)
    return winograd(context.target, window, layer.gemm, layer.epilogue, side)
