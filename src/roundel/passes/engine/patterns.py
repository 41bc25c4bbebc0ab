"""Describes, as dataflow patterns, the ways in which exporters decompose norms and softmax.

The patterns give only the structure. `rules/normalizations.py` checks axes and constants before
it fuses a match, and the quantizer's `mixed_precision/patterns.py` widens parts of one.
"""

from roundel.ops.math.division import Div, Pow
from roundel.ops.math.elementwise import Add, Mul, SquaredDifference, Sub
from roundel.ops.math.logic import Maximum
from roundel.ops.math.reduction import Mean, ReduceMax
from roundel.ops.math.unary import Exp, Neg, Rsqrt, Sqrt, Square
from roundel.ops.tensor.reshape import Reshaping
from roundel.passes.engine.matcher import Const, Op, Pattern, Var

_X = Var("x")


def _square(base: Var) -> Pattern:
    return (
        Op(Square, base, name="square")
        | Op(Mul, base, Var(base.name), name="square")
        | Op(Pow, base, Const(value=2), name="square")
    )


def _root(radicand: Pattern) -> Pattern:
    return Op(Sqrt, radicand) | Op(Pow, radicand, Const(value=0.5))


def _inverse_root(radicand: Pattern, name: str = "inverse_root", shared: bool = False) -> Pattern:
    return (
        Op(Rsqrt, radicand, name=name, shared=shared)
        | Op(Div, Const(value=1), _root(radicand), name=name, shared=shared)
        | Op(Pow, radicand, Const(value=-0.5), name=name, shared=shared)
    )


def _over_root(dividend: Pattern, radicand: Pattern) -> Pattern:
    product = Op(Mul, dividend, _inverse_root(radicand), commutative=True)
    return product | Op(Div, dividend, _root(radicand))


def _plus_optional_epsilon(term: Pattern) -> Pattern:
    return Op(Add, term, Const("epsilon"), name="plus_epsilon", commutative=True) | term


def times_constant(term: Pattern, name: str) -> Pattern:
    """Matches term * c or term / c. `affine.scaling` gives the factor of the captured operator."""
    return Op(Mul, term, Const(), name=name, commutative=True) | Op(Div, term, Const(), name=name)


_MEAN = Op(Mean, _X, name="mean", shared=True)
_DEVIATIONS = Op(Sub, _X, _MEAN, name="deviations", shared=True)
# The variance may compute the mean and the deviations a second time.
_SECOND_MEAN = Op(Mean, _X, name="second_mean", shared=True)
_VARIANCE = Op(
    Mean,
    _square(Op(Sub, _X, _SECOND_MEAN, name="second_deviations", shared=True))
    | Op(SquaredDifference, _X, _SECOND_MEAN, name="square"),
    name="variance",
)
_VARIANCE_PLUS_EPSILON = _plus_optional_epsilon(_VARIANCE)

SQUARE = _square(_X)

#: (x - mean) / sqrt(variance + epsilon): a layer norm or an instance norm, by its axes.
STANDARDIZATION = _over_root(_DEVIATIONS, _VARIANCE_PLUS_EPSILON)

#: (x - mean) / (sqrt(variance) + epsilon)
STANDARDIZATION_WITH_OUTER_EPSILON = Op(Div, _DEVIATIONS, _plus_optional_epsilon(_root(_VARIANCE)))

_FACTOR = Op(
    Mul,
    _inverse_root(_VARIANCE_PLUS_EPSILON),
    Var("gamma"),
    name="factor",
    commutative=True,
    shared=True,
) | _inverse_root(_VARIANCE_PLUS_EPSILON, name="factor", shared=True)

#: TensorFlow's (beta - mean * factor) + x * factor, for factor = gamma / sqrt(variance + epsilon).
STANDARDIZATION_AS_BATCH_NORM = Op(
    Add,
    Op(Sub, Var("beta"), Op(Mul, _MEAN, _FACTOR, commutative=True)),
    Op(Mul, _X, Var("factor"), commutative=True),
    commutative=True,
)


def _reshaped(term: Pattern, name: str) -> Pattern:
    return Op(Reshaping, term, name=name, shared=True) | term


_FLAT_VARIANCE = Op(Mean, Op(SquaredDifference, _X, _reshaped(_MEAN, "kept_mean")), name="variance")
_FLAT_FACTOR = _inverse_root(_plus_optional_epsilon(_FLAT_VARIANCE), name="factor", shared=True)
_FLAT_SHIFT = Op(
    Sub, Const(value=0), Op(Mul, Var("factor"), Var("mean"), commutative=True), name="shift"
)

#: litert-torch's layer norm, x * factor + (0 - factor * mean), whose statistics are flat vectors.
STANDARDIZATION_BY_FLAT_STATISTICS = Op(
    Add,
    Op(Mul, _X, _reshaped(_FLAT_FACTOR, "kept_factor"), commutative=True),
    _reshaped(_FLAT_SHIFT, "kept_shift"),
    commutative=True,
)

_GROUP_FACTOR = Op(
    Mul,
    _inverse_root(_VARIANCE_PLUS_EPSILON),
    Const("gamma"),
    name="factor",
    commutative=True,
    shared=True,
)
_NEGATED_MEAN = Op(Mul, _MEAN, Const(value=-1), commutative=True) | Op(Neg, _MEAN)
_GROUP_SHIFT = Op(
    Add,
    Op(Mul, _NEGATED_MEAN, Var("factor"), commutative=True),
    Const("beta"),
    name="shift",
    commutative=True,
)

#: PyTorch's group norm, image * factor + (-mean * factor + beta). Its x is the image in groups.
GROUP_NORM = Op(
    Add,
    Op(Mul, Var("image"), Op(Reshaping, _GROUP_FACTOR, name="kept_factor"), commutative=True),
    Op(Reshaping, _GROUP_SHIFT, name="kept_shift"),
    commutative=True,
)

#: x / sqrt(MEAN(x * x) + epsilon)
RMS_NORM = _over_root(_X, _plus_optional_epsilon(Op(Mean, SQUARE, name="mean")))

_SUM_OF_SQUARES = Op("SUM", SQUARE, name="sum")

#: x / MAXIMUM(sqrt(SUM(x * x)), least_norm), or with the MAXIMUM under the root.
L2_NORM = Op(
    Div, _X, Op(Maximum, _root(_SUM_OF_SQUARES), Const("least_norm"), commutative=True)
) | _over_root(_X, Op(Maximum, _SUM_OF_SQUARES, Const("least_sum"), commutative=True))

_SHIFTED = Op(Sub, _X, Op(ReduceMax, _X, name="maximum"), name="shifted")

#: e / SUM(e), where e = EXP((x - REDUCE_MAX(x)) * beta)
SOFTMAX = Op(
    Div,
    Op(Exp, _SHIFTED | times_constant(_SHIFTED, "scaling"), name="exp", shared=True),
    Op("SUM", Var("exp"), name="sum"),
)
