"""Folds scales and shifts by constants, such as a batch norm, into a layer's weights and bias."""

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.conversion import Dequantize
from roundel.ops.math.division import Div
from roundel.ops.math.elementwise import Add, Binary, Mul, Sub
from roundel.ops.nn.attention import Rope
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import BatchMatMul, FullyConnected
from roundel.ops.nn.normalization import RmsNorm
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.tile_reverse import BroadcastTo
from roundel.passes.engine.affine import (
    AFFINE,
    AffineStep,
    affine_step,
    per_channel,
    scaling,
    shifting,
)
from roundel.passes.engine.build_helpers import activated, floats
from roundel.passes.engine.constant_arithmetic import bias_of, scaled, shifted, weights_of
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import activation_of, float_producer, match_commutative
from roundel.passes.engine.registry import Effect, Use, rule

#: Attention's scale comes this many operators after the projection of the keys, at most.
_MAX_PATH = 10


def _is_crop(op: Operator) -> bool:
    """Whether the operator takes a part of its input, with the axes and their order kept."""
    if isinstance(op, StridedSlice):
        keeps_axes = not (op.new_axis_mask or op.shrink_axis_mask)
        return keeps_axes and op.strides.value is not None and bool((op.strides.value > 0).all())
    return isinstance(op, Slice)


def _commutes(op: Operator, step: AffineStep) -> bool:
    """Whether the step could as well be applied to the operator's first input."""
    x = op.node.operands[0]
    if x in op.node.operands[1:] or any(t.dtype is not x.dtype for t in op.outputs):
        return False
    if all(values is None or values.size == 1 for values in (step.scale, step.shift)):
        is_linear = isinstance(op, Rope | BatchMatMul) and op.node.operands[1].dtype is x.dtype
        moves = isinstance(op, Reshaping | Transpose | BroadcastTo) or _is_crop(op)
        return moves or (is_linear and step.shift is None)
    return (isinstance(op, Reshaping) or _is_crop(op)) and x.shape[-1:] == op.output.shape[-1:]


def _into_layer(g: Editor, op: Binary, kind: type[WeightedSum]) -> Tensor:
    step = affine_step(g, op)
    scale, shift = (None if c is None else per_channel(c, step.x) for c in (step.scale, step.shift))
    x, path = step.x, list[Operator]()
    while len(path) < _MAX_PATH and _commutes(between := float_producer(g, x, Operator), step):
        path.append(between)
        x = between.node.operands[0]
    layer = float_producer(g, x, kind)
    source, weights, bias = layer.operands
    offsets = bias_of(g, layer)
    new_weights: Tensor | Array = weights
    if scale is not None:
        by_channel = scale.reshape(-1, *[1] * (weights.rank - 1 - layer.channel_axis))
        new_weights, offsets = scaled(weights_of(g, layer), by_channel), scaled(offsets, scale)
    if shift is not None:
        offsets = shifted(offsets, shift)
    new_bias = None if bias is None and shift is None else offsets
    activation = activation_of(op)
    is_one_factor = shift is None and activation is Activation.NONE
    if isinstance(layer, TransposeConv):
        # Many engines ignore its fused activation, which is a late addition to the schema.
        (y,) = g.rebuilt(layer, layer.output_shape, new_weights, source, new_bias)
    elif all(isinstance(between, Reshaping | Transpose) for between in path):
        (y,) = g.rebuilt(layer, source, new_weights, new_bias, fused_activation_function=activation)
        activation = Activation.NONE
    else:
        (y,) = g.rebuilt(layer, source, new_weights, new_bias)
    for between in reversed(path):
        if is_one_factor and scale is not None and (scale == scale.flat[0]).all():
            g.rescaled.append((y, between.node.operands[0], float(scale.flat[0])))
        (y,) = g.rebuilt(between, y, *between.node.inputs[1:])
    return activated(g, y, activation)


@rule(
    "fuse_batchnorm_with_conv fuse_add_with_conv fuse_mul_with_conv",
    *AFFINE,
    effect=Effect.ROUNDING,
    use=Use.ALWAYS,
)
def into_convolution(op: Binary, g: Editor) -> Tensor:
    """CONV_2D(x, w, b) * s + t = CONV_2D(x, w * s, b * s + t), for s and t by channel"""
    return _into_layer(g, op, Conv2D)


@rule("fuse_batchnorm_with_dwconv", *AFFINE, effect=Effect.ROUNDING, use=Use.ALWAYS)
def into_depthwise(op: Binary, g: Editor) -> Tensor:
    """DEPTHWISE_CONV_2D(x, w, b) * s + t = DEPTHWISE_CONV_2D(x, w * s, b * s + t)"""
    return _into_layer(g, op, DepthwiseConv2D)


