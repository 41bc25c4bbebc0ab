"""Convolutions and their transposes, of any number of axes."""

from functools import reduce
from math import prod
from operator import add

from roundel.formats.onnx.arrays import along, fill, pad
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.formats.onnx.windows import (
    Margins,
    Window,
    as_image,
    automatic_padding,
    from_image,
    given_margins,
    is_same,
    slides_of,
    taps_of,
    window_of,
)
from roundel.ir import Dim
from roundel.ops.core.builder import Value, int32s
from roundel.ops.core.checks import expect_equal, expect_rank
from roundel.ops.core.shapes import Padding, WindowAxis


def _bias_or_zeros(bias: Value | None, filters: Value) -> Value:
    """LiteRT's convolutions must have one."""
    return bias or fill(filters.coerce(0), filters.shape[:1])


def _convolved(x: Value, filters: Value, bias: Value | None, window: Window) -> Value:
    if x.rank > 4:
        return _by_planes(x, filters, bias, window)
    padding = Padding.SAME if is_same(window, x) else Padding.VALID
    image = as_image(x if padding is Padding.SAME else pad(x, window.pads(x)))
    down, across = window.planar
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
        stride_h=down.stride,
        stride_w=across.stride,
        dilation_h_factor=down.dilation,
        dilation_w_factor=across.dilation,
        **options,
    )
    return from_image(image, x.rank)


def _by_planes(x: Value, filters: Value, bias: Value | None, window: Window) -> Value:
    """The sum, over the first axis of the window, of convolutions along the others."""
    first, *others = window.pads(x)
    padded = pad(x, [first, *[(0, 0)] * len(others)])
    terms = []
    for tap, met in enumerate(taps_of(padded, 2, window.window_axes[0])):
        batch, channels, depth, *plane = met.shape
        planes = met.moveaxis(2, 1).reshape([batch * depth, channels, *plane])
        inner = Window(window.window_axes[1:], others)
        terms.append(_convolved(planes, filters.take(tap, 2), None if tap else bias, inner))
    total: Value = reduce(add, terms)
    return total.reshape([batch, depth, *total.shape[1:]]).moveaxis(1, 2)


@converts("Conv")
def convolution(node: OnnxNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    expect_rank(filters.tensor, x.rank)
    channels = filters.shape[1] * node["group"]
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, channels)
    if x.shape[1] != channels:
        x = x.reshape([x.shape[0], channels, *x.shape[2:]])
    return _convolved(
        x, filters, bias, window_of(node, x, [static_dim(n) for n in filters.shape[2:]])
    )


def _transposed_margins(node: OnnxNode, slides: list[WindowAxis], lengths: list[Dim]) -> Margins:
    """What to add at each end of all that the filters reach. Mostly they are negative."""
    mode, asked = automatic_padding(node), node.get("output_shape")
    extras = node.get("output_padding") or [0] * len(slides)
    crops = given_margins(node, len(slides)) if mode == "NOTSET" else [(0, 0)] * len(slides)
    for axis, (slide, extra) in enumerate(zip(slides, extras, strict=True)):
        if asked:
            total = slide.reach(static_dim(lengths[axis])) + extra - asked[axis - len(slides)]
        elif mode.startswith("SAME"):
            total = slide.span + extra - slide.stride
        else:
            continue
        before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
        crops[axis] = before, total - before
    return [(-before, extra - after) for (before, after), extra in zip(crops, extras, strict=True)]


@converts("ConvTranspose")
def transposed(node: OnnxNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    expect_rank(filters.tensor, x.rank)
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, filters.shape[0])
    slides = slides_of(node, [static_dim(n) for n in filters.shape[2:]])
    margins, groups = _transposed_margins(node, slides, list(x.shape[2:])), node["group"]
    if x.rank > 4 or groups != 1 or any(slide.dilation > 1 for slide in slides):
        return _by_convolution(x, filters, bias, Window(slides, margins), groups)
    image, weights = as_image(x), as_image(filters.moveaxis(0, 1))
    down, across = planar = Window(slides, margins).planar
    reaches = [
        n * s.stride + (s.span - s.stride) for s, n in zip(planar, image.shape[1:3], strict=True)
    ]
    shape = [image.shape[0], *reaches, weights.shape[0]]
    is_extended = any(max(margin) > 0 for margin in margins)
    image = node.builder.shape_value(shape).apply(
        "TRANSPOSE_CONV",
        weights,
        image,
        *([bias] if bias and not is_extended else []),
        dtype=x.dtype,
        shape=shape,
        padding=Padding.VALID,
        stride_h=down.stride,
        stride_w=across.stride,
    )
    result = pad(from_image(image, x.rank), margins)
    return result + along(bias, 1, x.rank) if bias and is_extended else result


def _by_convolution(
    x: Value, filters: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    """Spreads the input out with zeros, and convolves that with the mirrored filters."""
    margins = []
    for axis, (slide, (before, after)) in enumerate(
        zip(window.window_axes, window.pads(x), strict=True), 2
    ):
        if slide.stride > 1:
            spaced = pad(
                x.expand_dims(axis + 1), [(0, slide.stride - 1), *[(0, 0)] * (x.rank - axis - 1)]
            )
            x = spaced.reshape(
                [*x.shape[:axis], x.shape[axis] * slide.stride, *x.shape[axis + 1 :]]
            )
        margins.append((slide.span - 1 + before, slide.span - slide.stride + after))
    inputs, outputs, *taps = map(static_dim, filters.shape)
    grouped = filters.reshape([groups, inputs // groups, outputs, prod(taps)]).moveaxis(1, 2)
    mirrored = grouped.apply("REVERSE_V2", int32s([3]))
    weights = mirrored.reshape([groups * outputs, inputs // groups, *taps])
    dense = [slide._replace(stride=1) for slide in window.window_axes]
    return _convolved(x, weights, bias, Window(dense, margins))
