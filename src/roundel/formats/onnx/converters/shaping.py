"""Converts the operators that read a shape, or give elements another shape or order."""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx import arrays
from roundel.formats.onnx.arrays import axis_mask, reduce_axes
from roundel.formats.onnx.control.sequences import Item
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import constant_ints, static_dim, symbolic_elements
from roundel.ir import Dim, DType
from roundel.ir.dims import (
    always_at_most,
    divide_exactly,
    free_symbols,
    is_static,
    product,
    substitute,
)
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.shape_values import is_nonnegative
from roundel.ops.core.shapes import broadcast
from roundel.ops.core.value import Value, int32s, where


def known_dims(shape: Value) -> list[Dim | None]:
    """Returns the entries of a shape, with None for each that is unknown or may be negative."""
    return [
        dim if dim is not None and is_nonnegative(dim) else None for dim in symbolic_elements(shape)
    ]


def named_dims(shape: Value) -> list[Dim]:
    """Returns the entries of a shape, with a new symbol for each that comes only at run time."""
    expect_rank(shape.tensor, 1)
    return [
        shape.narrow(0, n, 1).apply("FILL", 0, shape=[None]).shape[0] if dim is None else dim
        for n, dim in enumerate(known_dims(shape))
    ]


def all_known(dims: Sequence[Dim | None]) -> list[Dim] | None:
    known = [dim for dim in dims if dim is not None]
    return known if len(known) == len(dims) else None


@converts("Identity", widening={}, takes_scales=True, takes_sequences=True)
def identity(node: OnnxNode, x: Item) -> Item:
    return x


@converts("Shape", widening={}, takes_scales=True)
def shape_of(node: OnnxNode, x: Value) -> Value:
    return node.builder.shape_value(x.shape[node.get("start") : node.get("end")]).astype(
        DType.INT64
    )


@converts("Size", widening={}, takes_scales=True)
def size_of(node: OnnxNode, x: Value) -> Value:
    return node.builder.dim_value(x.size).astype(DType.INT64)


def _is_size(dim: Dim) -> bool:
    """Whether an entry of a shape is a plain size, as 2n - 1 is unless some tensor is empty."""
    if is_nonnegative(dim):
        return True
    nonempty = {symbol: symbol.dim + 1 for symbol in free_symbols([dim])}
    return always_at_most(1, substitute(dim, nonempty))


@converts("Reshape", widening={})
def reshape_to(node: OnnxNode, x: Value, shape: Value) -> Value:
    asked, copies = symbolic_elements(shape), not node.get("allowzero")
    if copies:
        asked = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(asked)]
    given = all_known(asked)
    if given is None or not all(dim == -1 or _is_size(dim) for dim in given):
        entries = shape.astype(DType.INT32)
        if copies and x.rank:
            own = node.builder.shape_value([*x.shape, *[0] * len(asked)][: len(asked)])
            entries = where(entries.equal(0), own, entries)
        dims = [dim if dim is not None and is_nonnegative(dim) else None for dim in asked]
        return x.apply("RESHAPE", entries, shape=dims)
    if -1 not in given:
        expect(0 not in given or not is_static(x.shape) or x.size == 0, "it asks for no elements")
        return x.reshape(given)
    rest = divide_exactly(x.size, product(dim for dim in given if dim != -1))
    dims = [rest if dim == -1 else dim for dim in given]
    if (complete := all_known(dims)) and given.count(-1) == 1 and not is_static(given):
        return x.reshape(complete)
    return x.apply("RESHAPE", node.builder.shape_value(given), shape=dims)


@converts("Flatten", widening={})
def flatten(node: OnnxNode, x: Value) -> Value:
    expect(abs(node["axis"]) <= x.rank, f"axis {node['axis']} is outside tensor {x.tensor}")
    return arrays.flatten(x, node["axis"])


def _named(axes: Value, rank: int) -> Value:
    return reduce_axes("REDUCE_ANY", axis_mask(axes, rank), [0])


