"""Folds pads and slices of an image into the neighbouring convolution or pool."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from roundel.ir import Dim, Quantization, Tensor
from roundel.ir.dims import is_static
from roundel.ops.core.checks import known_list
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.nn.activations import Relu, Relu0To1, Relu6
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.pooling import MaxPool2D
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.nn.weighted import Arithmetic
from roundel.ops.tensor.pad import Pad, PadV2
from roundel.ops.tensor.slicing import Slice
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import Use, rule
from roundel.passes.engine.reshape_helpers import can_copy, constant_like, only_moves_data


def _padding_value(pad: Pad, g: Editor) -> float:
    if not isinstance(pad, PadV2) or pad.value is None:
        return 0
    return float(g.constant(pad.value, None).flat[0]) - pad.value.zero_point


@rule("substitute_padv2_to_pad", PadV2, use=Use.ALWAYS)
def zero_padv2_to_pad(op: PadV2, g: Editor) -> Tensor:
    """PADV2(x, 0) = PAD(x)"""
    require(op.x.dtype.numpy.kind in "fiu" and only_moves_data(op), "its types or scales differ")
    require(_padding_value(op, g) == 0, "it pads with something else")
    return g.add("PAD", op.x, op.paddings)


def _spatial_pads(pad: Pad) -> list[tuple[int, int]]:
    batch, *pads, channels = pad.pads
    require(batch == channels == (0, 0), "the batch or the channels are padded")
    require(only_moves_data(pad), "the scales differ")
    return pads


@rule("substitute_padv2_to_pad", MaxPool2D, use=Use.DEFAULT)
def padv2_before_max_pool(op: MaxPool2D, g: Editor) -> Sequence[Tensor]:
    """MAX_POOL_2D(PADV2(x, c)) = MAX_POOL_2D(PAD(x)), if c <= 0 <= x and each window meets x"""
    pad = g.match_producer(op.x, PadV2)
    pads = _spatial_pads(pad)
    require(_padding_value(pad, g) <= 0, "it pads with a positive number")
    before = g.producer(pad.x)
    activation = before.fused_activation_function if isinstance(before, Activated) else None
    is_rectified = activation in (Activation.RELU, Activation.RELU6)
    require(is_rectified or isinstance(before, Relu | Relu6 | Relu0To1), "x may be negative")
    for window, ends, length in zip(op.window_axes, pads, pad.x.shape[1:3], strict=True):
        overhang = window.taps // 2 if op.padding is Padding.SAME else 0
        require(max(ends) + overhang < window.taps and length != 0, "a window holds only padding")
    return g.rebuilt(op, g.add("PAD", pad.x, pad.paddings))


def _is_same_padding(window: WindowAxis, ends: tuple[int, int], length: Dim) -> bool:
    if not isinstance(length, int):
        return window.stride == 1 and ends == window.pads(1, Padding.SAME)
    before, after = window.pads(length, Padding.SAME)
    outputs = window.outputs(length, Padding.SAME)
    is_enough = ends[0] == before and ends[1] >= after
    return is_enough and outputs == window.outputs(length + sum(ends), Padding.VALID)


@rule("fuse_pad", Convolution, MaxPool2D, use=Use.DEFAULT)
def same_padding(op: Convolution | MaxPool2D, g: Editor) -> Sequence[Tensor]:
    """A VALID convolution or MAX_POOL_2D of an image that is padded as SAME would = a SAME one"""
    pad = g.match_producer(op.x, Pad, shared=True)
    require(op.padding is Padding.VALID, "it pads by itself too")
    if isinstance(op, Convolution):
        require(op.arithmetic is not Arithmetic.HYBRID, "its input is quantized on each run")
        require(is_static(op.weights.shape), "the filter's shape is dynamic")
    pads = _spatial_pads(pad)
    neutral = 0 if isinstance(op, Convolution) else -inf
    require(_padding_value(pad, g) == neutral, "the padding has an effect")
    fits = map(_is_same_padding, op.window_axes, pads, pad.x.shape[1:3])
    require(all(fits), "SAME pads by other amounts")
    return g.rebuilt(op, pad.x, *op.node.inputs[1:], padding=Padding.SAME)


def _channels_of(g: Editor, constant: Tensor, kept: slice) -> Tensor:
    require(can_copy(g, constant), "the weights are shared, or no plain constant")
    cut, q = constant_like(g, constant, g.constant(constant, None)[kept]), constant.quantization
    if q is None or q.scales.size <= 1:
        return cut
    zero_points = np.broadcast_to(q.zero_points if q.zero_points.size else 0, q.scales.shape)
    return replace(cut, quantization=Quantization.of(q.scales[kept], zero_points[kept]))


def _cropped(op: Slice, g: Editor, *, invertible_only: bool) -> Sequence[Tensor]:
    """With `invertible_only`, declines unless a convolution maps the new shape back to x's."""
    conv = g.match_producer(op.x, TransposeConv)
    g.constant(op.begin, None)
    g.constant(conv.output_shape, None)
    require(is_static(op.output.shape[1:]), "the cropped size is dynamic")
    _, *starts, channel = known_list(op.begin)
    _, *lengths, channels = op.output.static_shape
    require(op.output.shape[0] == op.x.shape[0] and op.output.size != 0, "it cuts the batch")
    require(only_moves_data(op), "its scales differ")
    weights, bias = conv.weights, conv.bias
    if channels != op.x.shape[3]:
        require(conv.x.dtype is weights.dtype, "its weights have another type than its input")
        kept = slice(channel, channel + channels)
        weights, bias = _channels_of(g, weights, kept), bias and _channels_of(g, bias, kept)
    shape = int32([known_list(conv.output_shape)[0], *lengths, channels])
    wanted = [conv.cropped(axis) + start for axis, start in enumerate(starts, 1)]
    for padding in (conv.padding, Padding(1 - conv.padding)):
        (result,) = g.rebuilt(conv, shape, weights, conv.x, bias, padding=padding)
        trial = g.match_producer(result, TransposeConv)
        if [trial.cropped(1), trial.cropped(2)] == wanted and (
            not invertible_only or _inverts_a_convolution(trial)
        ):
            return [result]
    decline("neither SAME nor VALID crops in that way")


def _inverts_a_convolution(conv: TransposeConv) -> bool:
    sides = zip(conv.window_axes, conv.x.shape[1:3], conv.output.static_shape[1:3], strict=True)
    return all(
        (conv.padding is Padding.SAME or after >= window.span)
        and window.outputs(after, conv.padding) == before
        for window, before, after in sides
    )


@rule("fuse_slice_with_tconv", Slice, use=Use.DEFAULT)
def fuse_crop(op: Slice, g: Editor) -> Sequence[Tensor]:
    """SLICE(TRANSPOSE_CONV(x)) = a smaller TRANSPOSE_CONV(x), if SAME or VALID crops like that"""
    return _cropped(op, g, invertible_only=True)


@rule("fuse_slice_with_tconv", Slice)
def fuse_any_crop(op: Slice, g: Editor) -> Sequence[Tensor]:
    """If asked for by name: also to shapes that do not suit the stride, which LiteRT refuses."""
    return _cropped(op, g, invertible_only=False)
