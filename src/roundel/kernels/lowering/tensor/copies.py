"""Builds the strided copies that data movement operators are lowered to."""

from collections.abc import Sequence

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.control import Action, Failing
from roundel.kernels.copy import Copy, Interleave, ShiftedCopy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.indexing.gather import Coordinate, FlattenIndices
from roundel.kernels.lowering.registry import LoweringContext
from roundel.kernels.map import Map
from roundel.kernels.view import View, merge_axes
from roundel.ops.core.faults import Fault
from roundel.ops.tensor.base import DataMovement


def scalar(view: View) -> View:
    return view.restrided((), ())


def with_shape_of(source: View, destination: View) -> View:
    """Gives the source the destination's shape, which is equal even if its symbols differ."""
    if not source.rank:
        return source.broadcast(destination.shape)
    return source.restrided(destination.shape, source.strides)


def is_same_memory(a: View, b: View) -> bool:
    """Whether each element of one view is stored just where that of the other is."""
    return a.buffer is b.buffer and a.shape == b.shape and len(set(merge_axes([a, b]))) == 1


def copy_view(source: View, destination: View) -> list[Action]:
    """Copies a source that is a scalar or has the destination's shape."""
    if 0 in destination.shape or is_same_memory(with_shape_of(source, destination), destination):
        return []
    return [Copy.of(with_shape_of(source, destination), destination)]


def copy_rescaled(
    op: DataMovement, source: Tensor, view: View, output: Tensor, into: View
) -> list[Action]:
    """Copies a view of `source` to a view of `output`, rescaling if the operator does."""
    if 0 in into.shape or not op.converts(source, output):
        return copy_view(view, into)
    return [Map.of(Epilogue.of(into, rescaled(with_shape_of(view, into), source, output)))]


def rescale_in_place(op: DataMovement, context: LoweringContext) -> list[Action]:
    """Requantizes an output that has been filled with the source's quantized values."""
    (source,), output = op.sources, context.view(op.output)
    if not op.converts(source, op.output):
        return []
    return copy_rescaled(op, source, output, op.output, output)


def in_output_scale(
    op: DataMovement, context: LoweringContext, source: Tensor
) -> tuple[View, list[Action]]:
    """Returns an input in the output's scale, and the actions that compute it."""
    if not op.converts(source, op.output):
        return context.view(source), []
    converted = View.scratch(source.dtype, source.shape)
    return converted, copy_rescaled(op, source, context.view(source), op.output, converted)


def concatenate_views(
    context: LoweringContext, pairs: Sequence[tuple[View, View]], whole: View, axis: int
) -> list[Action]:
    """Copies each source to its piece of `whole`. The pieces follow each other along an axis."""
    sources = [with_shape_of(source, piece) for source, piece in pairs if 0 not in piece.shape]
    if len(sources) > 1 and (kernel := Interleave.of(sources, whole, axis, context.target)):
        return [kernel]
    return [action for pair in pairs for action in copy_view(*pair)]


def dynamic_offset_copy(
    ends: tuple[View, View],
    moving_end: View,
    corner: View,
    coordinates: Sequence[Coordinate],
    fault: Fault | None = None,
) -> list[Action]:
    """Copies between two views, one of which starts at the run-time position in `corner`."""
    if 0 in ends[1].shape:
        return []
    distance = View.scratch(DType.INT64, (1,))
    locate = FlattenIndices(corner.expanded(0), tuple(coordinates), distance)
    copy = ShiftedCopy(Copy.of(with_shape_of(*ends), ends[1]), moving_end, distance)
    return [Failing(locate, fault) if fault else locate, copy]


def copy_into_box(source: View, whole: View, corner: View) -> list[Action]:
    """Copies into a box of `whole` that starts at `corner`, or as near to it as fits."""
    coordinates = [
        Coordinate(axis, axis, whole.shape[axis], whole.strides[axis], extent, clamps=True)
        for axis, extent in enumerate(source.shape)
    ]
    box = whole.restrided(source.shape, whole.strides)
    return dynamic_offset_copy((source, box), box, corner, coordinates)
