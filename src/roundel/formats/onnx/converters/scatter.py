"""Converts scatters, and the operators that are made of one: MaxUnpool, Col2Im and Unique."""

from collections.abc import Sequence
from math import prod

import numpy as np

from roundel.formats.onnx.arrays import align_to_axis, concat, fill, flatten, positions
from roundel.formats.onnx.converters.shaping import named_dims
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.formats.onnx.windows import explicit_pads, window_axes_of
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import product, size_hint
from roundel.ir.guards import must_equal
from roundel.ops.composite.padding import pad_by
from roundel.ops.core.checks import INDEX_CODES, expect, expect_rank
from roundel.ops.core.value import Value, int32s
from roundel.ops.tensor.scatter_into import (
    SCATTER_ELEMENTS_CODE,
    SCATTER_SLICES_CODE,
    Combine,
    iota,
)
from roundel.ops.tensor.search import ARGSORT_ROWS_CODE
from roundel.ops.vision.overlap_add import OVERLAP_ADD_CODE

#: With this many taps in a row, adding them as vectors repays a transpose.
_MIN_VECTOR_TAPS = 8
_WITH_BOOLEANS = {**NUMBERS, DType.BOOL: DType.INT32}


def _block(x: Value, tuples: Value) -> tuple[list[int], list[int]] | None:
    """Returns the start and the sizes of a block of x, if constant tuples list it in order."""
    if tuples.array is None or not tuples.array.size:
        return None
    rows = tuples.array.reshape(-1, tuples.array.shape[-1])
    dims = [dim if isinstance(dim, int) else 0 for dim in x.shape[: rows.shape[1]]]
    rows = np.where(rows < 0, rows + dims, rows)
    start, sizes = rows[0].tolist(), (rows[-1] - rows[0] + 1).tolist()
    is_inside = len(start) <= x.rank and all(
        isinstance(length, int) and 0 <= first < first + size <= length
        for first, size, length in zip(start, sizes, x.shape, strict=False)
    )
    if not is_inside or prod(sizes) != len(rows):
        return None
    is_in_order = np.array_equal(np.indices(sizes).reshape(len(sizes), -1).T + start, rows)
    return (start, sizes) if is_in_order else None


