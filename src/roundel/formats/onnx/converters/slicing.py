"""Converts slices, splits and padding."""

import numpy as np

from roundel.formats.onnx import arrays
from roundel.formats.onnx.arrays import arange_to, scalar, scatter_to_axes
from roundel.formats.onnx.converters.shaping import all_known, known_dims
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import constant_ints, static_dim, symbolic_elements
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import divide_exactly
from roundel.ops.composite import padding
from roundel.ops.composite.padding import pad_by, strided_slice
from roundel.ops.core.checks import expect
from roundel.ops.core.shape_values import is_nonnegative
from roundel.ops.core.value import Value, int32s, stack, where
from roundel.ops.numerics.fixed_point import INT32_MAX
from roundel.ops.tensor.pad import Mirror

#: A constant this long that is sliced to a dynamic size is a position table, which is meant to
#: cover that size. Gathering from it keeps the size's symbol, so one program serves all sizes.
_MIN_TABLE_SIZE = 64


def _as_int32(bounds: Value) -> Value:
    if bounds.dtype is DType.INT32:
        return bounds
    # Clipping a dimension, which fits anyway, would only hide it from shape inference.
    known = all_known(symbolic_elements(bounds))
    if known is not None and bounds.array is None:
        clipped = [max(-INT32_MAX, min(n, INT32_MAX)) if isinstance(n, int) else n for n in known]
        return bounds.builder.shape_value(clipped)
    return bounds.clip(-INT32_MAX, INT32_MAX).astype(DType.INT32)


