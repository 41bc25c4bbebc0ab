"""Lowers concatenation and splitting to a strided copy for each piece."""

from collections.abc import Iterator, Sequence

from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.lookup_tables import by_table
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.concatenate import concatenate_in_order
from roundel.kernels.control import Action
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.lowering.tensor.copies import (
    concatenate_views,
    copy_rescaled,
    copy_view,
    with_shape_of,
)
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.ops.tensor.concat import Concatenation, Pack
from roundel.ops.tensor.split import CustomSplitV, Split, SplitBase, SplitV, Unpack

#: Smaller outputs are not worth computing in place, and more inputs would make the call long.
_IN_ORDER_MIN_BYTES, _IN_ORDER_MAX_INPUTS = 256, 16


def _pieces(whole: View, axis: int, sizes: Sequence[Dim]) -> Iterator[View]:
    start: Dim = 0
    for length in sizes:
        yield whole.sliced(axis, start, length)
        start += length


def _converted(op: Concatenation | Pack, x: View, source: Tensor) -> Expression:
    expression = rescaled(x, source, op.output)
    if not isinstance(op, Concatenation):
        return expression
    if source.dtype is DType.UINT8 and op.converts(source, op.output):
        expression = by_table(
            lambda codes: op.requantized(codes, source, op.output), x, source.dtype
        )
    return clamp(expression, *op.bounds) if op.is_activated else expression


@lowers(Concatenation, Pack, layouts=Layouts.BORDERED, takes_slices=always)
def concatenate(op: Concatenation | Pack, context: LoweringContext) -> list[Action]:
    axis, output = op.concat_axis, context.view(op.output)
    views = [v if v.rank == output.rank else v.expanded(axis) for v in map(context.view, op.values)]
    pairs = list(zip(views, _pieces(output, axis, [v.shape[axis] for v in views]), strict=True))
    is_activated = isinstance(op, Concatenation) and op.is_activated
    changes = [is_activated or op.converts(source, op.output) for source in op.values]
    if not any(changes):
        if (
            context.target.options.minimize_ram
            and is_static(output.shape)
            and output.size_in_bytes >= _IN_ORDER_MIN_BYTES
            and len(views) <= _IN_ORDER_MAX_INPUTS
        ):
            return [concatenate_in_order([v for v in views if 0 not in v.shape], output, axis)]
        return concatenate_views(context, pairs, output, axis)
    actions: list[Action] = []
    for source, (view, piece), changed in zip(op.values, pairs, changes, strict=True):
        if changed and 0 not in piece.shape:
            actions.append(
                Map.of(Epilogue.of(piece, _converted(op, with_shape_of(view, piece), source)))
            )
        else:
            actions += copy_view(view, piece)
    return actions


@lowers(
    Split,
    SplitV,
    CustomSplitV,
    layouts=Layouts.BORDERED,
    takes_slices=always,
    shape_generic=True,
    needs_values=("axis",),
)
@lowers(Unpack, layouts=Layouts.BORDERED, takes_slices=always)
def split(op: SplitBase, context: LoweringContext) -> list[Action]:
    (source,), axis = op.sources, op.split_axis
    actions: list[Action] = []
    for piece, output in zip(
        _pieces(context.view(source), axis, op.lengths), op.outputs, strict=True
    ):
        view = piece if output.rank == source.rank else piece.at(0, axis)
        actions += copy_rescaled(op, source, view, output, context.view(output))
    return actions
