"""NumPy's ways of arranging elements, on values whose lengths may be dynamic."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import add, mul

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.builder import Builder
from roundel.formats.onnx.values import Operand, Value, constant, require_static, where
from roundel.ir import Dim, DType, Symbol
from roundel.ir.dims import is_static, product, terms_of
from roundel.ops.core.builder import int32s
from roundel.ops.core.checks import INDEX_CODES, expect
from roundel.ops.core.declaration import InferredShape
from roundel.ops.numerics.fixed_point import INT32_MAX


def _once(builder: Builder, key: object, make: Callable[[], Value]) -> Value:
    if key not in builder.shared:
        builder.shared[key] = make().tensor
    return Value(builder, builder.shared[key])


def length(builder: Builder, dim: Dim) -> Value:
    """An int32 scalar, measured on the tensors that the symbols come from."""

    def measure(symbol: Symbol) -> Value:
        tensor, axis = builder.sources[symbol]
        code = INDEX_CODES[DType.INT32]
        shape = partial(Value(builder, tensor).apply, "SHAPE", dtype=DType.INT32, out_type=code)
        return _once(builder, tensor, shape).apply("GATHER", int32s(axis))

    def term(symbols: Sequence[Symbol], factor: int) -> Value:
        lengths = [_once(builder, symbol, partial(measure, symbol)) for symbol in symbols]
        return reduce(mul, lengths) * factor if lengths else constant(builder, int32s(factor))

    if not builder.can_measure(dim):
        raise UnsupportedError("with a length that is decided inside a subgraph")
    return _once(builder, dim, lambda: reduce(add, (term(*part) for part in terms_of(dim))))


def vector(builder: Builder, dims: Sequence[Dim]) -> Value:
    if is_static(dims):
        return constant(builder, int32s(dims))
    return _once(builder, tuple(dims), lambda: stack([length(builder, dim) for dim in dims], 0))


def new_shape(builder: Builder, dims: Sequence[Dim]) -> Value:
    """RESHAPE's second input. One dynamic length needs no measuring."""
    has_rest = sum(not isinstance(dim, int) for dim in dims) == 1 and 0 not in dims
    return vector(builder, [dim if isinstance(dim, int) or not has_rest else -1 for dim in dims])


def reshape(x: Value, dims: Sequence[Dim]) -> Value:
    if tuple(dims) == x.shape:
        return x
    if x.array is not None and is_static(dims) and x.size == 0:
        return x.of(x.array.reshape(int32s(dims)))
    return x.apply("RESHAPE", new_shape(x.builder, dims), shape=dims)


def scalar(x: Value) -> Value:
    return reshape(x, [])


def unsqueeze(x: Value, axis: int) -> Value:
    if sum(not isinstance(dim, int) for dim in x.shape) > 1:
        return x.apply("EXPAND_DIMS", int32s(axis))
    axis %= x.rank + 1
    return reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def squeeze(x: Value, *axes: int) -> Value:
    return x.apply("SQUEEZE", squeeze_dims=[x.axis(axis) for axis in axes]) if axes else x


def along(x: Value, axis: int, rank: int) -> Value:
    """Shapes x so that its axes start at `axis` when it meets a tensor of that rank."""
    return reshape(x, [*x.shape, *[1] * (rank - axis - x.rank)]) if x.rank else x


def flatten(x: Value, axis: int) -> Value:
    """A matrix with the axes before `axis` as its rows."""
    return reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.rank)) else x.apply("TRANSPOSE", int32s(order))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return transpose(x, order)


def concat(values: Sequence[Value], axis: int) -> Value:
    axis = values[0].axis(axis)
    first, *others = [value for value in values if value.shape[axis] != 0] or values[:1]
    return first.apply("CONCATENATION", *others, axis=axis) if others else first


def stack(values: Sequence[Value], axis: int) -> Value:
    first, *others = values
    return first.apply("PACK", *others, axis=axis % (first.rank + 1), values_count=len(values))


def take(x: Value, indices: Value | int, axis: int = 0) -> Value:
    given = int32s(indices) if isinstance(indices, int) else indices
    return x.apply("GATHER", given, axis=x.axis(axis))


def wrapped(indices: Value, count: Value) -> Value:
    """Negative indices count from the end."""
    if indices.array is not None and not (indices.array < 0).any():
        return indices
    return where(indices < 0, indices + count.cast(indices.dtype), indices)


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
    added, filler = np.maximum(int32s(margins), 0), x.of(value)
    if added.any() and filler.number == 0:
        x = x.apply("PAD", added)
    elif added.any():
        x = x.apply("PADV2", added, scalar(filler))
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in margins]
    return cut(x, dict(enumerate(crops)))


def fill(value: Value, dims: Sequence[Dim]) -> Value:
    shape = vector(value.builder, dims)
    return shape.apply("FILL", scalar(value), dtype=value.dtype, shape=dims)


def broadcast_to(x: Value, dims: Sequence[Dim]) -> Value:
    if tuple(dims) == x.shape:
        return x
    return x.apply("BROADCAST_TO", vector(x.builder, dims), shape=dims)


def count_to(limit: Value) -> Value:
    """0, 1, ... to below an integer scalar."""
    return limit.of(0).apply("RANGE", limit, 1, shape=limit.lengths)


def positions(builder: Builder, dim: Dim) -> Value:
    """0, 1, ... to below a length. Inference can follow a dynamic one through FILL, not RANGE."""
    if isinstance(dim, int):
        return count_to(length(builder, dim))
    return fill(constant(builder, int32s(1)), [dim]).apply("CUMSUM", int32s(0), exclusive=True)


def reduced(op: str, x: Value, axes: Sequence[int] | Value, *, keep: bool = False) -> Value:
    if isinstance(axes, Value) and axes.array is None:
        count = len(axes.lengths)
        expect(count <= x.rank, f"tensor {x.tensor} does not have {count} axes")
        shape: InferredShape = [None] * (x.rank if keep else x.rank - count)
        return x.apply(op, axes.cast(DType.INT32), shape=shape, keep_dims=keep)
    listed = axes.integers("axes") if isinstance(axes, Value) else axes
    return x.apply(op, int32s([x.axis(axis) for axis in listed]), keep_dims=keep) if listed else x


def marks(axes: Value, rank: int) -> Value:
    """A matrix with a row for each of the axes, which is true in that axis's column."""
    return reshape(axes.cast(DType.INT32) % rank, [axes.size, 1]).equals(int32s(range(rank)))


def spread(entries: Value, axes: Value | None, defaults: Value) -> Value:
    """The vector `defaults`, which has a number for each axis, with entries for some axes."""
    if axes is None:
        return entries
    chosen = marks(axes, require_static(defaults.size))
    placed = reduced("SUM", where(chosen, unsqueeze(entries, 1), 0), [0])
    return where(reduced("REDUCE_ANY", chosen, [0]), placed, defaults)
