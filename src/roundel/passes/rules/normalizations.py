"""Normalizations that are spelled out, and the squares and roots that they are made of."""

from math import isfinite
from typing import NamedTuple

import numpy as np

from roundel.ir import Tensor
from roundel.ops import Operator
from roundel.ops.math.division import Div, Pow
from roundel.ops.math.elementwise import Add, Mul, SquaredDifference, Sub
from roundel.ops.math.logic import Maximum
from roundel.ops.math.reduction import Reduction
from roundel.ops.math.unary import Exp, Sqrt
from roundel.passes.engine.build_helpers import activated
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matching import (
    activation_of,
    are_near,
    first_match,
    inner,
    inverse_root_of,
    match_commutative,
    over_root,
    reduction,
    require_float,
    require_last_axis,
    root_of,
    scalar,
    scaling,
    squared,
    with_scalar,
)
from roundel.passes.engine.registry import Effect, Use, rule

#: The axes that INSTANCE_NORM pools, for each rank that it takes.
_INSTANCE_AXES = {3: {2}, 4: {1, 2}}
#: ONE takes an RMS_NORM of no other rank.
_RMS_RANKS = (3, 4)
#: L2_NORMALIZATION divides by no less than this, and in LiteRT it has no more axes.
_LEAST_LENGTH, _L2_RANK = 1e-6, 4


