"""Lowers reshapes, transposes, pads, tiles and space-to-depth forms to copies between views."""

from collections.abc import Sequence

from roundel.ir import Dim
from roundel.ir.dims import product
from roundel.kernels.control import Action, Failing
from roundel.kernels.indexing.dynamic_copy import ReverseAxes, ReversePrefixes
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.lowering.tensor.copies import (
    concatenate_views,
    copy_into_box,
    copy_rescaled,
    copy_view,
    in_output_scale,
    rescale_in_place,
    scalar,
)
from roundel.kernels.view import View
from roundel.ops.core.checks import has_known_dims, known_dims, known_list, resolve_axes
from roundel.ops.tensor import space_to_depth, tile_reverse
from roundel.ops.tensor.base import zero_of
from roundel.ops.tensor.pad import MirrorPad, Pad, PadV2
from roundel.ops.tensor.reshape import Densify, ExpandDims, Reshape, Reshaping, Squeeze, Transpose


@lowers(
    Reshape,
    Squeeze,
    ExpandDims,
    Densify,
    layouts=Layouts.UNSIGNED,
    shape_generic=True,
)
def reshape(op: Reshaping, context: LoweringContext) -> list[Action]:
    """Copies, for the cases where the two tensors cannot simply share a buffer."""
    source = context.view(op.x).reshaped(op.output.shape)
    return copy_rescaled(op, op.x, source, op.output, context.view(op.output))


@lowers(Transpose, layouts=Layouts.BORDERED, takes_slices=always)
def transpose(op: Transpose, context: LoweringContext) -> list[Action]:
    return copy_view(context.view(op.x).transposed(op.order), context.view(op.output))


def _padded(
    context: LoweringContext, x: View, pads: Sequence[tuple[Dim, Dim]], value: View, inside: View
) -> list[Action]:
    axes = [axis for axis, ends in enumerate(pads) if any(ends)]
    actions: list[Action] = []
    for axis in axes:
        (before, after), length = pads[axis], x.shape[axis]
        first, last = inside.sliced(axis, 0, before), inside.sliced(axis, before + length, after)
        middle = inside.sliced(axis, before, length)
        if axis == axes[-1]:
            return actions + concatenate_views(
                context, [(value, first), (x, middle), (value, last)], inside, axis
            )
        actions += copy_view(value, first) + copy_view(value, last)
        inside = middle
    return copy_view(x, inside)


def _pad_value(op: Pad, context: LoweringContext) -> tuple[View, list[Action]]:
    if not isinstance(op, PadV2) or op.value is None:
        return View.constant(zero_of(op.output)), []
    if op.value.value is None:
        return in_output_scale(op, context, op.value)
    value = op.requantized(op.value.value, op.value, op.output)
    return View.constant(value.astype(op.output.dtype.numpy)), []


@lowers(
    Pad,
    PadV2,
    layouts=Layouts.BORDERED,
    takes_slices=lambda op: has_known_dims(op.paddings),
    shape_generic=True,
)
def pad(op: Pad, context: LoweringContext) -> list[Action]:
    x, converting = in_output_scale(op, context, op.x)
    value, preparing = _pad_value(op, context)
    output = context.view(op.output)
    if has_known_dims(op.paddings):
        return converting + preparing + _padded(context, x, op.symbolic_pads, scalar(value), output)
    befores = context.view(op.paddings).at(0, axis=1)
    return (
        converting
        + preparing
        + copy_view(scalar(value), output)
        + copy_into_box(x, output, befores)
    )


@lowers(MirrorPad, layouts=Layouts.BORDERED)
def mirror_pad(op: MirrorPad, context: LoweringContext) -> list[Action]:
    """Fills the middle, then mirrors what is there so far along each axis, from the last."""
    regions = [context.view(op.output)]
    for axis, (before, _) in enumerate(op.symbolic_pads):
        regions.append(regions[-1].sliced(axis, before, op.x.shape[axis]))
    actions = copy_rescaled(op, op.x, context.view(op.x), op.output, regions[-1])
    for axis, (before, after) in reversed(list(enumerate(op.symbolic_pads))):
        region, end = regions[axis], before + op.x.shape[axis]
        sides = (before + op.skipped, 0, before), (end - (op.skipped + after), end, after)
        for source, destination, length in sides:
            mirrored = region.sliced(axis, source, length).reversed(axis)
            actions += copy_view(mirrored, region.sliced(axis, destination, length))
    return actions