@rule(
    "fuse_batchnorm_with_tconv fuse_add_with_tconv", *AFFINE, effect=Effect.ROUNDING, use=Use.ALWAYS
)
def into_transposed_convolution(op: Binary, g: Editor) -> Tensor:
    """TRANSPOSE_CONV(x, w, b) * s + t = TRANSPOSE_CONV(x, w * s, b * s + t)"""
    return _into_layer(g, op, TransposeConv)


@rule("fuse_mul_with_fullyconnected", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def scale_into_dense(op: Binary, g: Editor) -> Tensor:
    """FC(x, w, b) * s = FC(x, w * s, b * s), even with reshapes or attention's product between"""
    return _into_layer(g, op, FullyConnected)


@rule("fuse_add_with_fully_connected", Add, Sub, effect=Effect.ROUNDING, use=Use.ALWAYS)
def shift_into_dense(op: Binary, g: Editor) -> Tensor:
    """FC(x, w, b) + t = FC(x, w, b + t)"""
    return _into_layer(g, op, FullyConnected)


@rule("fuse_add_with_fully_connected", Add, effect=Effect.ROUNDING, use=Use.DEFAULT)
def dequantized_bias(op: Add, g: Editor) -> Tensor:
    """FC(x, w) + DEQUANTIZE(t) = FC(x, w, DEQUANTIZE(t))"""

    def match(product: Tensor, addend: Tensor) -> Tensor:
        layer = float_producer(g, product, FullyConnected)
        require(
            g.match_producer(addend, Dequantize, shared=True).x.data is not None, "it is computed"
        )
        require(layer.bias is None or not g.constant(layer.bias).any(), "there is a bias already")
        require(addend.shape == product.shape[-1:], "the addend is not one value for each channel")
        options = {"fused_activation_function": op.fused_activation_function}
        return g.rebuilt(layer, layer.x, layer.weights, addend, **options)[0]

    return match_commutative(op, match)


@rule("fuse_mul_with_rmsnorm fuse_layer_norm", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def into_rms_norm(op: Binary, g: Editor) -> Tensor:
    """RMS_NORM(x, gamma) * s = RMS_NORM(x, gamma * s)"""
    x, scale = scaling(g, op)
    norm = float_producer(g, x, RmsNorm)
    gamma = scaled(g.constant(norm.gamma).reshape(-1), per_channel(scale, x))
    return activated(g, g.rebuilt(norm, norm.x, gamma)[0], activation_of(op))


@rule("fuse_instnorm", *AFFINE, effect=Effect.ROUNDING, use=Use.ALWAYS)
def into_instance_norm(op: Binary, g: Editor) -> Tensor:
    """INSTANCE_NORM(x, gamma, beta) * s + t = INSTANCE_NORM(x, gamma * s, beta * s + t)"""
    x, scale, shift = affine_step(g, op)
    norm = float_producer(g, x, InstanceNorm)
    gamma, beta = (g.constant(tensor).reshape(-1) for tensor in (norm.gamma, norm.beta))
    if scale is not None:
        gamma, beta = (
            scaled(old, per_channel(scale, x, norm.channel_axis)) for old in (gamma, beta)
        )
    if shift is not None:
        beta = shifted(beta, per_channel(shift, x, norm.channel_axis))
    gamma, beta = np.broadcast_arrays(gamma, beta)
    return g.rebuilt(norm, norm.x, gamma, beta, fused_activation_function=activation_of(op))[0]


def _dense_consumers(g: Editor, op: Binary, values: Array) -> tuple[list[FullyConnected], Array]:
    """Returns the result's consumers, which must be float FCs, and the constant as a vector."""
    require(activation_of(op) is Activation.NONE, "an activation comes between")
    require(not g.is_output(op.output), "the result is an output")
    layers = []
    for node in g.consumers(op.output):
        layer = g.operator(node) if node.op == FullyConnected.name else None
        if not isinstance(layer, FullyConnected) or not g.is_decided(node):
            decline("something other than FULLY_CONNECTED reads the result")
        require(op.output not in node.inputs[1:], "the result is weights or a bias")
        require(not layer.has_shuffled_weights, "the weights are shuffled")
        g.constant(layer.weights)
        fits = values.size == 1 or values.size == layer.weights.shape[1]
        require(fits, "the constant is not one value for each column of the weights")
        layers.append(layer)
    require(layers, "nothing reads the result")
    return layers, per_channel(values, op.output)


@rule("fuse_mul_to_fullyconnected_weights", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def scale_before_dense(op: Binary, g: Editor) -> dict[Tensor, Tensor]:
    """FC(x * s, w, b) = FC(x, w * s, b)"""
    x, scale = scaling(g, op)
    layers, scale = _dense_consumers(g, op, scale)
    return {
        layer.output: g.rebuilt(layer, x, scaled(weights_of(g, layer), scale), layer.bias)[0]
        for layer in layers
    }


@rule("fuse_add_to_fullyconnected_bias", Add, Sub, effect=Effect.ROUNDING, use=Use.ALWAYS)
def norms_shift_before_dense(op: Binary, g: Editor) -> dict[Tensor, Tensor]:
    """FC(RMS_NORM(x) + t, w, b) = FC(RMS_NORM(x), w, b + w @ t)"""
    x, shift = shifting(g, op)
    # Any other x may have a large mean that the shift removes, and its sums would lose precision.
    g.match_producer(x, RmsNorm, shared=True)
    layers, shift = _dense_consumers(g, op, shift)
    replacements = {}
    for layer in layers:
        weights = g.constant(layer.weights)
        bias = floats(bias_of(g, layer) + (weights * shift).sum(axis=1, dtype=np.float64))
        (replacements[layer.output],) = g.rebuilt(layer, x, layer.weights, bias)
    return replacements


@rule("fuse_add_to_fullyconnected_bias", Add, Sub, effect=Effect.ROUNDING)
def shift_before_dense(op: Binary, g: Editor) -> dict[Tensor, Tensor]:
    """FC(x + t, w, b) = FC(x, w, FC(t, w, b)), which fold_fully_connected finishes"""
    x, shift = shifting(g, op)
    layers, shift = _dense_consumers(g, op, shift)
    replacements = {}
    for layer in layers:
        row = floats(np.broadcast_to(shift, layer.weights.static_shape[1]))
        bias = g.add("FULLY_CONNECTED", row, layer.weights, layer.bias, keep_num_dims=True)
        (replacements[layer.output],) = g.rebuilt(layer, x, layer.weights, bias)
    return replacements


def _require_no_growth(first: Array, second: Array) -> None:
    size = np.broadcast(first, second).size
    require(size <= max(first.size, second.size), "the constants would make a larger one")


@rule("fuse_mul_with_div", Mul, Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def merge_scales(op: Binary, g: Editor) -> Tensor:
    """(x * s) * t = x * (s * t), and likewise with either of them a divisor"""
    between, second = scaling(g, op)
    x, first = scaling(g, float_producer(g, between, Operator))
    _require_no_growth(first, second)
    return g.add("MUL", x, scaled(first, second), fused_activation_function=activation_of(op))


@rule("fuse_mul_with_div", Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def scaled_divisor(op: Div, g: Editor) -> Tensor:
    """d / (x * s) = (d / s) / x"""
    dividend = g.constant(op.a)
    x, scale = scaling(g, float_producer(g, op.b, Operator))
    _require_no_growth(dividend, scale)
    require(scale.all(), "the scale is zero")
    return g.rebuilt(op, scaled(dividend, 1 / scale.astype(np.float64)), x)[0]


@rule("fuse_add_with_add", Add, Sub, effect=Effect.ROUNDING, use=Use.DEFAULT)
def merge_shifts(op: Binary, g: Editor) -> Tensor:
    """(x + s) + t = x + (s + t), unless s and t cancel"""
    between, second = shifting(g, op)
    earlier = float_producer(g, between, Operator)
    x, first = shifting(g, earlier)
    _require_no_growth(first, second)
    total = shifted(first, second)
    # In (x - mean) + t, the sum of the constants must not round t away.
    shifted(total, -first)
    return g.add("ADD", x, total, fused_activation_function=activation_of(op))


@rule("fuse_horizontal_fc_layers", Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def parallel_dense(op: Add, g: Editor) -> Tensor:
    """FC(x, v, a) + FC(x, w, b) = FC(x, v + w, a + b)"""
    first, second = (float_producer(g, tensor, FullyConnected) for tensor in (op.a, op.b))
    require(first.x is second.x, "the layers have different inputs")
    alike = first.weights.shape == second.weights.shape and op.a.shape == op.b.shape
    require(alike, "the layers have different shapes")
    weights = shifted(weights_of(g, first), weights_of(g, second))
    bias = shifted(bias_of(g, first), bias_of(g, second)) if first.bias or second.bias else None
    options = {"fused_activation_function": op.fused_activation_function}
    return g.rebuilt(first, first.x, weights, bias, **options)[0]
