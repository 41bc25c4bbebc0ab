"""Lowers 3x3 convolutions by Winograd's method, where its cost model expects a gain."""

from collections.abc import Sequence
from dataclasses import replace

from roundel.ir import DType
from roundel.kernels.control import Action
from roundel.kernels.conv.winograd import choose_transforms, whole_tiles, winograd
from roundel.kernels.conv.winograd_transforms import Transforms
from roundel.kernels.layout import Layout
from roundel.kernels.lowering.nn.convolution import (
    conv_operands,
    layout_for_window,
    total_padding,
    window_of,
)
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.view import Border
from roundel.lang.targets import Target
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.weighted import Arithmetic


def _has_transforms(op: Conv2D) -> bool:
    """Floats have them, and so have bytes, including those that a hybrid layer makes of floats."""
    is_bytes = op.x.dtype in (DType.INT8, DType.UINT8) and op.arithmetic is not Arithmetic.WIDE
    return is_bytes or op.arithmetic in (Arithmetic.FLOAT, Arithmetic.HYBRID)


def _transforms(op: Conv2D, target: Target) -> Transforms | None:
    # Float transforms round differently from the direct sum.
    is_strict = target.options.strict and op.arithmetic is Arithmetic.FLOAT
    return None if is_strict else choose_transforms(op, target)


def _padded_to_whole_tiles(op: Conv2D, target: Target, fused: Border) -> Layout | None:
    # A hybrid layer reads a quantized copy of its input.
    if op.arithmetic is Arithmetic.HYBRID or not (transforms := _transforms(op, target)):
        return None
    padding = whole_tiles(total_padding(op, fused), op.output.shape[1:3], transforms.side)
    layout = layout_for_window(op, target, fused)
    return layout._replace(border=Border() if padding.is_empty else padding)


@lowering_candidate(Conv2D, priority=20, when=_has_transforms, input_layout=_padded_to_whole_tiles)
def winograd_convolution(op: Conv2D, context: LoweringContext) -> Sequence[Action] | None:
    if not (transforms := _transforms(op, context.target)):
        return None
    layer = conv_operands(op, context)
    window = replace(window_of(op, context, layer.x), fill=layer.zero_points)
    return [*layer.setup, *winograd(context.target, window, layer.gemm, layer.epilogue, transforms)]
