"""Gathers, scatters and searches."""

from dataclasses import replace

import numpy as np

from roundel.ir import Array, DType, Shape
from roundel.ir.dims import is_static, product, shape_hint
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.arithmetic.float_fallback import as_float
from roundel.kernels.arithmetic.formulas import dequantize, multiply, widen_half
from roundel.kernels.control import Action, Failing
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.indexing.gather import Coordinate, FlattenIndices, Gather, Scatter
from roundel.kernels.indexing.search import ExpectSorted, NonZeroIndices, SortedLookup, UniqueValues
from roundel.kernels.low_bit.ggml_packing import SCALE_BYTES, GatherPackedRows, panels_of
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view, rescale_in_place, scalar
from roundel.kernels.map import Map
from roundel.kernels.view import View, dense_strides
from roundel.lang import Value
from roundel.lang.targets import Isa
from roundel.ops.core.faults import Fault
from roundel.ops.tensor import gather as indexing
from roundel.ops.tensor import scatter, search
from roundel.ops.tensor.base import blank


def flat_indices(
    indices: View, lengths: Shape, first_axis: int, fault: Fault
) -> tuple[View, list[Action]]:
    """The row-major number of each tuple in [tuple, entry], and what must be done first."""
    strides, tuples = dense_strides(lengths), indices.value
    if tuples is not None and is_static([*lengths, *indices.shape]):
        limits, steps = (np.array(shape_hint(dims), np.int64) for dims in (lengths, strides))
        if ((tuples >= 0) & (tuples < limits)).all():
            return View.constant((tuples @ steps).astype(np.uint32)), []
    coordinates = tuple(
        Coordinate(entry, first_axis + entry, *axis)
        for entry, axis in enumerate(zip(lengths, strides, strict=True))
    )
    numbers = View.scratch(DType.UINT32, indices.shape[:1])
    return numbers, [Failing(FlattenIndices(indices, coordinates, numbers), fault)]


def _even_steps(numbers: Array) -> list[int] | None:
    """How much the numbers grow along each axis, if that is the same throughout."""
    steps = []
    for axis in range(numbers.ndim):
        differences = np.unique(np.diff(numbers.astype(np.int64), axis=axis)).tolist()
        if len(differences) > 1:
            return None
        steps.append(sum(differences))
    return steps


def gather_slices(params: View, numbers: View, output: View) -> list[Action]:
    """Takes [batch, outer, number, slice], [batch, *picks] and [batch, outer, *picks, slice].

    Constant numbers that are evenly spaced, as frames of a signal are, make a strided copy.
    """
    batch, outer, *picks, width = output.shape
    if numbers.value is not None and (steps := _even_steps(numbers.value)) is not None:
        by_batch, by_outer, by_number, by_element = params.strides
        across_batches, *across_picks = (step * by_number for step in steps)
        strides = [by_batch + across_batches, by_outer, *across_picks, by_element]
        first = int(numbers.value.flat[0]) * by_number
        return copy_view(params.restrided(output.shape, strides, first), output)
    count = product(picks)
    flat = output.reshaped([batch, outer, count, width])
    return [Gather(params, numbers.reshaped([batch, count]), flat)]


def gather_rows(table: View, numbers: View, actions: list[Action]) -> View:
    """Scratch with the numbered rows of a matrix, once the actions that this adds have run."""
    rows = View.scratch(table.dtype, (numbers.shape[0], table.shape[1]))
    source, destination = (view.expanded(0).expanded(0) for view in (table, rows))
    actions.extend(gather_slices(source, numbers.expanded(0), destination))
    return rows


@Formula
def _nibble(_: Isa, byte: Value, shift: Value) -> Value:
    return ((byte >> shift) & 15) - 8


