"""Runs a layer of dynamic length as a loop over blocks of a fixed length (strip-mining).

A microcontroller's tuned kernels need static shapes, and one block has them. The last block may
compute rows past the length, whose values nothing reads. There is room for those, since firmware
sizes each buffer for the maximum length, and no block starts later than the last that fits there.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from roundel.ir import Dim, DType, Symbol, Tensor
from roundel.ir.dims import bounds, ceil_div, is_static, minimum, product, size_hint
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.lowering.nn.convolution import input_rows
from roundel.kernels.lowering.registry import LoweringContext, lower_operator, lowering_candidate
from roundel.kernels.view import NO_BORDER, Border, View, dense_strides
from roundel.ops import bind
from roundel.ops.core.shapes import Padding
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.weighted import Weighted

_BLOCK = Symbol("length_block")
#: The usual register tiles divide these.
_BLOCK_SIZES = (12, 6, 3)


def _suits_blocks(op: Weighted) -> bool:
    """Whether only the length is dynamic, and has a maximum. A hybrid layer couples its rows."""
    size = op.output.size
    has_maximum = not isinstance(size, int) and bounds(size)[1] == size_hint(size)
    is_hybrid = op.x.dtype is DType.FLOAT32 and op.weights.dtype is not DType.FLOAT32
    are_constant = all(tensor.is_constant for tensor in op.node.operands[1:])
    return has_maximum and are_constant and not is_hybrid


_candidate = partial(
    lowering_candidate,
    priority=90,
    isa=lambda isa: isa.architecture in ("thumb", "riscv32"),
    when=_suits_blocks,
    fuses_epilogue=False,
    for_dynamic_firmware=True,
)


def _blocks(length: Dim, pixels_each: int = 1) -> tuple[int, Dim]:
    """Returns the length of a block, and where the loop's current one starts."""
    most = size_hint(length)
    # Smaller blocks waste less on a short run, or where each row is much work.
    fitting = (n for n in _BLOCK_SIZES if 4 * n <= most and n * pixels_each <= _BLOCK_SIZES[0])
    size = next(fitting, min(most, _BLOCK_SIZES[-1]))
    start = _BLOCK.dim * size
    return size, minimum(start, most - size) if most % size else start


def _lower_block(
    op: Weighted,
    context: LoweringContext,
    x: View,
    output: View,
    options: Mapping[str, object],
    padding: Border = NO_BORDER,
) -> list[Action]:
    """Lowers the layer for one block, which is a static layer between two views."""
    shape = x.shape
    if not padding.is_empty:
        shape = (*shape[:2], padding.left + shape[2] + padding.right, shape[3])
    views: dict[Tensor, View] = {
        replace(op.x, shape=shape): x,
        replace(op.output, shape=output.shape): output,
    }
    block_x, block_output = views
    record = op.node.options
    node = replace(
        op.node,
        inputs=(block_x, *op.node.inputs[1:]),
        outputs=(block_output,),
        options=record and record.updated(options),
    )
    inner = replace(
        context,
        view=lambda tensor: views.get(tensor) or context.view(tensor),
        epilogue=partial(Epilogue.of, output),
        padding=padding,
    )
    return list(lower_operator(bind(node), inner))


@_candidate(FullyConnected)
def fully_connected(op: FullyConnected, context: LoweringContext) -> list[Action] | None:
    x = input_rows(op, context)
    rows = x.shape[0]
    output = context.view(op.output).reshaped([rows, op.channels])
    size, start = _blocks(rows)
    body = _lower_block(op, context, x.sliced(0, start, size), output.sliced(0, start, size), {})
    return [Repeat(_BLOCK, ceil_div(rows, size), body)]


@_candidate(Conv2D, DepthwiseConv2D)
def convolution(op: Conv2D | DepthwiseConv2D, context: LoweringContext) -> list[Action] | None:
    """Lowers a layer on one image whose height is dynamic, or one row whose width is."""
    x, output, fused = context.view(op.x), context.view(op.output), context.padding
    axis = 2 if is_static(x.shape[1:2]) else 1
    is_one_row = axis == 1 or op.x.shape[1] == x.shape[1] == op.weights.shape[1] == 1
    others = [dim for number, dim in enumerate(x.shape) if number != axis]
    if x.shape[0] != 1 or not is_static(others) or not is_one_row or not op.node.options:
        return None
    window = op.window_axes[axis - 1]
    extra_before, extra_after = fused[2 * axis - 2 : 2 * axis]
    before, after = window.pads(op.x.shape[axis], op.padding)
    setup: list[Action] = []
    if before or after or extra_before or extra_after:
        most = sum(window.most_pads(op.x.shape[axis], op.padding)) + size_hint(op.x.shape[axis])
        padded = View.scratch(x.dtype, (*x.shape[:axis], most, *x.shape[axis + 1 :]))
        before, after, length = before + extra_before, after + extra_after, x.shape[axis]
        setup.append(Copy.of(x, padded.sliced(axis, before, length)))
        for first, count in ((0, before), (before + length, after)):
            if count:
                setup.append(Copy.filling(padded.sliced(axis, first, count), op.x.zero_point))
        x = padded
    across = NO_BORDER
    if axis == 1:
        left, right = map(size_hint, op.window_axes[1].pads(op.x.shape[2], op.padding))
        across = Border(0, 0, left + fused.left, right + fused.right, op.x.zero_point)
    size, start = _blocks(output.shape[axis], size_hint(product(output.shape[axis + 1 : 3])))
    x = x.sliced(axis, start * window.stride, window.reach(size))
    block = output.sliced(axis, start, size)
    # The axes before the length have one entry, so their dynamic strides can go.
    x, block = (view.restrided(view.shape, dense_strides(view.shape)) for view in (x, block))
    body = _lower_block(op, context, x, block, {"padding": Padding.VALID}, across)
    return [*setup, Repeat(_BLOCK, ceil_div(output.shape[axis], size), body)]
