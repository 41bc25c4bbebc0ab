"""Lowers gathers, scatters and searches, with their index checks."""

from dataclasses import replace

import numpy as np

from roundel.ir import Array, Dim, DType, Shape
from roundel.ir.dims import is_static, minimum, product, shape_hint
from roundel.kernels.arithmetic.formulas import dequantize
from roundel.kernels.control import Action, Failing
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.indexing.gather import (
    Coordinate,
    FlattenIndices,
    Gather,
    Scatter,
    ScatterAlongAxis,
    ScatterSegments,
)
from roundel.kernels.indexing.search import ExpectSorted, NonZeroIndices, SortedLookup, UniqueValues
from roundel.kernels.indexing.sort import SortRows
from roundel.kernels.low_bit.blockwise_gather import GatherBlockwise
from roundel.kernels.low_bit.ggml_gather import GatherGgmlRows
from roundel.kernels.low_bit.ggml_packing import panels_of
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view, rescale_in_place, scalar
from roundel.kernels.map import Map
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, dense_strides, require_static
from roundel.ops.control.hash_tables import HashtableFind
from roundel.ops.core.faults import Fault
from roundel.ops.tensor import gather as indexing
from roundel.ops.tensor import scatter, search, segments
from roundel.ops.tensor.base import scalar_like
from roundel.ops.tensor.scatter_into import Combine, ScatterElements, ScatterSlices


def flat_indices(
    indices: View,
    extents: Shape,
    first_axis: int,
    fault: Fault,
    moved: Dim = 1,
    *,
    wraps: bool = False,
) -> tuple[View, list[Action]]:
    """Returns the row-major index of each row of coordinates, and the actions that compute it.

    `moved` is how many elements each index moves. If none, no index is at fault. If it `wraps`, a
    negative index counts from the end.
    """
    strides, tuples = dense_strides(extents), indices.value
    if tuples is not None and is_static([*extents, *indices.shape]):
        limits, steps = (np.array(shape_hint(dims), np.int64) for dims in (extents, strides))
        if ((tuples >= 0) & (tuples < limits)).all():
            return View.constant((tuples @ steps).astype(np.uint32)), []
    coordinates = tuple(
        Coordinate(entry, first_axis + entry, *axis, wraps=wraps)
        for entry, axis in enumerate(zip(extents, strides, strict=True))
    )
    offsets = View.scratch(DType.UINT32, indices.shape[:1])
    needed = offsets.sliced(0, 0, offsets.shape[0] * minimum(moved, 1))
    return offsets, [Failing(FlattenIndices(indices, coordinates, needed), fault)]


def _even_steps(offsets: Array) -> list[int] | None:
    """Returns the step between indices along each axis, or None if it varies."""
    steps = []
    for axis in range(offsets.ndim):
        differences = np.unique(np.diff(offsets.astype(np.int64), axis=axis)).tolist()
        if len(differences) > 1:
            return None
        steps.append(differences[0] if differences else 0)
    return steps


def gather_slices(params: View, offsets: View, output: View) -> list[Action]:
    """Gathers from [batch, outer, index, slice] by indices [batch, *picks].

    The output is [batch, outer, *picks, slice]. Constant indices that are evenly spaced, as the
    frames of a signal are, make a strided copy.
    """
    batch, outer, *picks, width = output.shape
    if offsets.value is not None and (steps := _even_steps(offsets.value)) is not None:
        by_batch, by_outer, by_index, by_element = params.strides
        across_batches, *across_picks = (step * by_index for step in steps)
        strides = [by_batch + across_batches, by_outer, *across_picks, by_element]
        first = int(offsets.value.flat[0]) * by_index
        return copy_view(params.restrided(output.shape, strides, first), output)
    count = product(picks)
    flat = output.reshaped([batch, outer, count, width])
    return [Gather(params, offsets.reshaped([batch, count]), flat)]


def gather_rows(table: View, offsets: View, actions: list[Action]) -> View:
    """Returns scratch for the selected rows of a matrix, and appends the actions that fill it."""
    rows = View.scratch(table.dtype, (offsets.shape[0], table.shape[1]))
    source, destination = (view.expanded(0).expanded(0) for view in (table, rows))
    actions.extend(gather_slices(source, offsets.expanded(0), destination))
    return rows


def _row_indices(op: indexing.GatherBase, context: LoweringContext) -> tuple[View, list[Action]]:
    """Returns the indices of a gather along the first axis, and the actions that check them."""
    tuples = context.view(op.indices).reshaped([product(op.picks), 1])
    return flat_indices(tuples, op.params.shape[:1], 0, op.fault)


