"""Recognizes small pieces of float arithmetic, in any of the ways that exporters spell them."""

from collections.abc import Callable, Iterable
from math import isclose
from typing import NamedTuple, TypeVar

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.math.division import Div, Pow
from roundel.ops.math.elementwise import Add, Binary, Mul, Sub
from roundel.ops.math.logic import Pairwise
from roundel.ops.math.reduction import Reduction
from roundel.ops.math.unary import Rsqrt, Sqrt, Square
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.rewrite_builder import DeclinedError

_Kind = TypeVar("_Kind", bound=Operator)
_Found = TypeVar("_Found")

#: Exporters write constants such as 1/6 and the root of 2 to as few as five digits.
_DIGITS_TOLERANCE = 3e-5
#: A shared constant of up to this many elements may be copied for one of its readers.
_WORTH_COPYING = 4096
#: The operators that `affine_step` takes.
AFFINE = (Mul, Div, Add, Sub)


def activation_of(op: Operator) -> Activation:
    return op.fused_activation_function if isinstance(op, Activated) else Activation.NONE


def require_float(op: Operator) -> None:
    require(op.output.dtype is DType.FLOAT32, "it is not float32")


def inner(g: Editor, tensor: Tensor, kind: type[_Kind], *, private: bool = True) -> _Kind:
    """The producer of a tensor within a pattern: float32, and with no fused activation."""
    op = g.match_producer(tensor, kind, private=private)
    require(tensor.dtype is DType.FLOAT32, "it is not float32")
    require(activation_of(op) is Activation.NONE, "an activation comes between")
    return op


def match_commutative(op: Binary | Pairwise, match: Callable[[Tensor, Tensor], _Found]) -> _Found:
    """Matches the operands of a commutative operator in one order, or else in the other."""
    try:
        return match(op.a, op.b)
    except DeclinedError:
        return match(op.b, op.a)


def first_match(*matches: Callable[[], _Found]) -> _Found:
    for match in matches[:-1]:
        try:
            return match()
        except DeclinedError:
            continue
    return matches[-1]()


def scalar(tensor: Tensor) -> float | None:
    """The value of a float32 constant of one element."""
    if tensor.dtype is not DType.FLOAT32 or tensor.size != 1 or tensor.value is None:
        return None
    return float(tensor.value.item())


def with_scalar(op: Binary | Pairwise) -> tuple[Tensor, float]:
    """The operands of a commutative operator, of which one is a single constant."""
    for x, other in ((op.a, op.b), (op.b, op.a)):
        if (value := scalar(other)) is not None:
            return x, value
    decline("neither operand is a single constant")


def are_near(values: Iterable[float], wanted: Iterable[float]) -> bool:
    given, expected = list(values), list(wanted)
    return len(given) == len(expected) and all(
        isclose(a, b, rel_tol=_DIGITS_TOLERANCE) for a, b in zip(given, expected, strict=True)
    )


def own_constant(g: Editor, tensor: Tensor) -> Array:
    """A constant that one reader may change without making the model much larger."""
    value = g.constant(tensor)
    require(g.has_one_use(tensor) or value.size <= _WORTH_COPYING, f"{tensor.name!r} is shared")
    return value


def along(values: Array, x: Tensor, axis: int = -1) -> Array:
    """A constant that broadcasts to x, as a vector. Declines if it varies along another axis."""
    require(values.ndim <= x.rank, "the constant adds axes")
    lengths = (1,) * (x.rank - values.ndim) + values.shape
    fits = values.size == 1 or values.size == lengths[axis] == x.shape[axis]
    require(fits, "the constant is not one value for each channel")
    return values.reshape(-1)


class Step(NamedTuple):
    """x * scale + shift. None stands for what would change nothing."""

    x: Tensor
    scale: Array | None = None
    shift: Array | None = None


def affine_step(g: Editor, op: Operator) -> Step:
    """What arithmetic with one constant does to its other operand, before any activation."""
    if not isinstance(op, AFFINE) or (op.a.data is None) == (op.b.data is None):
        decline("it is not arithmetic with one constant")
    x, other = (op.a, op.b) if op.a.data is None else (op.b, op.a)
    value = g.constant(other)
    require(x.shape == op.output.shape, "the constant enlarges the result")
    if isinstance(op, Mul):
        return Step(x, scale=value)
    if isinstance(op, Add):
        return Step(x, shift=value)
    if isinstance(op, Sub):
        return Step(x, shift=-value) if x is op.a else Step(x, np.array(-1, np.float32), value)
    require(x is op.a and value.all(), "the divisor is not a constant other than zero")
    return Step(x, scale=1 / value.astype(np.float64))


def scaling(g: Editor, op: Operator) -> tuple[Tensor, Array]:
    x, scale, shift = affine_step(g, op)
    if scale is None or shift is not None:
        decline("it does not just scale")
    return x, scale


def shifting(g: Editor, op: Operator) -> tuple[Tensor, Array]:
    x, scale, shift = affine_step(g, op)
    if shift is None or scale is not None:
        decline("it does not just shift")
    return x, shift


def squared(g: Editor, op: Operator) -> Tensor:
    """What the operator is the square of, before any activation."""
    if isinstance(op, Square):
        return op.x
    if (isinstance(op, Mul) and op.a is op.b) or (isinstance(op, Pow) and scalar(op.b) == 2):
        require(op.a.shape == op.output.shape, "the exponent adds axes")
        return op.a
    decline("it is not a square")


def root_of(g: Editor, tensor: Tensor) -> Tensor:
    """What the tensor is the square root of."""
    op = inner(g, tensor, Operator)
    if isinstance(op, Pow) and scalar(op.b) == 0.5:
        return op.a
    return inner(g, tensor, Sqrt).x


def inverse_root_of(g: Editor, tensor: Tensor, *, private: bool = True) -> Tensor:
    op = inner(g, tensor, Operator, private=private)
    if isinstance(op, Div) and scalar(op.a) == 1:
        return root_of(g, op.b)
    if isinstance(op, Pow) and scalar(op.b) == -0.5:
        return op.a
    return inner(g, tensor, Rsqrt, private=private).x


def over_root(g: Editor, op: Mul | Div) -> tuple[Tensor, Tensor]:
    """The x and y of x / sqrt(y)."""
    if isinstance(op, Div):
        return op.a, root_of(g, op.b)
    return match_commutative(op, lambda x, factor: (x, inverse_root_of(g, factor)))


def reduction(g: Editor, tensor: Tensor, name: str, *, private: bool = True) -> Reduction:
    """The named reduction, if it has constant axes and keeps them."""
    op = inner(g, tensor, Reduction, private=private)
    require(op.name == name, f"the reduction is not {name}")
    require(op.keep_dims and op.axes.value is not None, "the reduction does not keep known axes")
    return op


def require_last_axis(op: Reduction) -> None:
    require(set(op.reduced_axes) == {op.x.rank - 1}, "it does not reduce just the last axis")
