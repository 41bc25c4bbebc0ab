"""Converts the operators that read an image at computed points: GridSample and DeformConv.

Points are [axis, 1, batch, *points] and in pixels, so that they broadcast against a filter's taps.
"""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx.arrays import align_to_axis, positions
from roundel.formats.onnx.converters.resize import cubic_weights
from roundel.formats.onnx.converters.shaping import named_dims
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.formats.onnx.windows import window_of
from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.ir.guards import must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.composite.convolution import convolve
from roundel.ops.composite.windows import Window
from roundel.ops.core.checks import expect, expect_equal, expect_rank
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import Value, stack, where
from roundel.ops.vision.interpolate import INTERPOLATE_CODE

_REAL = DType.FLOAT32
#: The taps of each filter, counted from the pixel at or before the point.
_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
#: Points are kept within this distance, which is outside any image and fits an int32.
_FAR = 2.0**30


def _filter(points: Value, mode: str) -> tuple[Value, Value]:
    """Returns the taps around each point, as floats, and their weights."""
    points = points.clip(-_FAR, _FAR)
    if mode == "nearest":
        return points.apply("ROUND"), points.coerce(1).broadcast_to(points.shape)
    steps = align_to_axis(points.coerce(np.array(_TAPS[mode], np.float32)), 1, points.rank)
    taps = points.apply("FLOOR") + steps
    distances = abs(taps - points)
    return taps, 1 - distances if mode == "linear" else cubic_weights(distances, -0.75)


def _reflected(places: Value, dims: Value, *, at_centres: bool) -> Value:
    """Mirrors about the centres of the outermost pixels, or about their outer edges."""
    low, period = (0.0, (dims * 2 - 2).maximum(1)) if at_centres else (-0.5, dims * 2)
    shifted = places - low
    return abs(shifted - (shifted / period).apply("ROUND") * period) + low


