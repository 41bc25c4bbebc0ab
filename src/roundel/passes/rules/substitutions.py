"""Substitutes equivalent forms that some back ends want. None makes a model faster in Roundel."""

from collections.abc import Mapping

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding
from roundel.ops.math.elementwise import Add, Mul, Sub
from roundel.ops.nn.activations import HardSwish
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.matmul import FullyConnected, WeightsFormat
from roundel.ops.nn.softmax import Softmax
from roundel.passes.engine.affine import per_channel, require_float, scaling, shifting
from roundel.passes.engine.build_helpers import floats, int32
from roundel.passes.engine.constant_arithmetic import bias_of, scaled, weights_of
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import float_producer, match_commutative
from roundel.passes.engine.registry import Effect, rule
from roundel.passes.engine.rewrite_builder import DeclinedError

_SHUFFLED_ROWS = 16
#: What ONE puts in place of a negative gamma.
_MIN_GAMMA = 1e-10
#: Replaces a gamma of zero, to avoid a division by zero.
_NEARLY_ZERO = 1e-20
#: Adding more than this to a residual branch and taking it away again would round the branch.
_MAX_RESIDUAL_SHIFT = 64


@rule("replace_sub_with_add", Sub)
def subtraction(op: Sub, g: Editor) -> Tensor:
    """x - c = x + (-c)"""
    negated = np.asarray(-g.constant(op.b))
    return g.add("ADD", op.a, negated, fused_activation_function=op.fused_activation_function)


@rule(
    "decompose_hardswish",
    HardSwish,
    effect=Effect.ROUNDING,
    any_shape=True,
    undoes="fuse_hardswish",
)
def hard_swish(op: HardSwish, g: Editor) -> Tensor:
    """HARD_SWISH(x) = x * (RELU6(x + 3) * 1/6)"""
    require_float(op)
    ramp = g.add("RELU6", g.add("ADD", op.x, floats(3)))
    return g.add("MUL", op.x, g.add("MUL", ramp, floats(1 / 6)))


@rule("decompose_softmax", Softmax, effect=Effect.ROUNDING, any_shape=True, undoes="fuse_softmax")
def softmax(op: Softmax, g: Editor) -> Tensor:
    """SOFTMAX(x) = e / SUM(e), where e = EXP((x - REDUCE_MAX(x)) * beta)"""
    require_float(op)
    require(op.beta >= 0, "beta is negative")
    exponent = g.add("SUB", op.x, g.add("REDUCE_MAX", op.x, int32([-1]), keep_dims=True))
    powers = g.add("EXP", exponent if op.beta == 1 else g.add("MUL", exponent, floats(op.beta)))
    return g.add("DIV", powers, g.add("SUM", powers, int32([-1]), keep_dims=True))


@rule("shuffle_weight_to_16x1float32", FullyConnected)
def shuffled_weights(op: FullyConnected, g: Editor) -> Tensor:
    """Float weights are stored sixteen rows at a time, column by column"""
    require(not op.has_shuffled_weights, "the weights are shuffled already")
    weights = g.constant(op.weights)
    rows, depth = weights.shape
    require(weights.size and rows % _SHUFFLED_ROWS == 0, "the rows are no multiple of 16")
    stored = weights.reshape(-1, _SHUFFLED_ROWS, depth).transpose(0, 2, 1).reshape(rows, depth)
    return g.rebuilt(op, op.x, stored, op.bias, weights_format=WeightsFormat.SHUFFLED16x1FLOAT32)[0]


def _batch_norm(g: Editor, op: Add) -> tuple[Tensor, Array, Array]:
    """Returns the x, gamma and beta of x * gamma + beta, with constants per channel."""
    between, beta = shifting(g, op)
    x, gamma = scaling(g, float_producer(g, between, Mul))
    if x.rank != 4 or not isinstance(channels := x.shape[3], int):
        decline("the input is not an image with a known channel count")
    gamma, beta = (np.broadcast_to(per_channel(values, x), channels) for values in (gamma, beta))
    return x, gamma, beta