def _gathered_blocks(op: indexing.Gathering, context: LoweringContext) -> list[Action]:
    """Only the rows that are asked for are decoded."""
    count, panels = product(op.picks), panels_of(op.params, context.target.isa)
    tuples = context.view(op.indices).reshaped([count, 1])
    numbers, actions = flat_indices(tuples, op.params.shape[:1], 0, op.fault)
    in_row, size = op.params.static_shape[1] // GGML_BLOCK, SCALE_BYTES + panels.code_bytes
    blocks, rows = count * in_row, View.scratch(DType.UINT16, (count, in_row, size // 2))
    actions.append(GatherPackedRows(panels, numbers, rows))
    scales = rows.restrided((blocks, 1, 1), (size // 2, 0, 0))
    half = GGML_BLOCK // 2
    steps: Expression = View(rows.buffer, DType.INT8, (blocks, 2, half), (size, half, 1), 2)
    if op.params.block_type is DType.GGML_Q4_0:
        codes = View(rows.buffer, DType.UINT8, (blocks, 1, half), (size, 0, 1), 2)
        steps = _nibble(codes, View.constant(np.array([[0], [4]], np.int32)))
    output = context.view(op.output).reshaped([blocks, 2, half])
    return [*actions, Map.of(Epilogue.of(output, multiply(as_float(steps), widen_half(scales))))]


@lowers(indexing.Gather, indexing.GatherNd, layouts=Layouts.UNSIGNED)
def gather(op: indexing.Gathering, context: LoweringContext) -> list[Action]:
    axes, shape = op.indexed_axes, op.params.shape
    if op.params.block_type and axes == range(1) and op.output.dtype is DType.FLOAT32:
        return _gathered_blocks(op, context)
    lengths, width = shape[axes.start : axes.stop], product(shape[axes.stop :])
    batch = product(op.indices.shape[: op.batch_rank])
    outer = product(shape[op.batch_rank : axes.start])
    tuples = context.view(op.indices).reshaped([batch * product(op.picks), len(axes)])
    numbers, actions = flat_indices(tuples, lengths, axes.start, op.fault)
    actions += gather_slices(
        context.view(op.params).reshaped([batch, outer, product(lengths), width]),
        numbers.reshaped([batch, *op.picks]),
        context.view(op.output).reshaped([batch, outer, *op.picks, width]),
    )
    return actions + rescale_in_place(op, context)


@lowers(indexing.EmbeddingLookup)
def embedding_lookup(op: indexing.EmbeddingLookup, context: LoweringContext) -> list[Action]:
    if not op.is_hybrid:
        return gather(op, context)
    count, width = op.indices.size, product(op.params.shape[1:])
    tuples = context.view(op.indices).reshaped([count, 1])
    numbers, actions = flat_indices(tuples, op.params.shape[:1], 0, op.fault)
    table = context.view(op.params).reshaped([op.params.shape[0], width])
    steps = gather_rows(replace(table, dtype=op.stored_type), numbers, actions)
    columns = (View.constant(c[:, None]) for c in (op.params.scales, op.zero_points.astype("i4")))
    scale, zero_point = (
        c if c.shape == (1, 1) else gather_rows(c, numbers, actions) for c in columns
    )
    output = context.view(op.output).reshaped([count, width])
    return [*actions, Map.of(Epilogue.of(output, dequantize(steps, scale, zero_point)))]


def _scattered(
    op: scatter.Scattering, context: LoweringContext, updates: View, *, adds: bool
) -> list[Action]:
    (count, depth), output = op.tuples, context.view(op.output)
    if count == 0:
        return []
    tuples = context.view(op.positions).reshaped([count, depth])
    numbers, actions = flat_indices(tuples, output.shape[:depth], 0, op.fault)
    width = product(output.shape[depth:])
    rows = output.reshaped([product(output.shape[:depth]), width])
    updates = (
        updates.reshaped([count, width]) if updates.rank else updates.broadcast((count, width))
    )
    if adds and output.dtype is DType.COMPLEX64:
        updates, rows = (v.parts().reshaped([v.shape[0], 2 * width]) for v in (updates, rows))
    return [*actions, Scatter(updates, numbers, rows, adds)]


@lowers(scatter.ScatterNd, scatter.SegmentSum, shape_generic=True)
def scatter_sums(
    op: scatter.ScatterNd | scatter.SegmentSum, context: LoweringContext
) -> list[Action]:
    clearing = copy_view(View.constant(blank(op.output)), context.view(op.output))
    return clearing + _scattered(op, context, context.view(op.updates), adds=True)


@lowers(scatter.SparseToDense, shape_generic=True)
def sparse_to_dense(op: scatter.SparseToDense, context: LoweringContext) -> list[Action]:
    clearing = copy_view(scalar(context.view(op.default)), context.view(op.output))
    return clearing + _scattered(op, context, context.view(op.values), adds=False)


@lowers(search.Where)
def where(op: search.Where, context: LoweringContext) -> list[Action]:
    assert op.length
    if 0 in op.x.shape:
        return copy_view(View.constant(blank(op.length)), context.view(op.length))
    return [NonZeroIndices(*map(context.view, (op.x, op.output, op.length)))]


@lowers(search.Unique)
def unique(op: search.Unique, context: LoweringContext) -> list[Action]:
    assert op.length
    x = context.view(op.x)
    slots = UniqueValues.slots_for(x)
    listing = UniqueValues(x, slots, *map(context.view, (*op.outputs, op.length)))
    return [*copy_view(slots.stored_constant(0), slots), listing]


@lowers(search.HashtableLookup)
def hashtable_lookup(op: search.HashtableLookup, context: LoweringContext) -> list[Action]:
    width, keys = product(op.values.shape[1:]), context.view(op.keys)
    values, output = (context.view(t).reshaped([t.shape[0], width]) for t in (op.values, op.output))
    finding = SortedLookup(
        context.view(op.asked), keys, values, output, context.view(op.outputs[1])
    )
    if keys.value is not None and (keys.value[:-1] <= keys.value[1:]).all():
        return [finding]
    return [Failing(ExpectSorted(keys), op.fault), finding]