@converts("Squeeze", widening={})
def squeeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.array is not None:
        listed = constant_ints(axes, "axes") if axes else node.get("axes")
        ones = (axis for axis, dim in enumerate(x.shape) if static_dim(dim) == 1)
        return x.squeeze(*(listed or ones))
    rank = x.rank - static_dim(axes.size)
    kept = (~_named(axes, x.rank)).apply("WHERE", dtype=DType.INT64)
    shape = node.builder.shape_value(x.shape).take(kept.reshape([rank]))
    return x.apply("RESHAPE", shape, shape=[None] * rank)


@converts("Unsqueeze", widening={})
def unsqueeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.array is not None:
        listed = constant_ints(axes, "axes") if axes else node["axes"]
        rank = x.rank + len(listed)
        added = sorted({axis % rank for axis in listed if -rank <= axis < rank})
        expect(len(added) == len(listed), f"tensor {x.tensor} cannot get the axes {listed[:8]}")
        for axis in added:
            x = x.expand_dims(axis)
        return x
    rank = x.rank + static_dim(axes.size)
    is_new = _named(axes, rank)
    sources = (~is_new).astype(DType.INT32).apply("CUMSUM", int32s(0), exclusive=True)
    shape = where(is_new, 1, node.builder.shape_value([*x.shape, 1]).take(sources))
    return x.apply("RESHAPE", shape, shape=[None] * rank)


@converts("Transpose", widening={})
def transpose(node: OnnxNode, x: Value) -> Value:
    return x.transpose(node.get("perm", range(x.rank)[::-1]))


@converts("Concat", widening={})
def concat(node: OnnxNode, *values: Value) -> Value:
    return arrays.concat(values, node["axis"])


@converts("Expand", widening={})
def expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    dims = broadcast(x.shape, known_dims(shape))
    if (complete := all_known(dims)) is not None:
        return x.broadcast_to(complete)
    both = node.builder.shape_value(x.shape).apply("BROADCAST_ARGS", shape.astype(DType.INT32))
    return x.apply("BROADCAST_TO", both, shape=dims)


@converts("Tile", widening={})
def tile(node: OnnxNode, x: Value, repeats: Value) -> Value:
    pairs = zip(x.shape, known_dims(repeats), strict=True)
    shape = [None if count is None else dim * count for dim, count in pairs]
    return x.apply("TILE", repeats.astype(DType.INT32), shape=shape)


def _quotient(dim: Dim, divisor: int) -> Dim:
    quotient = divide_exactly(dim, divisor)
    return static_dim(dim) // divisor if quotient is None else quotient


@converts("DepthToSpace", "SpaceToDepth", widening={})
def move_blocks(node: OnnxNode, x: Value) -> Value:
    block, image = node["blocksize"], x.moveaxis(1, -1)
    # Circle has the position in the block outermost among the channels.
    by_channel = node.choice("mode", "DCR", "CRD") == "CRD"

    def regrouped(pixels: Value, *groups: Dim) -> Value:
        split = pixels.reshape([*pixels.shape[:3], *groups])
        return split.moveaxis(3, 4).reshape(pixels.shape)

    if node.op == "DepthToSpace":
        if by_channel:
            image = regrouped(image, _quotient(image.shape[3], block**2), block**2)
        image = image.apply("DEPTH_TO_SPACE", block_size=block)
    else:
        image = image.apply("SPACE_TO_DEPTH", block_size=block)
        if by_channel:
            image = regrouped(image, block**2, x.shape[1])
    return image.moveaxis(-1, 1)


@converts("ReverseSequence", widening={})
def reverse_sequence(node: OnnxNode, x: Value, lengths: Value) -> Value:
    axes = {"seq_dim": node["time_axis"], "batch_dim": node["batch_axis"]}
    return x.apply("REVERSE_SEQUENCE", lengths, **axes)


@converts("Trilu", widening={})
def triangle(node: OnnxNode, x: Value, diagonal: Value | None = None) -> Value:
    rows, columns = (arrays.positions(node.builder, dim) for dim in x.shape[-2:])
    offsets = (columns - rows.expand_dims(1)).astype(DType.INT64)
    bound = arrays.scalar(diagonal) if diagonal else x.coerce(np.array(0, np.int64))
    return where(offsets < bound if node["upper"] else offsets > bound, 0, x)