@rule("replace_cw_mul_add_with_depthwise_conv", Add, effect=Effect.ROUNDING)
def batch_norm_as_depthwise(op: Add, g: Editor) -> Tensor:
    """x * gamma + beta = a DEPTHWISE_CONV_2D of one tap, for gamma and beta by channel"""
    x, gamma, beta = _batch_norm(g, op)
    return g.add(
        "DEPTHWISE_CONV_2D",
        *(x, gamma.reshape(1, 1, 1, -1), beta),
        padding=Padding.VALID,
        fused_activation_function=op.fused_activation_function,
    )


@rule("make_batchnorm_gamma_positive", Add, effect=Effect.RESULTS)
def positive_gamma(op: Add, g: Editor) -> Tensor:
    """In RELU(x * gamma + beta), each negative gamma becomes 1e-10"""
    require(op.fused_activation_function is Activation.RELU, "it has no fused RELU")
    x, gamma, beta = _batch_norm(g, op)
    require((gamma < 0).any(), "no gamma is negative")
    return g.rebuilt(op, g.add("MUL", x, floats(np.where(gamma < 0, _MIN_GAMMA, gamma))), beta)[0]


def _with_larger_bias(g: Editor, x: Tensor, shift: Array) -> Tensor:
    """Returns x + shift, where x is a convolution's result or a residual sum with one."""

    def from_convolution(y: Tensor, *, shared: bool = False) -> Tensor:
        layer = float_producer(g, y, Conv2D, shared=shared)
        require(y.shape == x.shape, "the convolution is broadcast")
        return g.rebuilt(layer, layer.x, layer.weights, floats(bias_of(g, layer) + shift))[0]

    def from_sum() -> Tensor:
        total = float_producer(g, x, Add, shared=True)
        return match_commutative(
            total, lambda y, rest: g.rebuilt(total, from_convolution(y), rest)[0]
        )

    try:
        return from_convolution(x, shared=True)
    except DeclinedError:
        return from_sum()


@rule("fuse_preactivation_batchnorm", Add, effect=Effect.ROUNDING)
def preactivation(op: Add, g: Editor) -> Mapping[Tensor, Tensor]:
    """CONV_2D(RELU(x * gamma + beta), w) = CONV_2D(RELU(x + beta / gamma), w * gamma)

    The shift joins the bias of the convolution before, and a residual branch subtracts it again.
    """
    require(op.fused_activation_function is Activation.RELU, "it has no fused RELU")
    x, gamma, beta = _batch_norm(g, op)
    require((gamma >= 0).all(), "a gamma is negative")
    gamma = np.maximum(gamma, _NEARLY_ZERO)
    require(not g.is_output(op.output), "the result is an output")
    consumers: list[Operator | None] = [g.operator(node) for node in g.consumers(op.output)]
    layers = [layer for layer in consumers if isinstance(layer, Conv2D) and layer.x is op.output]
    require(
        len(layers) == len(consumers) > 0, "something other than a convolution reads the result"
    )
    require(all(layer.weights.shape[3] == gamma.size for layer in layers), "one is grouped")
    shift, replacements = floats(beta.astype(np.float64) / gamma), {}
    try:
        require(
            g.has_one_use(x) or np.abs(shift).max() <= _MAX_RESIDUAL_SHIFT, "the shift is large"
        )
        moved = _with_larger_bias(g, x, shift)
        rectified = g.add("RELU", moved)
        if not g.has_one_use(x):
            replacements[x] = g.add("SUB", moved, shift)
    except DeclinedError:
        rectified = g.rebuilt(op, x, shift)[0]
    for layer in layers:
        weights = scaled(weights_of(g, layer), gamma)
        (replacements[layer.output],) = g.rebuilt(layer, rectified, weights, layer.bias)
    return replacements