@converts("Slice", widening={})
def slice_of(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    if node.opset < 10:
        names = ("starts", "ends", "axes")
        given = tuple(x.coerce(np.array(node[n], np.int64)) for n in names if n in node.attributes)
    starts, ends, axes, steps = (*given, None, None)[:4]
    assert starts is not None
    assert ends is not None
    count = static_dim(starts.size)
    expect(count <= x.rank, f"it names more axes than tensor {x.tensor} has")
    axes, steps = axes or x.coerce(int32s(range(count))), steps or x.coerce(int32s([1] * count))
    known = [symbolic_elements(bounds) for bounds in (axes, starts, ends, steps)]
    slices: dict[int, slice] = {}
    prefixes: dict[int, Dim] = {}
    for axis, start, end, step in zip(*known, strict=True):
        if isinstance(axis, int) and isinstance(start, int) and isinstance(step, int):
            reaches_end = end == x.shape[x.resolve_axis(axis)] or (
                isinstance(end, int) and end >= INT32_MAX
            )
            if step > 0 and reaches_end:
                slices[x.resolve_axis(axis)] = slice(start, None, step)
            elif isinstance(end, int):
                is_open = step < 0 and end <= -INT32_MAX
                slices[x.resolve_axis(axis)] = slice(start, None if is_open else end, step)
            elif end and is_nonnegative(end) and (start, step) == (0, 1) and x.array is not None:
                prefixes[x.resolve_axis(axis)] = end
    if len(slices | prefixes) == count and all(
        static_dim(x.shape[a]) >= _MIN_TABLE_SIZE for a in prefixes
    ):
        x = strided_slice(x, slices)
        for axis, dim in prefixes.items():
            x = x.take(arrays.positions(node.builder, dim), axis)
        return x
    return _slice_at_run_time(x, axes, *map(_as_int32, (starts, ends, steps)))


def _slice_at_run_time(x: Value, axes: Value, *bounds: Value) -> Value:
    named = (
        range(x.rank)
        if axes.array is None
        else [x.resolve_axis(a) for a in constant_ints(axes, "axes")]
    )
    whole = sum(1 << axis for axis in range(x.rank) if axis not in named)
    begin, end, steps = (
        scatter_to_axes(entries, axes, x.coerce(int32s([default] * x.rank)))
        for entries, default in zip(bounds, (0, INT32_MAX, 1), strict=True)
    )
    shape = [None if axis in named else dim for axis, dim in enumerate(x.shape)]
    return x.apply(
        "STRIDED_SLICE", begin, end, steps, shape=shape, begin_mask=whole, end_mask=whole
    )


@converts("Split", widening={})
def split(node: OnnxNode, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, count = x.resolve_axis(node["axis"]), node.get("num_outputs", node.output_count)
    expect(0 < count <= 1 << 16, f"cannot have {count} outputs")
    dims: list[Dim | None]
    if sizes or "split" in node.attributes:
        sizes = sizes.astype(DType.INT32) if sizes else x.coerce(int32s(node["split"]))
        dims = (
            [None] * static_dim(sizes.size)
            if sizes.array is None
            else [*constant_ints(sizes, "split")]
        )
    elif (share := divide_exactly(x.shape[axis], count)) is not None:
        sizes, dims = node.builder.shape_value([share] * count), [share] * count
    else:
        whole = node.builder.dim_value(x.shape[axis])
        most = (whole + (count - 1)) / count
        sizes = (whole - most * int32s(range(count))).clip(0, most)
        dims = [None] * count
    inputs = [x.tensor, sizes.tensor, x.coerce(int32s(axis)).tensor]
    shapes = [[*x.shape[:axis], dim, *x.shape[axis + 1 :]] for dim in dims]
    blanks = [Tensor(node.builder.fresh_name("SPLIT_V"), x.dtype, ()) for _ in dims]
    pieces = node.builder.add_all("SPLIT_V", inputs, blanks, shapes=shapes, num_splits=len(dims))
    return [Value(node.builder, piece) for piece in pieces]


@converts("Pad", widening={})
def pad(
    node: OnnxNode,
    x: Value,
    pads: Value | None = None,
    value: Value | None = None,
    axes: Value | None = None,
) -> Value:
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    pads = pads.astype(DType.INT32) if pads else x.coerce(int32s(node["pads"]))
    sides = pads.reshape([2, axes.size if axes else x.rank])
    none = x.coerce(int32s([0] * x.rank))
    before, after = (scatter_to_axes(sides.take(side), axes, none) for side in (0, 1))
    fill_value = scalar(value) if value and value.size != 0 else x.coerce(node.get("value", 0))
    if before.array is not None and after.array is not None:
        paddings = list(
            zip(constant_ints(before, "pads"), constant_ints(after, "pads"), strict=True)
        )
        if mode == "constant":
            return padding.pad(x, paddings, fill_value)
        pairs = zip(x.shape, paddings, strict=True)
        fits = all(min(m) >= 0 and (not isinstance(d, int) or max(m) < d) for d, m in pairs)
        if mode == "reflect" and fits:
            return x.apply("MIRROR_PAD", int32s(paddings), mode=Mirror.REFLECT)
    elif mode == "constant":
        return _pad_at_run_time(x, before, after, fill_value)
    for axis in range(x.rank):
        x = _pad_by_gather(x, axis, before.take(axis), after.take(axis), mode)
    return x


def _pad_at_run_time(x: Value, before: Value, after: Value, fill_value: Value) -> Value:
    """Pads by amounts that come at run time. Negative ones crop."""
    firsts, lasts = (all_known(symbolic_elements(side)) for side in (before, after))
    if firsts and lasts and fill_value.number is not None:
        return pad_by(x, list(zip(firsts, lasts, strict=True)), fill_value.number)
    sides = zip(x.shape, symbolic_elements(before), symbolic_elements(after), strict=True)
    shape = [dim if first == last == 0 else None for dim, first, last in sides]
    padded = x.apply("PADV2", stack([before, after], 1).maximum(0), fill_value, shape=shape)
    if None not in (*known_dims(before), *known_dims(after)):
        return padded
    begin, end = (-before).maximum(0), where(after < 0, after, INT32_MAX)
    return padded.apply("STRIDED_SLICE", begin, end, int32s([1] * x.rank), shape=shape)


def _pad_by_gather(x: Value, axis: int, before: Value, after: Value, mode: str) -> Value:
    """Pads one axis by gathering. Any cropping comes first."""
    if before.number == after.number == 0:
        return x
    whole = x.builder.dim_value(x.shape[axis])
    first = (-before).maximum(0)
    cropped_size = whole - first + after.minimum(0)
    indices = arange_to(whole + before + after) - before.maximum(0)
    if mode == "edge":
        indices = indices.clip(0, cropped_size - 1)
    elif mode == "wrap":
        indices = indices % cropped_size
    else:
        period = (cropped_size * 2 - 2).maximum(1)
        indices = (indices % period).minimum(-indices % period)
    return x.take(indices + first, axis)
