"""Fuses decomposed activation functions, and folds clamps into the operator before them."""

from math import inf, sqrt

import numpy as np
from numpy.polynomial.polynomial import polyadd, polymul, polypow, polysub

from roundel.ir import Array, DType, Tensor
from roundel.lang.libm.exponential import GELU_CUBIC, GELU_SLOPE
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation, real_bounds
from roundel.ops.math.division import Div, Pow
from roundel.ops.math.elementwise import Add, Binary, Mul, Sub
from roundel.ops.math.logic import Maximum, Minimum
from roundel.ops.math.unary import Abs, Erf, Square
from roundel.ops.nn.activations import Rectifier, Relu, Relu6, ReluN1To1, Tanh
from roundel.ops.nn.bcq import BcqFullyConnected
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.pooling import Pool
from roundel.passes.engine.affine import (
    AFFINE,
    affine_step,
    are_close,
    require_float,
    scaling,
    with_scalar,
)
from roundel.passes.engine.build_helpers import activated
from roundel.passes.engine.constant_arithmetic import bias_of, scaled, weights_of
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import (
    Op,
    Var,
    activation_of,
    float_producer,
    match,
    match_commutative,
    scalar,
)
from roundel.passes.engine.patterns import times_constant
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.rewrite_builder import DeclinedError

#: The longest chain of operators that is followed in any part of a pattern.
_MAX_DEPTH = 6
_FUSIBLE = {real_bounds(a): a for a in (Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1)}
#: The operators whose fused activation every engine applies.
_CLAMPING = (Convolution, FullyConnected, BcqFullyConnected, Pool, InstanceNorm, *AFFINE)
#: The polynomials in x under GELU's error function and under its tanh.
_UNDER_ERF = (0, sqrt(0.5))
_UNDER_TANH = (0, GELU_SLOPE, 0, GELU_CUBIC * GELU_SLOPE)
#: The greatest rank of LiteRT's PRELU.
_PRELU_RANK = 4


def _clamp(op: Operator) -> tuple[Tensor, float, float]:
    """Returns the input, the lower bound and the upper bound of a clamp."""
    if isinstance(op, Rectifier):
        return op.x, *op.ends
    if not isinstance(op, Minimum | Maximum):
        decline("it is not a clamp")
    x, bound = with_scalar(op)
    require(x.shape == op.output.shape and not np.isnan(bound), "the bound adds axes, or is NaN")
    return (x, -inf, bound) if isinstance(op, Minimum) else (x, bound, inf)


def _fusible(first: tuple[float, ...], second: tuple[float, ...]) -> Activation:
    """Returns the fused activation that equals two clamps in a row."""
    bounds = max(first[0], second[0]), min(first[1], second[1])
    require(bounds in _FUSIBLE, "no activation has these bounds")
    return _FUSIBLE[bounds]


def _qparams(tensor: Tensor) -> tuple[DType, float, int] | None:
    return (tensor.dtype, tensor.scale, tensor.zero_point) if tensor.is_quantized else None


@rule("fuse_activation_function", Relu, Relu6, ReluN1To1, Minimum, Maximum, use=Use.DEFAULT)
def fused_activation(op: Operator, g: Editor) -> Tensor:
    """A RELU, RELU6 or RELU_N1_TO_1 becomes the fused activation of the operator before it"""
    x, low, high = _clamp(op)
    layer = g.match_producer(x, Operator)
    require(isinstance(layer, _CLAMPING), f"{layer.name} takes no activation")
    exact = x.dtype is DType.FLOAT32 or (x.is_quantized and _qparams(x) == _qparams(op.output))
    require(exact, "the activation rescales integers")
    activation = _fusible(real_bounds(activation_of(layer)), (low, high))
    return g.rebuilt(layer, *layer.node.inputs, fused_activation_function=activation)[0]


@rule(
    "transform_min_max_to_relu6 transform_min_relu_to_relu6",
    *(Relu, Relu6, Minimum, Maximum),
    use=Use.DEFAULT,
)
def merge_clamps(op: Operator, g: Editor) -> Tensor:
    """MAXIMUM(MINIMUM(x, 6), 0) = RELU(MINIMUM(x, 6)) = RELU6(x), in either order"""
    between, *second = _clamp(op)
    x, *first = _clamp(float_producer(g, between, Operator))
    return activated(g, x, _fusible(tuple(first), tuple(second)))


