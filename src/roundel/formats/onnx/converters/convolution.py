"""Converts convolutions and transposed convolutions of any rank."""

from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import producer_of, static_dim
from roundel.formats.onnx.windows import automatic_padding, explicit_pads, window_axes_of, window_of
from roundel.ir import Dim
from roundel.ir.dims import maximum
from roundel.ops.composite.convolution import convolve, convolve_transposed, full_length
from roundel.ops.composite.padding import Pads
from roundel.ops.composite.windows import Window
from roundel.ops.core.checks import expect_equal, expect_rank
from roundel.ops.core.shapes import WindowAxis
from roundel.ops.core.value import Value


def _is_quantized(filters: Value) -> bool:
    origin = producer_of(filters)
    return origin is not None and origin.op == "DEQUANTIZE"


@converts("Conv")
def convolution(node: OnnxNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    expect_rank(filters.tensor, x.rank)
    channels = filters.shape[1] * node["group"]
    expect_equal("the input channel count", x.tensor, x.shape[1], filters.tensor, channels)
    if x.shape[1] != channels:
        x = x.reshape([x.shape[0], channels, *x.shape[2:]])
    window = window_of(node, x, [static_dim(n) for n in filters.shape[2:]])
    return convolve(x, filters, bias, window, rounds_once=_is_quantized(filters))


def _transposed_pads(node: OnnxNode, window_axes: list[WindowAxis], dims: list[Dim]) -> Pads:
    """Returns the pads around the full output. Mostly they are negative, and so crop."""
    mode, asked = automatic_padding(node), node.get("output_shape")
    extras = node.get("output_padding") or [0] * len(window_axes)
    count = len(window_axes)
    crops: Pads = list(explicit_pads(node, count) if mode == "NOTSET" else [(0, 0)] * count)
    for axis, (window_axis, extra) in enumerate(zip(window_axes, extras, strict=True)):
        if asked:
            total = full_length(window_axis, dims[axis]) + extra - asked[axis - count]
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
    window = Window(window_axes, pads)
    return convolve_transposed(x, filters, bias, window, groups, rounds_once=_is_quantized(filters))
