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
from roundel.kernels.view import require_static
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


@lowers(Slice, layouts=Layouts.BORDERED, shape_generic=True)
def slice_(op: Slice, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    if _lies_within(op):
        source = x.restrided(output.shape, x.strides, x.offset_of(known_dims(op.begin)))
        return copy_rescaled(op, op.x, source, op.output, output)
    coordinates = [
        Coordinate(axis, axis, x.shape[axis], x.strides[axis], extent)
        for axis, extent in enumerate(output.shape)
    ]
    actions = dynamic_offset_copy((x, output), x, context.view(op.begin), coordinates, op.fault)
    return actions + rescale_in_place(op, context)


@lowers(StridedSlice, layouts=Layouts.BORDERED, shape_generic=True, needs_values=("strides",))
def strided_slice(op: StridedSlice, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    strides: list[Dim] = [0] * output.rank
    corner: Dim = 0
    coordinates = []
    for cut, dim, stride in zip(op.cuts()[0], x.shape, x.strides, strict=True):
        if cut.becomes is not None:
            if abs(cut.step) > _MAX_SYMBOLIC_STEP:
                require_static(output.shape[cut.becomes])
            strides[cut.becomes] = stride * cut.step if output.shape[cut.becomes] != 1 else 0
        if cut.begin is None or _has_safe_start(op, cut):
            corner += op.start(cut, always_at_most) * stride
        else:
            clamps = cut.becomes is not None
            coordinates.append(
                Coordinate(cut.begin, cut.axis, dim, stride, wraps=True, clamps=clamps)
            )
    source = x.restrided(output.shape, strides, corner)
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
