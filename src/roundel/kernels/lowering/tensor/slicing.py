"""Lowers slices to strided copies. A run-time start offsets the copy, and needs no new code."""

from roundel.ir import Dim
from roundel.ir.dims import always_at_most
from roundel.ir.guards import may_rely_on
from roundel.kernels.control import Action
from roundel.kernels.indexing.gather import Coordinate
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import (
    copy_into_box,
    copy_rescaled,
    copy_view,
    dynamic_offset_copy,
    in_output_scale,
    rescale_in_place,
)
from roundel.kernels.view import View, require_static
from roundel.ops.core.checks import has_known_dims, known_dims
from roundel.ops.tensor.slicing import AxisSlice, DynamicUpdateSlice, Slice, StridedSlice

#: A longer step, times a symbolic stride, might overflow an index.
_MAX_SYMBOLIC_STEP = 1 << 16


def _lies_within(op: Slice) -> bool:
    """Whether guards cover the start. None does if it became known only through a rewrite."""
    return has_known_dims(op.begin) and all(
        may_rely_on(0, start) and may_rely_on(start + size, dim)
        for start, size, dim in zip(known_dims(op.begin), op.output.shape, op.x.shape, strict=True)
    )


def _has_safe_start(op: StridedSlice, cut: AxisSlice) -> bool:
    """Like `_lies_within`, for one axis. Only the index of a picked entry is not clamped."""
    if cut.begin is None or not has_known_dims(op.begin):
        return False
    index, dim = known_dims(op.begin)[cut.begin], op.x.shape[cut.axis]
    return cut.becomes is not None or (may_rely_on(-dim, index) and may_rely_on(index + 1, dim))


def has_known_start(op: Slice | StridedSlice) -> bool:
    """Whether the slice is a view that is known without reading a tensor at run time."""
    if isinstance(op, Slice):
        return _lies_within(op)
    return all(cut.begin is None or _has_safe_start(op, cut) for cut in op.cuts()[0])


def sliced_view(op: Slice | StridedSlice, x: View) -> View:
    """Returns the part of x that a slice takes. A start that comes at run time counts as 0."""
    shape = op.output.shape
    if isinstance(op, Slice):
        corner = x.offset_of(known_dims(op.begin)) if _lies_within(op) else 0
        return x.restrided(shape, x.strides, corner)
    strides: list[Dim] = [0] * len(shape)
    corner = 0
    for cut, stride in zip(op.cuts()[0], x.strides, strict=True):
        if cut.becomes is not None:
            if abs(cut.step) > _MAX_SYMBOLIC_STEP:
                require_static(shape[cut.becomes])
            step = cut.step if shape[cut.becomes] != 1 else 1
            strides[cut.becomes] = stride * step
        if cut.begin is None or _has_safe_start(op, cut):
            corner += op.start(cut, always_at_most) * stride
    return x.restrided(shape, strides, corner)


@lowers(Slice, layouts=Layouts.BORDERED, takes_slices=has_known_start, shape_generic=True)
def slice_(op: Slice, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    if _lies_within(op):
        return copy_rescaled(op, op.x, sliced_view(op, x), op.output, output)
    coordinates = [
        Coordinate(axis, axis, x.shape[axis], x.strides[axis], extent)
        for axis, extent in enumerate(output.shape)
    ]
    actions = dynamic_offset_copy((x, output), x, context.view(op.begin), coordinates, op.fault)
    return actions + rescale_in_place(op, context)


@lowers(
    StridedSlice,
    layouts=Layouts.BORDERED,
    takes_slices=has_known_start,
    shape_generic=True,
    needs_values=("strides",),
)
def strided_slice(op: StridedSlice, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    coordinates = [
        Coordinate(cut.begin, cut.axis, dim, stride, wraps=True, clamps=cut.becomes is not None)
        for cut, dim, stride in zip(op.cuts()[0], x.shape, x.strides, strict=True)
        if cut.begin is not None and not _has_safe_start(op, cut)
    ]
    source = sliced_view(op, x)
    if not coordinates:
        return copy_view(source, output)
    return dynamic_offset_copy(
        (source, output), source, context.view(op.begin), coordinates, op.fault
    )


@lowers(DynamicUpdateSlice, layouts=Layouts.BORDERED)
def dynamic_update_slice(op: DynamicUpdateSlice, context: LoweringContext) -> list[Action]:
    output, (patch, setup) = context.view(op.output), in_output_scale(op, context, op.update)
    writing = copy_into_box(patch, output, context.view(op.start))
    x = context.view(op.x)
    copy = [] if x.buffer is output.buffer else copy_rescaled(op, op.x, x, op.output, output)
    return setup + copy + writing
