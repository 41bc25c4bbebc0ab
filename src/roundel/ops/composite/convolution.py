"""Decomposes convolutions and transposed convolutions of any rank into 2-D NHWC ones.

Values have their channels first, as in ONNX, and the compiler cancels the transposes.
"""

from functools import reduce
from math import prod
from operator import add

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Dim
from roundel.ir.dims import always_at_most, ceil_div, is_static
from roundel.ops.composite.padding import Pads, interleave, pad_by
from roundel.ops.composite.windows import Window, as_image, equals_same_padding, from_image, taps_of
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import Value, concatenate, int32s, stack

_MAX_SPLIT_GROUPS = 16


def _fixed(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise UnsupportedError("with a dynamic dimension where it needs a fixed one")
    return dim


def _bias_or_zeros(bias: Value | None, filters: Value) -> Value:
    """Returns a bias, since LiteRT's convolutions must have one."""
    if isinstance(channels := filters.shape[0], int):
        return bias or filters.coerce(np.zeros(channels, filters.dtype.numpy))
    return bias or filters.coerce(0).broadcast_to([channels])


def convolve(
    x: Value, filters: Value, bias: Value | None, window: Window, *, rounds_once: bool = False
) -> Value:
    """Filters are [out, in / groups, *taps]. With `rounds_once`, one node sums all the products."""
    if x.rank > 4:
        return _by_planes(x, filters, bias, window, rounds_once=rounds_once)
    padding = Padding.SAME if equals_same_padding(window, x) else Padding.VALID
    image = as_image(x if padding is Padding.SAME else pad_by(x, window.pads(x)))
    rows, columns = window.planar
    op, weights, options = "CONV_2D", as_image(filters), {}
    if filters.shape[1] == 1 != x.shape[1]:
        op, weights = "DEPTHWISE_CONV_2D", weights.transpose([3, 1, 2, 0])
        options = {"depth_multiplier": _fixed(filters.shape[0]) // _fixed(x.shape[1])}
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


def _as_planes(volume: Value) -> Value:
    """Merges the first two axes of a tensor with its channels last, and puts its channels first."""
    batch, depth, *plane = volume.shape
    return volume.reshape([batch * depth, *plane]).moveaxis(-1, 1)


def _by_planes(
    x: Value, filters: Value, bias: Value | None, window: Window, *, rounds_once: bool
) -> Value:
    """Decomposes a convolution into a sum, over its first spatial axis, of lower-rank ones."""
    first, *others = window.pads(x)
    padded = pad_by(x.moveaxis(1, -1), [first, *[(0, 0)] * (x.rank - 2)])
    volumes = list(taps_of(padded, 1, window.window_axes[0]))
    inner, taps = Window(window.window_axes[1:], others), list(map(_as_planes, volumes))
    if rounds_once:
        total = _with_taps_as_channels(taps, filters, bias, inner).moveaxis(1, -1)
    else:
        terms = (
            convolve(planes, filters.take(tap, 2), None if tap else bias, inner).moveaxis(1, -1)
            for tap, planes in enumerate(taps)
        )
        total = reduce(add, terms)
    return total.reshape([*volumes[0].shape[:2], *total.shape[1:]]).moveaxis(-1, 1)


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


def full_length(window_axis: WindowAxis, inputs: Dim) -> Dim:
    """Returns the outputs of a transposed convolution along one axis, before any cropping."""
    return (inputs - 1) * window_axis.stride + window_axis.span


def _crops_as_same(window_axis: WindowAxis, pads: tuple[Dim, Dim]) -> bool:
    overlap = window_axis.span - window_axis.stride
    return overlap >= 0 and pads == (-(overlap // 2), overlap // 2 - overlap)


def convolve_transposed(
    x: Value,
    filters: Value,
    bias: Value | None,
    window: Window,
    groups: int = 1,
    *,
    rounds_once: bool = False,
) -> Value:
    """Filters are [in, out / groups, *taps]. The window's pads go around the full output."""
    window_axes, pads = window.window_axes, window.pads(x)
    is_dilated = any(window_axis.dilation > 1 for window_axis in window_axes)
    if 1 < groups <= _MAX_SPLIT_GROUPS and filters.shape[0] != groups and not rounds_once:
        return _transposed_by_groups(x, filters, bias, window, groups)
    is_extended = not all(always_at_most(end, 0) for pair in pads for end in pair)
    has_equal_phases = all(axis.taps % axis.stride == 0 < axis.stride - 1 for axis in window_axes)
    if (
        groups != 1
        and has_equal_phases
        and not (is_dilated or is_extended or rounds_once or x.rank > 4)
    ):
        return _by_pixel_shuffle(x, filters, bias, window, groups)
    if groups != 1 or is_dilated or (x.rank > 4 and (rounds_once or window_axes[0].stride == 1)):
        return _by_convolution(x, filters, bias, window, groups, rounds_once=rounds_once)
    if x.rank > 4:
        return _transposed_by_planes(x, filters, bias, window)
    image, weights = as_image(x), as_image(filters.moveaxis(0, 1))
    rows, columns = planar = window.planar
    # For fixed shapes, a rewrite folds the crop into the convolution.
    is_same = not is_static(x.shape) and all(map(_crops_as_same, window_axes, pads))
    output_sizes = [
        n * s.stride if is_same else full_length(s, n)
        for s, n in zip(planar, image.shape[1:3], strict=True)
    ]
    shape = [image.shape[0], *output_sizes, weights.shape[0]]
    image = x.builder.shape_value(shape).apply(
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
    if bias and is_extended:
        return result + bias.reshape([*bias.shape, *[1] * (x.rank - 2)])
    return result


def _transposed_by_groups(
    x: Value, filters: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    """Gives each group a transposed convolution of its own, which multiplies no inserted zero."""
    biases = bias.split(groups, 0) if bias else [None] * groups
    parts = zip(x.split(groups, 1), filters.split(groups, 0), biases, strict=True)
    return concatenate([convolve_transposed(*part, window) for part in parts], 1)


def _by_pixel_shuffle(
    x: Value, filters: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    """Computes each phase of the output as channels of one convolution, and interleaves them."""
    inputs, outputs, *taps = map(_fixed, filters.shape)
    strides = [axis.stride for axis in window.window_axes]
    steps = [count // stride for count, stride in zip(taps, strides, strict=True)]
    # For each phase, the numbers of the taps that it meets, in reverse order.
    numbers = np.arange(prod(taps)).reshape(
        [n for pair in zip(steps, strides, strict=True) for n in pair]
    )
    by_phase = numbers.transpose([*range(1, numbers.ndim, 2), *range(0, numbers.ndim, 2)])
    picks = by_phase.reshape(prod(strides), -1)[:, ::-1].ravel()
    depth, phases = inputs // groups, prod(strides)
    picked = filters.reshape([inputs * outputs, prod(taps)]).take(x.builder.value(int32s(picks)), 1)
    weights = picked.reshape([groups, depth, outputs * phases, prod(steps)]).moveaxis(1, 2)
    channels = groups * outputs
    if depth == outputs == prod(steps) == 1:
        # Each output is then one input times one weight, which needs no change of layout.
        ones = [1] * len(strides)
        y = x.expand_dims(2) * weights.reshape([channels, phases, *ones])
        y = y + bias.reshape([channels, 1, *ones]) if bias else y
    else:
        y = convolve(
            x,
            weights.reshape([channels * phases, depth, *steps]),
            bias and bias.expand_dims(1).broadcast_to([channels, phases]).ravel(),
            Window(list(map(WindowAxis, steps)), [(count - 1, count - 1) for count in steps]),
        )
    batch, lengths = y.shape[0], y.shape[-len(strides) :]
    order = [axis for n in range(2, x.rank) for axis in (n + len(strides), n)]
    shuffled = y.reshape([batch, channels, *strides, *lengths]).transpose([0, 1, *order])
    sizes = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    return pad_by(shuffled.reshape([batch, channels, *sizes]), window.pads(x))


def _transposed_by_planes(x: Value, filters: Value, bias: Value | None, window: Window) -> Value:
    """Decomposes the first spatial axis by phase, so that no inserted zero is multiplied.

    Tap t takes input plane d to output plane d * stride + t. So each phase of the output, which is
    every stride-th plane, is a sum of shifted transposed convolutions of a lower rank.
    """
    (taps, stride, _), *inner_axes = window.window_axes
    (before, after), *others = window.pads(x)
    batch, _, depth, *_ = x.shape
    planes, inner = _as_planes(x.moveaxis(1, -1)), Window(inner_axes, others)
    steps, terms = ceil_div(taps, stride), list[Value]()
    for tap in range(taps):
        y = convolve_transposed(planes, filters.take(tap, 2), None, inner).moveaxis(1, -1)
        shift, plane = tap // stride, y.shape[1:]
        shifts: Pads = [(shift, steps - 1 - shift), *[(0, 0)] * len(plane)]
        terms.append(pad_by(y.reshape([batch, depth, *plane]), shifts))
    phases = [reduce(add, terms[phase::stride]) for phase in range(min(stride, taps))]
    unpadded: Pads = [(0, 0)] * len(plane)
    joined = pad_by(stack(phases, 2), [(0, stride - len(phases)), *unpadded])
    joined = joined.reshape([batch, (depth + steps - 1) * stride, *plane])
    result = pad_by(joined, [(before, after + taps - steps * stride), *unpadded])
    return (result + bias if bias else result).moveaxis(-1, 1)


def _by_convolution(
    x: Value, filters: Value, bias: Value | None, window: Window, groups: int, *, rounds_once: bool
) -> Value:
    """Dilates the input with zeros, and convolves it with the flipped filters."""
    pads: Pads = []
    for axis, (window_axis, (before, after)) in enumerate(
        zip(window.window_axes, window.pads(x), strict=True), 2
    ):
        x = interleave(x, axis, window_axis.stride - 1)
        pads.append((window_axis.span - 1 + before, window_axis.span - window_axis.stride + after))
    inputs, outputs, *taps = map(_fixed, filters.shape)
    grouped = filters.reshape([groups, inputs // groups, outputs, prod(taps)]).moveaxis(1, 2)
    mirrored = grouped.apply("REVERSE_V2", int32s([3]))
    weights = mirrored.reshape([groups * outputs, inputs // groups, *taps])
    dense = [window_axis._replace(stride=1) for window_axis in window.window_axes]
    return convolve(x, weights, bias, Window(dense, pads), rounds_once=rounds_once)
