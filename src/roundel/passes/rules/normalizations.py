"""Fuses decomposed normalizations and softmax, and the squares and roots that they contain."""

from math import isfinite

import numpy as np

from roundel.ir import Shape, Tensor
from roundel.ir.dims import shape_hint
from roundel.ir.guards import active_env
from roundel.ops import Operator
from roundel.ops.math.division import Div, Pow
from roundel.ops.math.elementwise import Add, Mul, Sub
from roundel.ops.math.reduction import Mean, Reduction
from roundel.ops.math.unary import Sqrt
from roundel.ops.nn.normalization import RmsNorm
from roundel.ops.tensor.reshape import Reshaping
from roundel.passes.engine import patterns
from roundel.passes.engine.affine import are_close, require_float, scaling
from roundel.passes.engine.build_helpers import activated, int32
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import (
    Match,
    activation_of,
    find_matches,
    float_producer,
    match,
    scalar,
)
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.reshape_helpers import match_reshape
from roundel.passes.layout.permutation import Permuted, match_transpose, materialize

#: The axes that INSTANCE_NORM pools, for each rank that it takes.
_INSTANCE_AXES = {3: {2}, 4: {1, 2}}
#: ONE takes an RMS_NORM of no other rank.
_RMS_RANKS = (3, 4)
#: The least norm that L2_NORMALIZATION divides by.
_LEAST_NORM = 1e-6
#: The greatest rank of LiteRT's L2_NORMALIZATION.
_L2_RANK = 4


def _reduction(found: Match, name: str) -> Reduction:
    op = found.op(name, Reduction)
    require(op.keep_dims and op.axes.value is not None, "the reduction does not keep known axes")
    return op


def _require_last_axis(op: Reduction) -> None:
    require(set(op.reduced_axes) == {op.x.rank - 1}, "it does not reduce just the last axis")


def _require_plain_square(found: Match) -> None:
    square = found.operators["square"]
    adds_axes = isinstance(square, Pow) and square.a.shape != square.output.shape
    require(not adds_axes, "the exponent adds axes")


def _scalar(tensor: Tensor) -> float:
    value = scalar(tensor)
    if value is None:
        decline(f"{tensor.name!r} is not a single constant")
    return value


def _epsilon(found: Match) -> float:
    epsilon = _scalar(found["epsilon"]) if "epsilon" in found else 0.0
    require(isfinite(epsilon) and epsilon >= 0, "epsilon is negative or not finite")
    return epsilon


def _checked_mean(found: Match) -> Reduction:
    """Returns the mean of a standardization, if the variance is over the same axes."""
    _require_plain_square(found)
    mean, *others = (_reduction(found, name) for name in ("mean", "second_mean", "variance"))
    same_axes = all(set(other.reduced_axes) == set(mean.reduced_axes) for other in others)
    require(same_axes, "the variance is of something else")
    return mean


def _match_standardization(g: Editor, op: Mul | Div | Add) -> Match:
    require_float(op)
    if isinstance(op, Add):
        return match(g, patterns.STANDARDIZATION_AS_BATCH_NORM, op)
    return match(g, patterns.STANDARDIZATION, op)


def _with_gamma_and_beta(g: Editor, y: Tensor, found: Match, root: Operator) -> Tensor:
    """Other rules then fold gamma and beta into the normalization, if they fit there."""
    if "gamma" in found:
        y = g.add("MUL", y, found["gamma"])
    if "beta" not in found:
        return activated(g, y, activation_of(root))
    return g.add("ADD", y, found["beta"], fused_activation_function=activation_of(root))


def _rms_norm(g: Editor, x: Tensor, epsilon: float) -> Tensor:
    is_for_compiler = active_env() is not None and x.rank == 2
    require(x.rank in _RMS_RANKS or is_for_compiler, "RMS_NORM has three or four axes")
    return g.add("RMS_NORM", x, np.ones(1, np.float32), epsilon=epsilon)


def _instance_norm(g: Editor, found: Match, epsilon: float, root: Operator) -> Tensor:
    x = found["x"]
    pooled = set(_checked_mean(found).reduced_axes) == _INSTANCE_AXES.get(x.rank)
    require(pooled, "the statistics are not those of each channel")
    channels = x.shape[3 if x.rank == 4 else 1]
    gamma = np.ones(channels if isinstance(channels, int) else 1, np.float32)
    y = g.add("INSTANCE_NORM", x, gamma, np.zeros_like(gamma), epsilon=epsilon)
    return _with_gamma_and_beta(g, y, found, root)