def _peel_scalars(
    g: Editor, tensor: Tensor, root: Operator | None = None
) -> tuple[Tensor, float, float]:
    """Returns the x, s and t of x * s + t, through a chain of operators with scalar constants."""
    factor, offset = 1.0, 0.0
    for _ in range(_MAX_DEPTH):
        try:
            x, scale, shift = affine_step(g, root or float_producer(g, tensor, Operator))
        except DeclinedError:
            break
        if any(values is not None and values.size != 1 for values in (scale, shift)):
            break
        offset += 0 if shift is None else factor * shift.item()
        factor *= 1 if scale is None else scale.item()
        tensor, root = x, None
    return tensor, factor, offset


def _polynomial(g: Editor, tensor: Tensor, x: Tensor, depth: int = _MAX_DEPTH) -> Array:
    """Returns the coefficients of a tensor as a polynomial in x, lowest first."""
    if tensor is x:
        return np.array([0.0, 1.0])
    if (value := scalar(tensor)) is not None:
        return np.array([value])
    require(depth, "it is no short polynomial")
    return _polynomial_of(g, float_producer(g, tensor, Operator, shared=True), x, depth - 1)


def _polynomial_of(g: Editor, op: Operator, x: Tensor, depth: int = _MAX_DEPTH) -> Array:
    require(isinstance(op, (*AFFINE, Pow, Square)), "it is no polynomial")
    a, *rest = (_polynomial(g, tensor, x, depth) for tensor in op.node.operands)
    b = rest[0] if rest else a
    if isinstance(op, Add | Sub):
        return np.asarray(polyadd(a, b) if isinstance(op, Add) else polysub(a, b))
    if isinstance(op, Mul | Square):
        return np.asarray(polymul(a, b))
    require(b.size == 1 and (isinstance(op, Div) or b[0] in (2, 3)), "it is no polynomial")
    return np.asarray(a / b if isinstance(op, Div) else polypow(a, int(b[0])))


def _gated_product(g: Editor, op: Operator) -> tuple[Mul, float]:
    """Returns the product of two tensors that the operator is a multiple of, and the multiple."""
    require_float(op)
    core, factor, offset = _peel_scalars(g, op.output, op)
    product = op if core is op.output else float_producer(g, core, Mul)
    if offset or not isinstance(product, Mul) or product.a.data is not None:
        decline("it is not a product of two tensors")
    return product, factor


def _is_scaled_copy(g: Editor, tensor: Tensor, x: Tensor, factor: float) -> bool:
    """Whether both come from FULLY_CONNECTED of one input, and the first is x * factor."""
    mine, theirs = g.producer(tensor), g.producer(x)
    if not (isinstance(mine, FullyConnected) and isinstance(theirs, FullyConnected)):
        return False
    linear = activation_of(mine) is activation_of(theirs) is Activation.NONE
    alike = tensor.shape == x.shape and mine.weights_format is theirs.weights_format
    if not (linear and alike and mine.x is theirs.x):
        return False
    pairs = (
        (g.constant(mine.weights), g.constant(theirs.weights)),
        (bias_of(g, mine), bias_of(g, theirs)),
    )
    return all(a.shape == b.shape and np.allclose(a, b * factor, 1e-6, 0) for a, b in pairs)


def _gelu(g: Editor, op: Operator) -> tuple[Tensor, bool, float]:
    """Returns the x of a multiple of GELU(x), whether it is the tanh form, and the multiple."""
    product, factor = _gated_product(g, op)

    def match_factors(plain: Tensor, gate: Tensor) -> tuple[Tensor, bool, float]:
        curve, height, middle = _peel_scalars(g, gate)
        sigmoid = float_producer(g, curve, Operator)
        if not isinstance(sigmoid, Erf | Tanh):
            decline("neither factor has an Erf or a TANH")
        x, weight, offset = _peel_scalars(g, plain)
        require(not offset and are_close([height], [middle]), "the constants are not GELU's")
        approximate = isinstance(sigmoid, Tanh)
        if approximate or not _is_scaled_copy(g, sigmoid.x, x, _UNDER_ERF[1]):
            wanted = _UNDER_TANH if approximate else _UNDER_ERF
            require(are_close(_polynomial(g, sigmoid.x, x), wanted), "the constants are not GELU's")
        return x, approximate, 2 * factor * weight * height

    return match_commutative(product, match_factors)