@converts("GridSample")
def grid_sample(node: OnnxNode, x: Value, grid: Value) -> Value:
    expect_rank(x.tensor, 3, MAX_RANK)
    expect_rank(grid.tensor, x.rank)
    (batch, *outputs, depth), axes = grid.shape, x.rank - 2
    expect(must_equal(depth, axes), f"tensor {grid.tensor} needs {axes} numbers for each point")
    mode = node.choice("mode", *_TAPS, "bilinear", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    dims = node.builder.shape_value(x.shape[2:]).astype(_REAL).reshape([axes, 1, 1, 1])
    # A grid lists each point's last axis first.
    unit = grid.reshape([1, batch, product(outputs), axes]).moveaxis(3, 0).flip(0) + 1
    corners = bool(node["align_corners"])
    points = unit * 0.5 * (dims - 1) if corners else (unit * dims - 1) * 0.5

    def padded(places: Value) -> Value:
        if padding == "reflection":
            places = _reflected(places, dims, at_centres=corners)
        return places if padding == "zeros" else places.clip(0, dims - 1)

    taps, weights = _filter(padded(points) if mode == "linear" else points, mode)
    taps = taps if mode == "linear" else padded(taps)
    sampled = x.moveaxis(1, -1).apply(INTERPOLATE_CODE, taps.astype(DType.INT32), weights)
    return sampled.reshape([batch, *outputs, x.shape[1]]).moveaxis(-1, 1)


@converts("AffineGrid")
def affine_grid(node: OnnxNode, theta: Value, size: Value) -> Value:
    expect_rank(theta.tensor, 3)
    dims, batch = named_dims(size)[2:], theta.shape[0]
    axes = len(dims)
    expect(
        axes and all(map(must_equal, theta.shape[1:], (axes, axes + 1))),
        f"tensor {theta.tensor} does not transform {axes} axes",
    )

    def coordinates(dim: Dim) -> Value:
        count = node.builder.dim_value(dim).astype(_REAL)
        doubled = positions(node.builder, dim).astype(_REAL) * 2
        if node["align_corners"]:
            return doubled / (count - 1).maximum(1) - 1
        return (doubled + 1) / count - 1

    def as_rows(terms: Value) -> Value:
        """Merges the last axis with the points' own, so that vectors are full."""
        whole = terms.broadcast_to([batch, dims[-1], axes])
        return whole.reshape([batch, *[1] * (axes - 1), dims[-1] * axes])

    *factors, shift = (theta.take(n, 2).expand_dims(1) for n in range(axes + 1))
    grid = as_rows(coordinates(dims[-1]).expand_dims(1) * factors[0] + shift)
    for axis in reversed(range(axes - 1)):
        along = align_to_axis(coordinates(dims[axis]), axis, axes)
        grid = along * as_rows(factors[axes - 1 - axis]) + grid
    return grid.reshape([batch, *dims, axes])


def _undeformed(x: Value, window: Window, outputs: Sequence[Dim]) -> Value:
    """Returns the pixels that an ordinary convolution reads, with the taps varying fastest."""
    taps, planes = [window_axis.taps for window_axis in window.window_axes], []
    rank = 2 * len(taps)
    for axis, (window_axis, pads) in enumerate(
        zip(window.window_axes, window.pads(x), strict=True)
    ):
        starts = positions(x.builder, outputs[axis]) * window_axis.stride
        steps = positions(x.builder, taps[axis]) * window_axis.dilation
        starts, steps = starts.astype(_REAL), (steps - x.builder.dim_value(pads[0])).astype(_REAL)
        places = align_to_axis(starts, axis, rank) + align_to_axis(steps, len(taps) + axis, rank)
        planes.append(
            places.broadcast_to([*outputs, *taps]).reshape([1, 1, *outputs, product(taps)])
        )
    return stack(planes, 0)


@converts("DeformConv")
def deformable_convolution(
    node: OnnxNode,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Samples the im2col matrix, and multiplies it by the filters as a 1×1 convolution."""
    expect_rank(filters.tensor, x.rank)
    expect_rank(offsets.tensor, x.rank)
    features, per_group, *kernel = map(static_dim, filters.shape)
    groups, parts, window = node["group"], node["offset_group"], window_of(node, x, kernel)
    batch, channels, axes, taps = x.shape[0], per_group * groups, len(kernel), product(kernel)
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, channels)
    outputs = [
        window_axis.outputs(dim + sum(pads), Padding.VALID)
        for window_axis, dim, pads in zip(
            window.window_axes, x.shape[2:], window.pads(x), strict=True
        )
    ]
    pixels = product(outputs)

    def by_point(given: Value, numbers: int) -> Value:
        expect(
            all(map(must_equal, given.shape, [batch, parts * taps * numbers, *outputs])),
            f"tensor {given.tensor} does not suit the filters and the output's size",
        )
        # The spatial axes stay apart, so that a run checks each against the output's.
        split = given.reshape([given.shape[0] * parts, taps, numbers, *given.shape[2:]])
        return split.transpose([2, 0, *range(3, split.rank), 1]).expand_dims(1)

    places, weights = _filter(by_point(offsets, axes) + _undeformed(x, window, outputs), "linear")
    if mask:
        is_first = x.coerce(np.arange(axes) == 0)
        weights = weights * where(align_to_axis(is_first, 0, weights.rank), by_point(mask, 1), 1)
    places, weights = (
        v.reshape([axes, 2, batch * parts, pixels * taps]) for v in (places, weights)
    )
    image = x.reshape([batch * parts, channels // parts, *x.shape[2:]]) if parts > 1 else x
    sampled = image.moveaxis(1, -1).apply(INTERPOLATE_CODE, places.astype(DType.INT32), weights)
    if parts > 1:
        sampled = sampled.reshape([batch, parts, pixels * taps, channels // parts]).moveaxis(1, 2)
    if groups > 1:
        sampled = sampled.reshape([batch * pixels, taps, groups, per_group]).moveaxis(2, 1)
    columns = sampled.reshape([batch, *outputs, taps * channels]).moveaxis(-1, 1)
    flat = filters.moveaxis(1, -1).reshape([features, taps * per_group, *[1] * axes])
    return convolve(columns, flat, bias, Window([WindowAxis(1)] * axes, [(0, 0)] * axes))