@rule("fuse_layer_norm", Mul, Div, Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def layer_norm(op: Mul | Div | Add, g: Editor) -> Tensor:
    """(x - MEAN(x)) / sqrt(variance + e) = RMS_NORM(x - MEAN(x)), along the last axis"""
    found = _match_standardization(g, op)
    mean, epsilon = _checked_mean(found), _epsilon(found)
    _require_last_axis(mean)
    deviations = g.add("SUB", mean.x, mean.output)
    return _with_gamma_and_beta(g, _rms_norm(g, deviations, epsilon), found, op)


def _kept_shape(mean: Mean) -> Shape:
    return tuple(1 if axis in mean.reduced_axes else dim for axis, dim in enumerate(mean.x.shape))


def _standardized_rows(g: Editor, x: Tensor, epsilon: float) -> Tensor:
    mean = g.add("MEAN", x, int32([x.rank - 1]), keep_dims=True)
    return _rms_norm(g, g.add("SUB", x, mean), epsilon)


@rule("fuse_layer_norm fuse_rmsnorm", Reshaping, use=Use.ALWAYS)
def kept_axes(op: Reshaping, g: Editor) -> Tensor:
    """RESHAPE(MEAN(x) + e) = MEAN(x) + e, if the reshape restores axes that the mean can keep"""
    total = float_producer(g, op.x, Add)
    mean = float_producer(g, total.a, Mean)
    restores = not mean.keep_dims and op.output.shape == _kept_shape(mean)
    require(restores and total.b.rank == 0, "the reshape does something else")
    return g.rebuilt(total, *g.rebuilt(mean, mean.x, mean.axes, keep_dims=True), total.b)[0]


@rule("fuse_layer_norm", Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def layer_norm_by_flat_statistics(op: Add, g: Editor) -> Tensor:
    """x * f + (0 - f * MEAN(x)) = RMS_NORM(x - MEAN(x)), where f = 1 / sqrt(variance + e)"""
    require_float(op)
    found = match(g, patterns.STANDARDIZATION_BY_FLAT_STATISTICS, op)
    x, rows = found["x"], (*found["x"].shape[:-1], 1)
    for name in ("mean", "variance"):
        require(_kept_shape(found.op(name, Mean)) == rows, "it does not reduce just the last axis")
    for name in ("mean", "factor", "shift"):
        shape = found.tensors.get(f"kept_{name}", found[name]).shape
        is_aligned = found[name].shape == found["mean"].shape
        require(is_aligned and (1,) * (x.rank - len(shape)) + shape == rows, "the rows differ")
    return activated(g, _standardized_rows(g, x, _epsilon(found)), activation_of(op))


@rule("fuse_layer_norm", Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def group_norm(op: Add, g: Editor) -> Tensor:
    """A group norm whose gamma and beta are merged into its statistics = a layer norm of groups"""
    require_float(op)
    found = match(g, patterns.GROUP_NORM, op)
    x, image = found["x"], found["image"]
    is_grouped = match_reshape(g, x, shared=True).x is image and x.rank == 4 and image.rank > 1
    require(is_grouped and set(_checked_mean(found).reduced_axes) == {2, 3}, "it has no groups")
    batch, groups, members, pixels = x.shape
    channels = (groups * members, *[1] * (image.rank - 2))
    require(
        image.shape[:2] == (batch, groups * members)
        and found["gamma"].shape == found["beta"].shape == (1, groups, members, 1)
        and found["kept_factor"].shape == found["kept_shift"].shape == (batch, *channels),
        "gamma and beta are not those of the channels",
    )
    rows = g.reshaped(image, (batch, groups, members * pixels))
    y = g.reshaped(_standardized_rows(g, rows, _epsilon(found)), image.shape)
    gamma, beta = (g.constant(found[n]).reshape(shape_hint(channels)) for n in ("gamma", "beta"))
    return g.add("ADD", g.add("MUL", y, gamma), beta, fused_activation_function=activation_of(op))


@rule("fuse_instnorm", Mul, Div, Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def instance_norm(op: Mul | Div | Add, g: Editor) -> Tensor:
    """(x - MEAN(x)) / sqrt(variance + e) = INSTANCE_NORM(x), also as x * a + (beta - mean * a)"""
    found = _match_standardization(g, op)
    return _instance_norm(g, found, _epsilon(found), op)


@rule("fuse_instnorm", Div, effect=Effect.RESULTS)
def instance_norm_with_outer_epsilon(op: Div, g: Editor) -> Tensor:
    """(x - MEAN(x)) / (sqrt(variance) + e) is nearly INSTANCE_NORM(x), with an epsilon of e * e"""
    found = match(g, patterns.STANDARDIZATION_WITH_OUTER_EPSILON, op)
    epsilon = _epsilon(found)
    require(epsilon < 1, "epsilon is not small")
    return _instance_norm(g, found, epsilon**2, op)


@rule("fuse_instnorm", RmsNorm, effect=Effect.ROUNDING, in_session=True)
def instance_norm_of_signals(op: RmsNorm, g: Editor) -> Tensor:
    """RMS_NORM(TRANSPOSE(x - MEAN(x))) = TRANSPOSE(INSTANCE_NORM(x)), along a dynamic length

    `layer_norm` matches such a norm first, which would keep transposes around each 1-D convolution.
    """
    require_float(op)
    centered, order = match_transpose(g, op.x)
    require(order == (0, 2, 1), "it does not normalize the middle axis of three")
    batch, length, channels = centered.shape
    if isinstance(length, int) or not isinstance(channels, int) or op.gamma.size != 1:
        decline("it is a layer norm")
    difference = float_producer(g, centered, Sub)
    mean = g.match_producer(difference.b, Mean, shared=True)
    is_centering = mean.x is difference.a and mean.keep_dims and mean.reduced_axes == (1,)
    require(is_centering and not activation_of(difference), "something else is subtracted")
    gamma = np.full(channels, g.constant(op.gamma).item(), np.float32)
    image = g.reshaped(mean.x, (batch, 1, length, channels))
    normalized = g.add("INSTANCE_NORM", image, gamma, np.zeros_like(gamma), epsilon=op.epsilon)
    return materialize(g, Permuted(g.reshaped(normalized, centered.shape), order))


@rule("fuse_rmsnorm", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def rms_norm(op: Mul | Div, g: Editor) -> Tensor:
    """x / sqrt(MEAN(x * x) + e) = RMS_NORM(x), along the last axis"""
    found = match(g, patterns.RMS_NORM, op)
    _require_plain_square(found)
    _require_last_axis(_reduction(found, "mean"))
    return activated(g, _rms_norm(g, found["x"], _epsilon(found)), activation_of(op))


@rule("fuse_l2_normalization", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def l2_normalization(op: Mul | Div, g: Editor) -> Tensor:
    """x / MAXIMUM(sqrt(SUM(x * x)), 1e-6) = L2_NORMALIZATION(x), along the last axis"""
    found = match(g, patterns.L2_NORM, op)
    _require_plain_square(found)
    _require_last_axis(_reduction(found, "sum"))
    x = found["x"]
    if "least_norm" in found:
        least, wanted = _scalar(found["least_norm"]), _LEAST_NORM
    else:
        least, wanted = _scalar(found["least_sum"]), _LEAST_NORM**2
    require(are_close([least], [wanted]), "its epsilon is not that of L2_NORMALIZATION")
    require(x.rank <= _L2_RANK, "it has too many axes")
    return activated(g, g.add("L2_NORMALIZATION", x), activation_of(op))


@rule("fuse_softmax", Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def softmax(op: Div, g: Editor) -> Tensor:
    """e / SUM(e) = SOFTMAX(x), where e = EXP((x - REDUCE_MAX(x)) * beta) along the last axis"""
    found, beta = match(g, patterns.SOFTMAX, op), np.ones(1)
    if "scaling" in found:
        _, beta = scaling(g, found.operators["scaling"])
        require(beta.size == 1 and 0 < beta.item() < np.inf, "beta is not one positive number")
    _require_last_axis(_reduction(found, "maximum"))
    _require_last_axis(_reduction(found, "sum"))
    return activated(g, g.add("SOFTMAX", found["x"], beta=beta.item()), activation_of(op))


@rule("fuse_square", Mul, Pow, effect=Effect.ROUNDING, use=Use.DEFAULT)
def square(op: Mul | Pow, g: Editor) -> Tensor:
    """x * x = POW(x, 2) = SQUARE(x)"""
    require_float(op)
    require(not activation_of(op), "it has an activation")
    found = next(find_matches(g, patterns.SQUARE, op), None) or decline("it is not a square")
    _require_plain_square(found)
    return g.add("SQUARE", found["x"])


@rule("fuse_rsqrt", Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def inverse_root(op: Div, g: Editor) -> Tensor:
    """1 / SQRT(x) = RSQRT(x)"""
    require(scalar(op.a) == 1, "the dividend is not 1")
    return activated(
        g, g.add("RSQRT", float_producer(g, op.b, Sqrt).x), op.fused_activation_function
    )


@rule("transform_sqrt_div_to_rsqrt_mul", Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def division_by_root(op: Div, g: Editor) -> Tensor:
    """x / SQRT(y) = x * RSQRT(y)"""
    if op.a.data is not None:
        decline("the dividend is a constant")
    factor = g.add("RSQRT", float_producer(g, op.b, Sqrt).x)
    return g.add("MUL", op.a, factor, fused_activation_function=op.fused_activation_function)
