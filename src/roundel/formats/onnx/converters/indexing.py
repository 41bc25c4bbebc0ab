"""Converts gathers and scatters. Negative indices count from the end."""

from collections.abc import Sequence
from math import prod

import numpy as np

from roundel.formats.onnx.arrays import align_to_axis, concat, fill, positions, wrap_negative
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.ir import Dim, DType
from roundel.ops.core.value import Value, int32s, where


def _iota(like: Value, dims: Sequence[Dim], axis: int) -> Value:
    """Returns each element's index along an axis (iota), with a last axis to concatenate on."""
    numbers = align_to_axis(
        positions(like.builder, dims[axis]).astype(like.dtype), axis, len(dims) + 1
    )
    return numbers.broadcast_to([*dims, 1])


def _coordinates(x: Value, indices: Value, axis: int) -> Value:
    """Returns full coordinates: the indices along one axis, and their own along the others."""
    axis = x.resolve_axis(axis)
    given = wrap_negative(indices, x.builder.dim_value(x.shape[axis])).expand_dims(-1)
    parts = [given if n == axis else _iota(indices, indices.shape, n) for n in range(x.rank)]
    return concat(parts, -1)


def _tuples(x: Value, indices: Value, first_axis: int = 0) -> Value:
    dims = x.shape[first_axis : first_axis + static_dim(indices.shape[-1])]
    return wrap_negative(indices, x.builder.shape_value(dims))


@converts("Gather", widening={})
def gather(node: OnnxNode, x: Value, indices: Value) -> Value:
    axis = x.resolve_axis(node["axis"])
    return x.take(wrap_negative(indices, node.builder.dim_value(x.shape[axis])), axis)


@converts("GatherElements", widening={})
def gather_elements(node: OnnxNode, x: Value, indices: Value) -> Value:
    return x.apply("GATHER_ND", _coordinates(x, indices, node["axis"]))


@converts("GatherND", widening={})
def gather_nd(node: OnnxNode, x: Value, indices: Value) -> Value:
    shared = node.get("batch_dims", 0)
    batches = [_iota(indices, indices.shape[:-1], axis) for axis in range(shared)]
    return x.apply("GATHER_ND", concat([*batches, _tuples(x, indices, shared)], -1))


def _scattered(node: OnnxNode, x: Value, tuples: Value, updates: Value) -> Value:
    tuples = tuples.clip(-1, 2**31 - 1).astype(DType.INT32)

    def summed(values: Value, dims: Sequence[Dim]) -> Value:
        shape = node.builder.shape_value(dims)
        return tuples.apply("SCATTER_ND", values, shape, dtype=values.dtype, shape=dims)

    if node.choice("reduction", "none", "add") == "add":
        return x + summed(updates, x.shape)
    # SCATTER_ND sums repeated indices. ONNX forbids repeats, but those that agree are common.
    indexed = x.shape[: static_dim(tuples.shape[-1])]
    wide = DType.INT32 if x.dtype is DType.BOOL else x.dtype
    counts = summed(fill(x.coerce(np.ones((), wide.numpy)), tuples.shape[:-1]), indexed)
    counts = align_to_axis(counts, 0, x.rank)
    written = summed(updates.astype(wide), x.shape) / counts.maximum(1)
    return where(counts > 0, written.astype(x.dtype), x)


@converts("Scatter", "ScatterElements", widening=NUMBERS)
def scatter_elements(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    return _scattered(node, x, _coordinates(x, indices, node["axis"]), updates)


def _block(x: Value, tuples: Value) -> tuple[list[int], list[int]] | None:
    """Returns the start and the sizes of a block of x, if constant tuples list it in order."""
    if tuples.array is None or not tuples.array.size:
        return None
    rows = tuples.array.reshape(-1, tuples.array.shape[-1])
    start, sizes = rows[0].tolist(), (rows[-1] - rows[0] + 1).tolist()
    is_inside = len(start) <= x.rank and all(
        isinstance(length, int) and 0 <= first < first + size <= length
        for first, size, length in zip(start, sizes, x.shape, strict=False)
    )
    if not is_inside or prod(sizes) != len(rows):
        return None
    is_in_order = np.array_equal(np.indices(sizes).reshape(len(sizes), -1).T + start, rows)
    return (start, sizes) if is_in_order else None


@converts("ScatterND", widening=NUMBERS)
def scatter_nd(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    tuples = _tuples(x, indices)
    if node.choice("reduction", "none", "add") == "none" and (block := _block(x, tuples)):
        # PyTorch exports an assignment to a slice in this way.
        start, sizes = block
        rest = x.shape[len(sizes) :]
        corner = int32s([*start, *[0] * len(rest)])
        return x.apply("DYNAMIC_UPDATE_SLICE", updates.reshape([*sizes, *rest]), corner)
    return _scattered(node, x, tuples, updates)


@converts("NonZero")
def non_zero(node: OnnxNode, x: Value) -> Value:
    return x.astype(DType.BOOL).apply("WHERE", dtype=DType.INT64).transpose([1, 0])


@converts("Compress", widening={})
def compress(node: OnnxNode, x: Value, condition: Value) -> Value:
    chosen = condition.apply("WHERE", dtype=DType.INT64).squeeze(1)
    if "axis" in node.attributes:
        return x.take(chosen, node["axis"])
    return x.reshape([x.size]).take(chosen)
