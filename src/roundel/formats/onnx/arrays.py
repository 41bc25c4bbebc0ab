"""Adds the array operations that converters share beyond those of `Value`, on any dimensions."""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx.values import builder_of, constant_ints, static_dim, symbolic_elements
from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import INDEX_TYPES, expect
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.value import Value, concatenate, int32s, where
from roundel.ops.vision.batched_nms import NMS_CODE

#: Each element that these give is one of their first input's.
_KEEP_POSITIONS = frozenset(
    {"CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER"}
)


def scalar(x: Value) -> Value:
    return x.reshape([])


def align_to_axis(x: Value, axis: int, rank: int) -> Value:
    """Reshapes x so that it broadcasts from `axis` on against a tensor of that rank."""
    return x.reshape([*x.shape, *[1] * (rank - axis - x.rank)]) if x.rank else x


def flatten(x: Value, axis: int) -> Value:
    """Returns a matrix with the axes before `axis` as its rows."""
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


def reshape_exactly(x: Value, shape: Sequence[Dim]) -> Value:
    """Reshapes with no -1, so that an input of another size is an error and is not broadcast."""
    if x.size == product(shape):
        return x.reshape(shape)
    return x.apply("RESHAPE", x.builder.shape_value(shape), shape=shape)


def concat(values: Sequence[Value], axis: int) -> Value:
    axis = values[0].resolve_axis(axis)
    return concatenate([value for value in values if value.shape[axis] != 0] or values[:1], axis)


def _holds_positions(indices: Value) -> bool:
    """Whether the values come from an operator that finds positions, so that none is negative."""
    tensor = indices.tensor
    while node := builder_of(indices).producers.get(tensor):
        if node.op not in _KEEP_POSITIONS or node.operands[0].dtype not in INDEX_TYPES:
            finds = node.op in ("WHERE", "ARG_MAX", "ARG_MIN") or node.custom_code == NMS_CODE
            return finds or (node.op == "TOPK_V2" and tensor is node.outputs[1])
        tensor = node.operands[0]
    return False


def wrap_negative(indices: Value, count: Value) -> Value:
    """Adds `count` to the negative indices, which count from the end."""
    if indices.array is not None and not (indices.array < 0).any():
        return indices
    if _holds_positions(indices):
        return indices
    return where(indices < 0, indices + count.astype(indices.dtype), indices)


def fill(value: Value, dims: Sequence[Dim]) -> Value:
    shape = value.builder.shape_value(dims)
    return shape.apply("FILL", scalar(value), dtype=value.dtype, shape=dims)


def arange_to(limit: Value) -> Value:
    """Returns 0, 1, ... up to but excluding an integer scalar."""
    return limit.coerce(0).apply("RANGE", limit, 1, shape=symbolic_elements(limit))


def positions(builder: GraphBuilder, dim: Dim) -> Value:
    """Returns arange(dim). Inference follows a symbolic dimension through FILL, but not RANGE."""
    if isinstance(dim, int):
        return arange_to(builder.dim_value(dim))
    return fill(builder.value(int32s(1)), [dim]).apply("CUMSUM", int32s(0), exclusive=True)


def reduce_axes(op: str, x: Value, axes: Sequence[int] | Value, *, keepdims: bool = False) -> Value:
    if isinstance(axes, Value) and axes.array is None:
        count = len(symbolic_elements(axes))
        expect(count <= x.rank, f"tensor {x.tensor} does not have {count} axes")
        shape: InferredShape = [None] * (x.rank if keepdims else x.rank - count)
        return x.apply(op, axes.astype(DType.INT32), shape=shape, keep_dims=keepdims)
    listed = constant_ints(axes, "axes") if isinstance(axes, Value) else axes
    return (
        x.apply(op, int32s([x.resolve_axis(axis) for axis in listed]), keep_dims=keepdims)
        if listed
        else x
    )


def axis_mask(axes: Value, rank: int) -> Value:
    """Returns a matrix with a row for each of the axes, which is true in that axis's column."""
    return (axes.astype(DType.INT32) % rank).reshape([axes.size, 1]).equal(int32s(range(rank)))


def scatter_to_axes(entries: Value, axes: Value | None, defaults: Value) -> Value:
    """Returns `defaults`, which has a number for each axis, with `entries` in place at `axes`."""
    if axes is None:
        return entries
    rank = static_dim(defaults.size)
    if axes.array is not None and entries.array is None:
        # Shape inference can follow each element through a gather.
        sources = np.arange(rank, dtype=np.int32)
        sources[constant_ints(axes, "axes")] = rank + np.arange(axes.array.size)
        return concatenate([defaults, entries], 0).take(sources)
    chosen = axis_mask(axes, rank)
    placed = reduce_axes("SUM", where(chosen, entries.expand_dims(1), 0), [0])
    return where(reduce_axes("REDUCE_ANY", chosen, [0]), placed, defaults)
