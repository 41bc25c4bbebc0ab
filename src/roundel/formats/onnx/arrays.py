"""NumPy's ways of arranging elements, on values whose lengths may be dynamic."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundel.formats.onnx.values import constant_ints, static_dim, symbolic_elements
from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.ops.core.builder import GraphBuilder, Operand, Value, concatenate, int32s, where
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import InferredShape
from roundel.ops.numerics.fixed_point import INT32_MAX


def scalar(x: Value) -> Value:
    return x.reshape([])


def along(x: Value, axis: int, rank: int) -> Value:
    """Shapes x so that its axes start at `axis` when it meets a tensor of that rank."""
    return x.reshape([*x.shape, *[1] * (rank - axis - x.rank)]) if x.rank else x


def flatten(x: Value, axis: int) -> Value:
    """A matrix with the axes before `axis` as its rows."""
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


def concat(values: Sequence[Value], axis: int) -> Value:
    axis = values[0].resolve_axis(axis)
    return concatenate([value for value in values if value.shape[axis] != 0] or values[:1], axis)


def wrapped(indices: Value, count: Value) -> Value:
    """Negative indices count from the end."""
    if indices.array is not None and not (indices.array < 0).any():
        return indices
    return where(indices < 0, indices + count.astype(indices.dtype), indices)


def cut(x: Value, slices: Mapping[int, slice]) -> Value:
    """x[slices], by axis."""
    bounds = [slices.get(axis, slice(None)) for axis in range(x.rank)]
    if all(
        range(dim)[bound] == range(dim)
        if isinstance(dim, int)
        else not bound.start and bound.stop is None and bound.step in (None, 1)
        for dim, bound in zip(x.shape, bounds, strict=True)
    ):
        return x
    begin, end, steps = (
        int32s([max(-INT32_MAX, min(number or default, INT32_MAX)) for number in numbers])
        for numbers, default in (
            ([bound.start for bound in bounds], 0),
            ([bound.stop for bound in bounds], 0),
            ([bound.step for bound in bounds], 1),
        )
    )
    begin_mask = sum((bound.start is None) << axis for axis, bound in enumerate(bounds))
    end_mask = sum((bound.stop is None) << axis for axis, bound in enumerate(bounds))
    return x.apply("STRIDED_SLICE", begin, end, steps, begin_mask=begin_mask, end_mask=end_mask)


def pad(x: Value, margins: Sequence[tuple[int, int]], value: Operand = 0) -> Value:
    """The margins are those of the last axes. A negative one crops."""
    margins = [*[(0, 0)] * (x.rank - len(margins)), *margins]
    added, filler = np.maximum(int32s(margins), 0), x.coerce(value)
    if added.any() and filler.number == 0:
        x = x.apply("PAD", added)
    elif added.any():
        x = x.apply("PADV2", added, scalar(filler))
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in margins]
    return cut(x, dict(enumerate(crops)))


def fill(value: Value, dims: Sequence[Dim]) -> Value:
    shape = value.builder.shape_value(dims)
    return shape.apply("FILL", scalar(value), dtype=value.dtype, shape=dims)


def count_to(limit: Value) -> Value:
    """0, 1, ... to below an integer scalar."""
    return limit.coerce(0).apply("RANGE", limit, 1, shape=symbolic_elements(limit))


def positions(builder: GraphBuilder, dim: Dim) -> Value:
    """0, 1, ... to below a length. Inference can follow a dynamic one through FILL, not RANGE."""
    if isinstance(dim, int):
        return count_to(builder.dim_value(dim))
    return fill(builder.value(int32s(1)), [dim]).apply("CUMSUM", int32s(0), exclusive=True)


def reduced(op: str, x: Value, axes: Sequence[int] | Value, *, keep: bool = False) -> Value:
    if isinstance(axes, Value) and axes.array is None:
        count = len(symbolic_elements(axes))
        expect(count <= x.rank, f"tensor {x.tensor} does not have {count} axes")
        shape: InferredShape = [None] * (x.rank if keep else x.rank - count)
        return x.apply(op, axes.astype(DType.INT32), shape=shape, keep_dims=keep)
    listed = constant_ints(axes, "axes") if isinstance(axes, Value) else axes
    return (
        x.apply(op, int32s([x.resolve_axis(axis) for axis in listed]), keep_dims=keep)
        if listed
        else x
    )


def marks(axes: Value, rank: int) -> Value:
    """A matrix with a row for each of the axes, which is true in that axis's column."""
    return (axes.astype(DType.INT32) % rank).reshape([axes.size, 1]).equal(int32s(range(rank)))


def spread(entries: Value, axes: Value | None, defaults: Value) -> Value:
    """The vector `defaults`, which has a number for each axis, with entries for some axes."""
    if axes is None:
        return entries
    chosen = marks(axes, static_dim(defaults.size))
    placed = reduced("SUM", where(chosen, entries.expand_dims(1), 0), [0])
    return where(reduced("REDUCE_ANY", chosen, [0]), placed, defaults)