def _gather_ggml_rows(op: indexing.GatherBase, context: LoweringContext) -> list[Action]:
    """Gathers from GGML blocks, dequantizing only the selected rows."""
    offsets, checks = _row_indices(op, context)
    output = context.view(op.output).reshaped([product(op.picks), op.params.shape[1]])
    return [*checks, GatherGgmlRows(panels_of(op.params, context.target.isa), offsets, output)]


def _gather_blockwise(op: indexing.GatherBase, context: LoweringContext) -> list[Action]:
    offsets, checks = _row_indices(op, context)
    return [*checks, GatherBlockwise.of(op.params, offsets, context.view(op.output))]


@lowers(indexing.Gather, indexing.GatherNd, layouts=Layouts.UNSIGNED)
def gather(op: indexing.GatherBase, context: LoweringContext) -> list[Action]:
    axes, shape = op.indexed_axes, op.params.shape
    if op.params.block_type and axes == range(1) and op.output.dtype is DType.FLOAT32:
        return _gather_ggml_rows(op, context)
    if op.params.blocks and axes == range(1) and op.params.rank > 1:
        return _gather_blockwise(op, context)
    extents, width = shape[axes.start : axes.stop], product(shape[axes.stop :])
    batch = product(op.indices.shape[: op.batch_rank])
    outer = product(shape[op.batch_rank : axes.start])
    tuples = context.view(op.indices).reshaped([batch * product(op.picks), len(axes)])
    offsets, actions = flat_indices(tuples, extents, axes.start, op.fault, outer * width)
    actions += gather_slices(
        context.view(op.params).reshaped([batch, outer, product(extents), width]),
        offsets.reshaped([batch, *op.picks]),
        context.view(op.output).reshaped([batch, outer, *op.picks, width]),
    )
    return actions + rescale_in_place(op, context)


@lowers(indexing.EmbeddingLookup)
def embedding_lookup(op: indexing.EmbeddingLookup, context: LoweringContext) -> list[Action]:
    if not op.is_hybrid:
        return gather(op, context)
    count, width = op.indices.size, product(op.params.shape[1:])
    offsets, actions = _row_indices(op, context)
    table = context.view(op.params).reshaped([op.params.shape[0], width])
    quantized = gather_rows(replace(table, dtype=op.stored_type), offsets, actions)
    columns = (View.constant(c[:, None]) for c in (op.params.scales, op.zero_points.astype("i4")))
    scale, zero_point = (
        c if c.shape == (1, 1) else gather_rows(c, offsets, actions) for c in columns
    )
    output = context.view(op.output).reshaped([count, width])
    return [*actions, Map.of(Epilogue.of(output, dequantize(quantized, scale, zero_point)))]


def _scatter(
    op: scatter.ScatterBase, context: LoweringContext, updates: View, *, adds: bool
) -> list[Action]:
    (count, depth), output = op.tuples, context.view(op.output)
    if count == 0:
        return []
    tuples = context.view(op.positions).reshaped([count, depth])
    offsets, actions = flat_indices(tuples, output.shape[:depth], 0, op.fault, op.output.size)
    offsets = offsets.sliced(0, 0, count * minimum(op.output.size, 1))
    width = product(output.shape[depth:])
    rows = output.reshaped([product(output.shape[:depth]), width])
    updates = (
        updates.reshaped([count, width]) if updates.rank else updates.broadcast((count, width))
    )
    if adds and output.dtype is DType.COMPLEX64:
        updates, rows = (v.parts().reshaped([v.shape[0], 2 * width]) for v in (updates, rows))
    return [*actions, Scatter(updates, offsets, rows, ReduceOp.SUM if adds else None)]


@lowers(scatter.ScatterNd, scatter.SegmentSum, shape_generic=True)
def scatter_sums(
    op: scatter.ScatterNd | scatter.SegmentSum, context: LoweringContext
) -> list[Action]:
    clearing = copy_view(View.constant(scalar_like(op.output)), context.view(op.output))
    return clearing + _scatter(op, context, context.view(op.updates), adds=True)


@lowers(scatter.SparseToDense, shape_generic=True)
def sparse_to_dense(op: scatter.SparseToDense, context: LoweringContext) -> list[Action]:
    clearing = copy_view(scalar(context.view(op.default)), context.view(op.output))
    values, output, count = context.view(op.values), context.view(op.output), op.indices.size
    if output.rank != 1 or count == 0:
        return clearing + _scatter(op, context, values, adds=False)
    # Into a vector, one pass checks the indices and writes. An empty one takes any index.
    indices = context.view(op.indices).reshaped([count])
    indices = indices.sliced(0, 0, count * minimum(op.output.size, 1))
    coordinate = Coordinate(0, 0, output.shape[0], output.strides[0])
    kernel = ScatterAlongAxis(values, indices, scalar(output), coordinate, None)
    return [*clearing, Failing(kernel, op.fault)]


