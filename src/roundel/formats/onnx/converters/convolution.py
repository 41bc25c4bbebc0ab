"""Converts convolutions and transposed convolutions of any rank to 2-D NHWC ones."""

from functools import reduce
from math import prod
from operator import add

from roundel.formats.onnx.arrays import align_to_axis, fill
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import producer_of, static_dim
from roundel.formats.onnx.windows import (
    Pads,
    Window,
    as_image,
    automatic_padding,
    equals_same_padding,
    explicit_pads,
    from_image,
    pad_by,
    taps_of,
    window_axes_of,
    window_of,
)
from roundel.ir import Dim
from roundel.ir.dims import always_at_most, is_static, maximum
from roundel.ops.core.checks import expect_equal, expect_rank
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import Value, concatenate, int32s


def _bias_or_zeros(bias: Value | None, filters: Value) -> Value:
    """Returns a bias, since LiteRT's convolutions must have one."""
    return bias or fill(filters.coerce(0), filters.shape[:1])


def convolve(x: Value, filters: Value, bias: Value | None, window: Window) -> Value:
    if x.rank > 4:
        return _by_planes(x, filters, bias, window)
    padding = Padding.SAME if equals_same_padding(window, x) else Padding.VALID
    image = as_image(x if padding is Padding.SAME else pad_by(x, window.pads(x)))
    rows, columns = window.planar
    op, weights, options = "CONV_2D", as_image(filters), {}
    if filters.shape[1] == 1 != x.shape[1]:
        op, weights = "DEPTHWISE_CONV_2D", weights.transpose([3, 1, 2, 0])
        options = {"depth_multiplier": static_dim(filters.shape[0]) // static_dim(x.shape[1])}
    image = image.apply(
        op,
        weights,
        _bias_or_zeros(bias, filters),
        dtype=None,
        shape=None,
        padding=padding,
        stride_h=rows.stride,
        stride_w=columns.stride,
        dilation_h_factor=rows.dilation,
        dilation_w_factor=columns.dilation,
        **options,
    )
    return from_image(image, x.rank)


def _by_planes(x: Value, filters: Value, bias: Value | None, window: Window) -> Value:
    """Decomposes a convolution into a sum, over its first spatial axis, of lower-rank ones."""
    first, *others = window.pads(x)
    padded = pad_by(x, [first, *[(0, 0)] * len(others)])
    inner, taps = Window(window.window_axes[1:], others), []
    for tap_input in taps_of(padded, 2, window.window_axes[0]):
        batch, channels, depth, *plane = tap_input.shape
        taps.append(tap_input.moveaxis(2, 1).reshape([batch * depth, channels, *plane]))
    if (origin := producer_of(filters)) and origin.op == "DEQUANTIZE":
        total = _with_taps_as_channels(taps, filters, bias, inner)
    else:
        terms = (
            convolve(planes, filters.take(tap, 2), None if tap else bias, inner)
            for tap, planes in enumerate(taps)
        )
        total = reduce(add, terms)
    return total.reshape([batch, depth, *total.shape[1:]]).moveaxis(1, 2)


def _with_taps_as_channels(
    taps: list[Value], filters: Value, bias: Value | None, window: Window
) -> Value:
    """Computes the sum as one convolution, since a quantized layer may round only once."""
    outputs, depth, count, *window_shape = filters.shape
    images, channels, *plane = taps[0].shape
    by_group = [] if channels == depth else [channels // depth]
    joined = concatenate(
        [x.reshape([images, *by_group, depth, *plane]) for x in taps], -1 - len(plane)
    )
    weights = filters.moveaxis(2, 1).reshape([outputs, count * depth, *window_shape])
    return convolve(joined.reshape([images, count * channels, *plane]), weights, bias, window)


@converts("Conv")
def convolution(node: OnnxNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    expect_rank(filters.tensor, x.rank)
    channels = filters.shape[1] * node["group"]
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, channels)
    if x.shape[1] != channels:
        x = x.reshape([x.shape[0], channels, *x.shape[2:]])
    return convolve(
        x, filters, bias, window_of(node, x, [static_dim(n) for n in filters.shape[2:]])
    )


def _full_length(window_axis: WindowAxis, inputs: Dim) -> Dim:
    """Returns the outputs of a transposed convolution along one axis, before any cropping."""
    return (inputs - 1) * window_axis.stride + window_axis.span


def _crops_as_same(window_axis: WindowAxis, pads: tuple[Dim, Dim]) -> bool:
    overlap = window_axis.span - window_axis.stride
    return overlap >= 0 and pads == (-(overlap // 2), overlap // 2 - overlap)


def _transposed_pads(node: OnnxNode, window_axes: list[WindowAxis], dims: list[Dim]) -> Pads:
    """Returns the pads around the full output. Mostly they are negative, and so crop."""
    mode, asked = automatic_padding(node), node.get("output_shape")
    extras = node.get("output_padding") or [0] * len(window_axes)
    count = len(window_axes)
    crops: Pads = list(explicit_pads(node, count) if mode == "NOTSET" else [(0, 0)] * count)
    for axis, (window_axis, extra) in enumerate(zip(window_axes, extras, strict=True)):
        if asked:
            total = _full_length(window_axis, dims[axis]) + extra - asked[axis - count]
        elif mode.startswith("SAME"):
            total = window_axis.span + extra - window_axis.stride
        else:
            continue
        before = maximum(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
        crops[axis] = before, total - before
    return [(-before, extra - after) for (before, after), extra in zip(crops, extras, strict=True)]


@converts("ConvTranspose")
def transposed(node: OnnxNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    expect_rank(filters.tensor, x.rank)
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, filters.shape[0])
    window_axes = window_axes_of(node, [static_dim(n) for n in filters.shape[2:]])
    pads, groups = _transposed_pads(node, window_axes, list(x.shape[2:])), node["group"]
    if x.rank > 4 or groups != 1 or any(window_axis.dilation > 1 for window_axis in window_axes):
        return _by_convolution(x, filters, bias, Window(window_axes, pads), groups)
    image, weights = as_image(x), as_image(filters.moveaxis(0, 1))
    rows, columns = planar = Window(window_axes, pads).planar
    # For fixed shapes, a rewrite folds the crop into the convolution.
    is_same = not is_static(x.shape) and all(map(_crops_as_same, window_axes, pads))
    output_sizes = [
        n * s.stride if is_same else _full_length(s, n)
        for s, n in zip(planar, image.shape[1:3], strict=True)
    ]
    shape = [image.shape[0], *output_sizes, weights.shape[0]]
    is_extended = not all(always_at_most(end, 0) for pair in pads for end in pair)
    image = node.builder.shape_value(shape).apply(
        "TRANSPOSE_CONV",
        weights,
        image,
        *([bias] if bias and not is_extended else []),
        dtype=x.dtype,
        shape=shape,
        padding=Padding.SAME if is_same else Padding.VALID,
        stride_h=rows.stride,
        stride_w=columns.stride,
    )
    result = pad_by(from_image(image, x.rank), [] if is_same else pads)
    return result + align_to_axis(bias, 1, x.rank) if bias and is_extended else result


def _by_convolution(
    x: Value, filters: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    """Dilates the input with zeros, and convolves it with the flipped filters."""
    pads: Pads = []
    for axis, (window_axis, (before, after)) in enumerate(
        zip(window.window_axes, window.pads(x), strict=True), 2
    ):
        if window_axis.stride > 1:
            spaced = pad_by(
                x.expand_dims(axis + 1),
                [(0, window_axis.stride - 1), *[(0, 0)] * (x.rank - axis - 1)],
            )
            x = spaced.reshape(
                [*x.shape[:axis], x.shape[axis] * window_axis.stride, *x.shape[axis + 1 :]]
            )
        pads.append((window_axis.span - 1 + before, window_axis.span - window_axis.stride + after))
    inputs, outputs, *taps = map(static_dim, filters.shape)
    grouped = filters.reshape([groups, inputs // groups, outputs, prod(taps)]).moveaxis(1, 2)
    mirrored = grouped.apply("REVERSE_V2", int32s([3]))
    weights = mirrored.reshape([groups * outputs, inputs // groups, *taps])
    dense = [window_axis._replace(stride=1) for window_axis in window.window_axes]
    return convolve(x, weights, bias, Window(dense, pads))