class _Standardized(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta"""

    mean: Reduction
    epsilon: float
    gamma: Tensor | None = None
    beta: Tensor | None = None

    def finished(self, g: Editor, y: Tensor, root: Operator) -> Tensor:
        """Other rules take gamma and beta into the normalization, if they fit there."""
        y = y if self.gamma is None else g.add("MUL", y, self.gamma)
        if self.beta is None:
            return activated(g, y, activation_of(root))
        return g.add("ADD", y, self.beta, fused_activation_function=activation_of(root))


def _less_epsilon(g: Editor, tensor: Tensor) -> tuple[Tensor, float]:
    if not isinstance(g.producer(tensor), Add):
        return tensor, 0.0
    rest, epsilon = with_scalar(inner(g, tensor, Add))
    require(isfinite(epsilon) and epsilon >= 0, "epsilon is negative or not finite")
    return rest, epsilon


def _mean_in(g: Editor, difference: Sub | SquaredDifference) -> Reduction:
    """The MEAN of x - MEAN(x)."""
    mean = reduction(g, difference.b, "MEAN", private=False)
    require(mean.x is difference.a, "the mean is of something else")
    return mean


def _require_variance(g: Editor, tensor: Tensor, mean: Reduction) -> None:
    variance = reduction(g, tensor, "MEAN")
    square = inner(g, variance.x, Operator)
    if isinstance(square, SquaredDifference):
        again = _mean_in(g, square)
    else:
        again = _mean_in(g, inner(g, squared(g, square), Sub, private=False))
    same_axes = set(mean.reduced_axes) == set(again.reduced_axes) == set(variance.reduced_axes)
    require(again.x is mean.x and same_axes, "the variance is of something else")


def _as_quotient(g: Editor, op: Mul | Div) -> _Standardized:
    deviations, spread = over_root(g, op)
    mean = _mean_in(g, inner(g, deviations, Sub, private=False))
    variance, epsilon = _less_epsilon(g, spread)
    _require_variance(g, variance, mean)
    return _Standardized(mean, epsilon)


def _as_batch_norm(g: Editor, op: Add) -> _Standardized:
    """TensorFlow's x * a + (beta - mean * a), where a = gamma / sqrt(variance + epsilon)."""

    def match_factor(mean_tensor: Tensor, a: Tensor) -> tuple[Reduction, Tensor]:
        return reduction(g, mean_tensor, "MEAN", private=False), a

    def match_gamma(root: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor | None]:
        return inverse_root_of(g, root), gamma

    def match(scaled: Tensor, offset: Tensor) -> _Standardized:
        difference, product = inner(g, offset, Sub), inner(g, scaled, Mul)
        mean, a = match_commutative(inner(g, difference.b, Mul), match_factor)
        require({product.a, product.b} == {mean.x, a}, "x and its mean have different factors")
        spread, gamma = first_match(
            lambda: match_commutative(inner(g, a, Mul, private=False), match_gamma),
            lambda: (inverse_root_of(g, a, private=False), None),
        )
        variance, epsilon = _less_epsilon(g, spread)
        _require_variance(g, variance, mean)
        return _Standardized(mean, epsilon, gamma, difference.a)

    return match_commutative(op, match)


def _standardized(g: Editor, op: Mul | Div | Add) -> _Standardized:
    require_float(op)
    return _as_batch_norm(g, op) if isinstance(op, Add) else _as_quotient(g, op)


def _rms_norm(g: Editor, x: Tensor, epsilon: float) -> Tensor:
    require(x.rank in _RMS_RANKS, "RMS_NORM has three or four axes")
    return g.add("RMS_NORM", x, np.ones(1, np.float32), epsilon=epsilon)


def _instance_norm(g: Editor, found: _Standardized, root: Operator) -> Tensor:
    x = found.mean.x
    pooled = set(found.mean.reduced_axes) == _INSTANCE_AXES.get(x.rank)
    require(pooled, "the statistics are not those of each channel")
    channels = x.shape[3 if x.rank == 4 else 1]
    gamma = np.ones(channels if isinstance(channels, int) else 1, np.float32)
    y = g.add("INSTANCE_NORM", x, gamma, np.zeros_like(gamma), epsilon=found.epsilon)
    return found.finished(g, y, root)


@rule("fuse_layer_norm", Mul, Div, Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def layer_norm(op: Mul | Div | Add, g: Editor) -> Tensor:
    """(x - MEAN(x)) / sqrt(variance + e) = RMS_NORM(x - MEAN(x)), along the last axis"""
    found = _standardized(g, op)
    require_last_axis(found.mean)
    deviations = g.add("SUB", found.mean.x, found.mean.output)
    return found.finished(g, _rms_norm(g, deviations, found.epsilon), op)


@rule("fuse_instnorm", Mul, Div, Add, effect=Effect.ROUNDING, use=Use.ALWAYS)
def instance_norm(op: Mul | Div | Add, g: Editor) -> Tensor:
    """(x - MEAN(x)) / sqrt(variance + e) = INSTANCE_NORM(x), also as x * a + (beta - mean * a)"""
    return _instance_norm(g, _standardized(g, op), op)


@rule("fuse_instnorm", Div, effect=Effect.RESULTS)
def instance_norm_with_outer_epsilon(op: Div, g: Editor) -> Tensor:
    """(x - MEAN(x)) / (sqrt(variance) + e) is nearly INSTANCE_NORM(x), with an epsilon of e * e"""
    mean = _mean_in(g, inner(g, op.a, Sub, private=False))
    deviation, epsilon = _less_epsilon(g, op.b)
    _require_variance(g, root_of(g, deviation), mean)
    require(epsilon < 1, "epsilon is not small")
    return _instance_norm(g, _Standardized(mean, epsilon**2), op)


@rule("fuse_rmsnorm", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def rms_norm(op: Mul | Div, g: Editor) -> Tensor:
    """x / sqrt(MEAN(x * x) + e) = RMS_NORM(x), along the last axis"""
    x, spread = over_root(g, op)
    mean_square, epsilon = _less_epsilon(g, spread)
    mean = reduction(g, mean_square, "MEAN")
    require(squared(g, inner(g, mean.x, Operator)) is x, "the mean square is of something else")
    require_last_axis(mean)
    return activated(g, _rms_norm(g, x, epsilon), activation_of(op))


@rule("fuse_l2_normalization", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def l2_normalization(op: Mul | Div, g: Editor) -> Tensor:
    """x / MAXIMUM(sqrt(SUM(x * x)), 1e-6) = L2_NORMALIZATION(x), along the last axis"""
    if isinstance(op, Div) and isinstance(g.producer(op.b), Maximum):
        length, least = with_scalar(inner(g, op.b, Maximum))
        x, squares, wanted = op.a, root_of(g, length), _LEAST_LENGTH
    else:
        x, spread = over_root(g, op)
        squares, least = with_scalar(inner(g, spread, Maximum))
        wanted = _LEAST_LENGTH**2
    total = reduction(g, squares, "SUM")
    require(squared(g, inner(g, total.x, Operator)) is x, "the length is of something else")
    require_last_axis(total)
    require(are_near([least], [wanted]), "its epsilon is not that of L2_NORMALIZATION")
    require(x.rank <= _L2_RANK, "it has too many axes")
    return activated(g, g.add("L2_NORMALIZATION", x), activation_of(op))


@rule("fuse_softmax", Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def softmax(op: Div, g: Editor) -> Tensor:
    """e / SUM(e) = SOFTMAX(x), where e = EXP((x - REDUCE_MAX(x)) * beta) along the last axis"""
    total = reduction(g, op.b, "SUM")
    require(total.x is op.a, "the sum is of something else")
    exponent, beta = inner(g, op.a, Exp, private=False).x, np.ones(1)
    if not isinstance(earlier := inner(g, exponent, Operator), Sub):
        exponent, beta = scaling(g, earlier)
        require(beta.size == 1 and 0 < beta.item() < np.inf, "beta is not one positive number")
    difference = inner(g, exponent, Sub)
    greatest = reduction(g, difference.b, "REDUCE_MAX")
    require(greatest.x is difference.a, "the maximum is of something else")
    require_last_axis(greatest)
    require_last_axis(total)
    return activated(g, g.add("SOFTMAX", greatest.x, beta=beta.item()), activation_of(op))


@rule("fuse_square", Mul, Pow, effect=Effect.ROUNDING, use=Use.DEFAULT)
def square(op: Mul | Pow, g: Editor) -> Tensor:
    """x * x = POW(x, 2) = SQUARE(x)"""
    require_float(op)
    require(not activation_of(op), "it has an activation")
    return g.add("SQUARE", squared(g, op))


@rule("fuse_rsqrt", Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def inverse_root(op: Div, g: Editor) -> Tensor:
    """1 / SQRT(x) = RSQRT(x)"""
    require(scalar(op.a) == 1, "the dividend is not 1")
    return activated(g, g.add("RSQRT", inner(g, op.b, Sqrt).x), op.fused_activation_function)


@rule("transform_sqrt_div_to_rsqrt_mul", Div, effect=Effect.ROUNDING, use=Use.DEFAULT)
def division_by_root(op: Div, g: Editor) -> Tensor:
    """x / SQRT(y) = x * RSQRT(y)"""
    if op.a.data is not None:
        decline("the dividend is a constant")
    factor = g.add("RSQRT", inner(g, op.b, Sqrt).x)
    return g.add("MUL", op.a, factor, fused_activation_function=op.fused_activation_function)