@lowers(tile_reverse.Tile, layouts=Layouts.BORDERED)
def tile(op: tile_reverse.Tile, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    for axis, times in reversed(list(enumerate(known_dims(op.multiples)))):
        x, output = x.expanded(axis), output.divided(axis, times, op.x.shape[axis])
    return copy_view(x, output) + rescale_in_place(op, context)


@lowers(
    tile_reverse.BroadcastTo,
    tile_reverse.CustomBroadcastTo,
    layouts=Layouts.BORDERED,
    shape_generic=True,
)
def broadcast_to(op: tile_reverse.BroadcastTo, context: LoweringContext) -> list[Action]:
    x, actions = in_output_scale(op, context, op.x)
    return actions + copy_view(x.broadcast(op.output.shape), context.view(op.output))


@lowers(tile_reverse.Reverse)
def reverse(op: tile_reverse.Reverse, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    if op.axes.value is None:
        axes = context.view(op.axes).reshaped([op.axes.size])
        return [Failing(ReverseAxes(x, axes, output), op.fault), *rescale_in_place(op, context)]
    for axis in resolve_axes(known_list(op.axes), op.x):
        x = x.reversed(axis)
    return copy_rescaled(op, op.x, x, op.output, output)


@lowers(tile_reverse.ReverseSequence, layouts=Layouts.UNSIGNED)
def reverse_sequence(op: tile_reverse.ReverseSequence, context: LoweringContext) -> list[Action]:
    (batch, sequence), leading_axes = op.axes, max(op.axes) + 1
    shape = [*op.x.shape[:leading_axes], product(op.x.shape[leading_axes:])]
    order = [
        batch,
        *(axis for axis in range(leading_axes) if axis not in op.axes),
        sequence,
        leading_axes,
    ]
    x, output = (context.view(t).reshaped(shape).transposed(order) for t in (op.x, op.output))
    reversing = Failing(ReversePrefixes(x, context.view(op.lengths), output), op.fault)
    return [reversing, *rescale_in_place(op, context)]


@lowers(space_to_depth.SpaceToDepth, space_to_depth.DepthToSpace, layouts=Layouts.BORDERED)
def depth_blocks(
    op: space_to_depth.SpaceToDepth | space_to_depth.DepthToSpace, context: LoweringContext
) -> list[Action]:
    to_depth, side = isinstance(op, space_to_depth.SpaceToDepth), op.block_size
    x, output = context.view(op.x), context.view(op.output)
    space, depth = (x, output) if to_depth else (output, x)
    _, height, width, _ = depth.shape
    # [batch, row, row in block, column, column in block, channel], with the middle two swapped
    # for depth. The order of the output is kept, so that it is written straight through.
    depth = depth.divided(3, side, side, space.shape[3])
    space = space.divided(2, width, side).divided(1, height, side)
    source, destination = (space, depth) if to_depth else (depth, space)
    copying = copy_view(source.transposed([0, 1, 3, 2, 4, 5]), destination)
    return copying + rescale_in_place(op, context)


def _in_blocks(op: space_to_depth.BatchBlocks, space: View, batched: View) -> tuple[View, View]:
    """Returns both views as [*block, batch, *grid, ...]."""
    batch = space.shape[0]
    for axis, side in reversed(list(enumerate(op.block, 1))):
        space = space.divided(axis, batched.shape[axis], side)
    order = [op.interleaving.index(axis) for axis in range(space.rank)]
    return space.transposed(order), batched.divided(0, *op.block, batch)


def _with_room_for_padding(op: space_to_depth.BatchBlocks, inner: View) -> View:
    """Returns the view itself if there is no padding, or else scratch with room for it."""
    shape = tuple(dim + sum(ends) for dim, ends in zip(inner.shape, op.pads, strict=True))
    return inner if shape == inner.shape else View.scratch(inner.dtype, shape)


@lowers(space_to_depth.SpaceToBatch, layouts=Layouts.BORDERED)
def space_to_batch(op: space_to_depth.SpaceToBatch, context: LoweringContext) -> list[Action]:
    x, actions = in_output_scale(op, context, op.x)
    whole = _with_room_for_padding(op, x)
    if whole is not x:
        actions += _padded(context, x, op.pads, View.constant(zero_of(op.output)), whole)
    return actions + copy_view(*_in_blocks(op, whole, context.view(op.output)))


@lowers(space_to_depth.BatchToSpace, layouts=Layouts.BORDERED)
def batch_to_space(op: space_to_depth.BatchToSpace, context: LoweringContext) -> list[Action]:
    output = context.view(op.output)
    whole = _with_room_for_padding(op, output)
    space, x = (v.transposed(op.interleaving) for v in _in_blocks(op, whole, context.view(op.x)))
    actions = copy_rescaled(op, op.x, x, op.output, space)
    if whole is output:
        return actions
    corner = whole.offset_of([before for before, _ in op.pads])
    return actions + copy_view(whole.restrided(output.shape, whole.strides, corner), output)