_FOLDS = {
    Combine.NONE: None,
    Combine.ADD: ReduceOp.SUM,
    Combine.MUL: ReduceOp.PRODUCT,
    Combine.MAX: ReduceOp.MAX,
    Combine.MIN: ReduceOp.MIN,
}


@lowers(ScatterSlices)
def scatter_slices(op: ScatterSlices, context: LoweringContext) -> list[Action]:
    x, indices, updates, output = map(context.view, (*op.node.operands, op.output))
    if 0 in updates.shape:
        return copy_view(x, output)
    count, depth = product(indices.shape[:-1]), require_static(indices.shape[-1])
    extents, width = x.shape[:depth], product(x.shape[depth:])
    tuples = indices.reshaped([count, depth])
    offsets, actions = flat_indices(tuples, extents, 0, op.fault, width, wraps=True)
    kernel = Scatter(
        updates.reshaped([count, width]),
        offsets.sliced(0, 0, count * minimum(width, 1)),
        output.reshaped([product(extents), width]),
        _FOLDS[op.combine],
    )
    return [*copy_view(x, output), *actions, kernel]


@lowers(ScatterElements)
def scatter_elements(op: ScatterElements, context: LoweringContext) -> list[Action]:
    x, indices, updates, output = map(context.view, (*op.node.operands, op.output))
    if 0 in updates.shape:
        return copy_view(x, output)
    axis = op.resolved_axis
    coordinate = Coordinate(0, axis, x.shape[axis], output.strides[axis], wraps=True)
    across = output.stepped(axis, 0, 1, 0)
    kernel = ScatterAlongAxis(updates, indices, across, coordinate, _FOLDS[op.combine])
    return [*copy_view(x, output), Failing(kernel, op.fault)]


@lowers(
    segments.UnsortedSegmentSum,
    segments.UnsortedSegmentProd,
    segments.UnsortedSegmentMax,
    segments.UnsortedSegmentMin,
)
def unsorted_segments(op: segments.UnsortedSegment, context: LoweringContext) -> list[Action]:
    x, ids, output = map(context.view, (op.x, op.ids, op.output))
    clearing = copy_view(View.constant(op.initial), output)
    if 0 in ids.shape:
        return clearing
    count, width = product(ids.shape), product(output.shape[1:])
    rows = output.reshaped([output.shape[0], width])
    kernel = ScatterSegments(
        x.reshaped([count, width]), ids.reshaped([count]), rows, _FOLDS[op.combine]
    )
    return [*clearing, Failing(kernel, op.fault)]


@lowers(search.ArgsortRows)
def argsort_rows(op: search.ArgsortRows, context: LoweringContext) -> list[Action]:
    merged = View.scratch(DType.INT32, op.output.shape)
    return [SortRows(context.view(op.x), context.view(op.output), merged)]


@lowers(search.Where)
def where(op: search.Where, context: LoweringContext) -> list[Action]:
    assert op.length
    if 0 in op.x.shape:
        return copy_view(View.constant(scalar_like(op.length)), context.view(op.length))
    return [NonZeroIndices(*map(context.view, (op.x, op.output, op.length)))]


@lowers(search.Unique)
def unique(op: search.Unique, context: LoweringContext) -> list[Action]:
    assert op.length
    x = context.view(op.x)
    slots = UniqueValues.slots_for(x)
    kernel = UniqueValues(x, slots, *map(context.view, (*op.outputs, op.length)))
    return [*copy_view(slots.stored_constant(0), slots), kernel]


@lowers(search.HashtableLookup)
def hashtable_lookup(op: search.HashtableLookup, context: LoweringContext) -> list[Action]:
    width, keys = product(op.values.shape[1:]), context.view(op.keys)
    values, output = (context.view(t).reshaped([t.shape[0], width]) for t in (op.values, op.output))
    hits, zero = context.view(op.outputs[1]), View.constant(scalar_like(op.output))
    lookup = SortedLookup(context.view(op.asked), keys, values, output, hits, zero)
    if keys.value is not None and (keys.value[:-1] <= keys.value[1:]).all():
        return [lookup]
    return [Failing(ExpectSorted(keys), op.fault), lookup]


@lowers(HashtableFind)
def hashtable_find(op: HashtableFind, context: LoweringContext) -> list[Action]:
    assert op.values
    count, default = op.asked.size, scalar(context.view(op.default))
    values, output = (context.view(t).reshaped([t.size, 1]) for t in (op.values, op.output))
    asked, hits = context.view(op.asked).reshaped([count]), View.scratch(DType.BOOL, (count,))
    return [SortedLookup(asked, context.view(op.table), values, output, hits, default)]