@converts("Scatter", "ScatterElements", "ScatterND", widening=_WITH_BOOLEANS)
def scatter(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    def scattered(into: Value, values: Value, combine: Combine) -> Value:
        if node.op == "ScatterND":
            return into.apply(SCATTER_SLICES_CODE, indices, values, combine=int(combine))
        options = {"combine": int(combine), "axis": x.resolve_axis(node["axis"])}
        return into.apply(SCATTER_ELEMENTS_CODE, indices, values, **options)

    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if node.op == "ScatterND" and reduction == "none" and (block := _block(x, indices)):
        # PyTorch exports an assignment to a slice in this way.
        start, sizes = block
        rest = x.shape[len(sizes) :]
        corner = int32s([*start, *[0] * len(rest)])
        return x.apply("DYNAMIC_UPDATE_SLICE", updates.reshape([*sizes, *rest]), corner)
    if reduction != "mean":
        return scattered(x, updates, Combine[reduction.upper()])
    wide = x.dtype if x.dtype is DType.FLOAT32 else DType.INT64
    sums, one = (
        scattered(x.astype(wide), updates.astype(wide), Combine.ADD),
        x.builder.value(1, wide),
    )
    counts = scattered(fill(one, x.shape), fill(one, updates.shape), Combine.ADD)
    return sums.apply("DIV" if wide is DType.FLOAT32 else "FLOOR_DIV", counts).astype(x.dtype)


def _into_vector(
    start: float, length: Dim, indices: Value, updates: Value, combine: Combine = Combine.NONE
) -> Value:
    vector = fill(updates.coerce(start), [length])
    return vector.apply(SCATTER_ELEMENTS_CODE, indices, updates, combine=int(combine))


@converts("TensorScatter", widening={})
def update_cache(node: OnnxNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = cache.resolve_axis(node["axis"])
    expect(axis > 0, "its axis may not be the batch's")
    expect_rank(update.tensor, cache.rank)
    dims, like = update.shape[: axis + 1], node.builder.value(0, DType.INT64)
    *leading, places = (iota(like, dims, n) for n in range(axis + 1))
    if starts:
        places += align_to_axis(starts, 0, axis + 2)
    length = node.builder.dim_value(cache.shape[axis]).astype(DType.INT64)
    if node.choice("mode", "linear", "circular") == "circular":
        places %= length
    return cache.apply(SCATTER_SLICES_CODE, concat([*leading, places], -1), update)


@converts("MaxUnpool")
def unpool(node: OnnxNode, x: Value, indices: Value, shape: Value | None = None) -> Value:
    if shape:
        dims = named_dims(shape)
    else:
        window_axes = window_axes_of(node, node["kernel_shape"])
        axes = zip(x.shape[2:], window_axes, explicit_pads(node, len(window_axes)), strict=True)
        dims = [*x.shape[:2], *((n - 1) * w.stride + w.taps - sum(pads) for n, w, pads in axes)]
    size, places = product(dims), indices.reshape([x.size, 1])
    shape = node.builder.shape_value([size]).astype(indices.dtype)
    flat = places.apply(
        "SPARSE_TO_DENSE", shape, x.reshape([x.size]), x.coerce(0), dtype=x.dtype, shape=[size]
    )
    return flat.reshape(dims)


@converts("Col2Im", widening=NUMBERS)
def col2im(node: OnnxNode, x: Value, image_shape: Value, block_shape: Value) -> Value:
    expect_rank(x.tensor, 3)
    dims, taps = named_dims(image_shape), named_dims(block_shape)
    count, batch, channels = len(dims), x.shape[0], x.shape[1] // product(taps)
    steps, pads = window_axes_of(node, [1] * count), explicit_pads(node, count)
    blocks = [
        (dim + sum(pair) - (size - 1) * step.dilation - 1) // step.stride + 1
        for dim, pair, size, step in zip(dims, pads, taps, steps, strict=True)
    ]
    expect(
        must_equal(x.shape[2], product(blocks)),
        f"tensor {x.tensor} should have a column for each of {product(blocks)} blocks",
    )
    # Taps and blocks may change roles, and the one that comes last should be contiguous.
    split = x.reshape([batch * channels, *taps, *blocks])
    outer, inner = [step.dilation for step in steps], [step.stride for step in steps]
    if inner[-1] > 1 and size_hint(taps[-1]) >= _MIN_VECTOR_TAPS:
        split = split.transpose([0, *range(count + 1, split.rank), *range(1, count + 1)])
        outer, inner = inner, outer
    sums = split.apply(OVERLAP_ADD_CODE, strides=outer, dilations=inner)
    ends = zip(dims, pads, sums.shape[1:], strict=True)
    image = pad_by(sums, [(-before, dim + before - size) for dim, (before, _), size in ends])
    return image.reshape([batch, channels, *dims])


def _argsort(rows: Value) -> Value:
    return rows.apply(ARGSORT_ROWS_CODE, dtype=DType.INT32)


def _distinct_elements(x: Value) -> tuple[Value, Value]:
    """Returns where each distinct value first appears, in order, and each element's place there."""
    blanks = [Tensor(x.builder.fresh_name("UNIQUE"), t, ()) for t in (x.dtype, DType.INT32)]
    code = INDEX_CODES[DType.INT32]
    values, places = x.builder.add_all("UNIQUE", [x.tensor], blanks, idx_out_type=code)
    numbers, inverse = positions(x.builder, x.size), x.coerce(places)
    return _into_vector(2**31 - 1, values.size, inverse, numbers, Combine.MIN), inverse


def _distinct_rows(rows: Value) -> tuple[Value, Value]:
    """Like `_distinct_elements`, but the rows come in ascending order."""
    order, numbers = _argsort(rows), positions(rows.builder, rows.shape[0])
    is_same = rows.take(order).equal(rows.take(order.take((numbers - 1).maximum(0))))
    is_new = ~is_same.reduce("REDUCE_ALL", 1) | numbers.equal(0)
    ranks = is_new.astype(DType.INT32).apply("CUMSUM", int32s(0)) - 1
    firsts = order.take(is_new.apply("WHERE", dtype=DType.INT64).squeeze(1))
    return firsts, _into_vector(0, rows.shape[0], order, ranks)


@converts("Unique", widening={})
def unique(node: OnnxNode, x: Value) -> Sequence[Value]:
    axis = x.resolve_axis(node["axis"]) if "axis" in node.attributes else 0
    x = x if "axis" in node.attributes else x.reshape([x.size])
    keys, order = x.astype(_WITH_BOOLEANS.get(x.dtype, x.dtype)), None
    if x.rank == 1:
        firsts, places = _distinct_elements(keys)
        order = _argsort(keys.take(firsts).expand_dims(1)) if node["sorted"] else None
    else:
        firsts, places = _distinct_rows(flatten(keys.moveaxis(axis, 0), 1))
        order = None if node["sorted"] else _argsort(firsts.expand_dims(1))
    if order:
        ranks = _into_vector(0, order.size, order, positions(node.builder, order.size))
        firsts, places = firsts.take(order), ranks.take(places)
    ones = fill(places.coerce(1), places.shape)
    counts = _into_vector(0, firsts.size, places, ones, Combine.ADD)
    return [x.take(firsts, axis), *(v.astype(DType.INT64) for v in (firsts, places, counts))]