@rule("fuse_gelu", Mul, Div, effect=Effect.ROUNDING, use=Use.ALWAYS)
def gelu(op: Binary, g: Editor) -> Tensor:
    """x * (1 + Erf(x / sqrt(2))) / 2 = GELU(x), in any order, and likewise its tanh form"""
    x, approximate, multiple = _gelu(g, op)
    require(are_close([multiple], [1]), "it is a multiple of GELU")
    return activated(g, g.add("GELU", x, approximate=approximate), activation_of(op))


@rule("replace_with_fc_gelu_fc", FullyConnected, effect=Effect.ROUNDING, use=Use.ALWAYS)
def gelu_between_layers(op: FullyConnected, g: Editor) -> Tensor:
    """FC(x * (1 + Erf(y)), w) = FC(GELU(x), 2 * w), where y is x / sqrt(2) or a layer giving it"""
    x, approximate, multiple = _gelu(g, float_producer(g, op.x, Mul))
    require(x.shape == op.x.shape, "a constant adds axes")
    weights = scaled(weights_of(g, op), np.array(multiple))
    return g.rebuilt(op, g.add("GELU", x, approximate=approximate), weights, op.bias)[0]


@rule("fuse_hardswish", Mul, Div, effect=Effect.ROUNDING, use=Use.DEFAULT, for_speed=True)
def hard_swish(op: Binary, g: Editor) -> Tensor:
    """x * RELU6(x + 3) / 6 = HARD_SWISH(x), however the ramp is scaled and clamped"""
    product, factor = _gated_product(g, op)

    def match_factors(plain: Tensor, gate: Tensor) -> Tensor:
        ramp, height, lift = _peel_scalars(g, gate)
        line, low, high = g.match_producer(ramp, Operator), -inf, inf
        for _ in range(2):
            if isinstance(line, Rectifier | Minimum | Maximum):
                ramp, least, most = _clamp(line)
                line, low, high = g.match_producer(ramp, Operator), max(low, least), min(high, most)
        least, most = real_bounds(activation_of(line))
        low, high = max(low, least), min(high, most)
        require(low == 0 < high < inf, "neither factor is a ramp")
        x, weight, offset = _peel_scalars(g, plain)
        found = [*_polynomial_of(g, line, x), factor * weight * height * high, lift, offset]
        require(
            are_close(found, [high / 2, high / 6, 1, 0, 0]), "the constants are not HARD_SWISH's"
        )
        return x

    return activated(
        g, g.add("HARD_SWISH", match_commutative(product, match_factors)), activation_of(op)
    )


_TWICE_NEGATIVE_PART = Op(Sub, Var("x"), Op(Abs, Var("x")))
_PRELU = Op(
    Add,
    Op(Relu, Var("x")),
    times_constant(_TWICE_NEGATIVE_PART | times_constant(_TWICE_NEGATIVE_PART, "inner"), "outer"),
    commutative=True,
)


@rule("fuse_prelu", Add, effect=Effect.ROUNDING, use=Use.DEFAULT)
def prelu(op: Add, g: Editor) -> Tensor:
    """RELU(x) + (x - ABS(x)) * alpha / 2 = PRELU(x, alpha)"""
    found = match(g, _PRELU, op)
    _, slope = scaling(g, found.operators["outer"])
    if "inner" in found:
        slope = scaled(slope, scaling(g, found.operators["inner"])[1])
    require(found["x"].rank <= _PRELU_RANK, "it has too many axes")
    y = g.add("PRELU", found["x"], scaled(slope, np.array(2)))
    return activated(g, y, op.fused_activation_function)
