"""Lowers the operators that create a tensor, and those on diagonals, which start from a fill."""

from roundel.ir.dims import product
from roundel.kernels.control import Action, Failing
from roundel.kernels.creation import BroadcastShapes, FillRange, WriteShape
from roundel.kernels.indexing.dynamic_copy import CopyBand
from roundel.kernels.indexing.gather import ScatterOneHot
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view, in_output_scale, scalar
from roundel.kernels.view import View
from roundel.ops.tensor import creation, diagonals
from roundel.ops.tensor.base import scalar_like, zero_of


@lowers(creation.ShapeOf, creation.Rank, layouts=Layouts.BORDERED)
def shape_or_rank(op: creation.ShapeQuery, context: LoweringContext) -> list[Action]:
    """Writes a shape with symbolic dimensions. A static one has been constant-folded."""
    dims = op.x.shape if isinstance(op, creation.ShapeOf) else (op.x.rank,)
    return [WriteShape(dims, context.view(op.output))]


@lowers(creation.BroadcastArgs)
def broadcast_args(op: creation.BroadcastArgs, context: LoweringContext) -> list[Action]:
    return [Failing(BroadcastShapes(*map(context.view, (op.a, op.b, op.output))), op.fault)]


@lowers(creation.ZerosLike, layouts=Layouts.BORDERED)
def zeros_like(op: creation.ZerosLike, context: LoweringContext) -> list[Action]:
    return copy_view(View.constant(zero_of(op.output)), context.view(op.output))


@lowers(creation.Fill, layouts=Layouts.BORDERED, shape_generic=True)
def fill(op: creation.Fill, context: LoweringContext) -> list[Action]:
    value, setup = in_output_scale(op, context, op.value)
    return setup + copy_view(scalar(value), context.view(op.output))


@lowers(creation.Range, shape_generic=True)
def range_(op: creation.Range, context: LoweringContext) -> list[Action]:
    return [FillRange(*map(context.view, (op.start, op.delta, op.output)))]


@lowers(creation.OneHot, shape_generic=True)
def one_hot(op: creation.OneHot, context: LoweringContext) -> list[Action]:
    axis, shape, output = op.new_axis, op.indices.shape, context.view(op.output)
    outer, inner = product(shape[:axis]), product(shape[axis:])
    indices = context.view(op.indices).reshaped([outer, inner])
    rows = output.reshaped([outer, output.shape[axis], inner])
    on, on_setup = in_output_scale(op, context, op.on)
    off, off_setup = in_output_scale(op, context, op.off)
    return [
        *on_setup,
        *off_setup,
        *copy_view(scalar(off), output),
        ScatterOneHot(indices, on, rows),
    ]


def _onto_diagonal(diagonal: View, matrices: View) -> list[Action]:
    *strides, row_stride, column_stride = matrices.strides
    return copy_view(
        diagonal, matrices.restrided(diagonal.shape, [*strides, row_stride + column_stride])
    )


@lowers(diagonals.MatrixDiag, layouts=Layouts.BORDERED)
def matrix_diag(op: diagonals.MatrixDiag, context: LoweringContext) -> list[Action]:
    output = context.view(op.output)
    clearing = copy_view(View.constant(scalar_like(op.output)), output)
    return clearing + _onto_diagonal(context.view(op.x), output)


@lowers(diagonals.MatrixSetDiag, layouts=Layouts.BORDERED)
def matrix_set_diag(op: diagonals.MatrixSetDiag, context: LoweringContext) -> list[Action]:
    output = context.view(op.output)
    return copy_view(context.view(op.x), output) + _onto_diagonal(context.view(op.diagonal), output)


@lowers(diagonals.MatrixBandPart, layouts=Layouts.UNSIGNED)
def matrix_band_part(op: diagonals.MatrixBandPart, context: LoweringContext) -> list[Action]:
    shape = [product(op.x.shape[:-2]), *op.x.shape[-2:]]
    x, output = (context.view(tensor).reshaped(shape) for tensor in (op.x, op.output))
    band = CopyBand(x, context.view(op.lower), context.view(op.upper), output)
    return [*copy_view(View.constant(zero_of(op.output)), output), band]
