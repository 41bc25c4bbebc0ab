"""Recognizes float arithmetic with one constant as an affine step: x * scale + shift."""

from collections.abc import Iterable
from math import isclose
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.math.division import Div
from roundel.ops.math.elementwise import Add, Binary, Mul, Sub
from roundel.ops.math.logic import Pairwise
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import scalar

#: Exporters write constants such as 1/6 and the root of 2 to as few as five digits.
_DIGITS_TOLERANCE = 3e-5
#: A shared constant of up to this many elements may be copied for one of its consumers.
_WORTH_COPYING = 4096
#: The operators that `affine_step` takes.
AFFINE = (Mul, Div, Add, Sub)


def require_float(op: Operator) -> None:
    require(op.output.dtype is DType.FLOAT32, "it is not float32")


def with_scalar(op: Binary | Pairwise) -> tuple[Tensor, float]:
    """Returns the other operand of a commutative operator, and its scalar constant."""
    for x, other in ((op.a, op.b), (op.b, op.a)):
        if (value := scalar(other)) is not None:
            return x, value
    decline("neither operand is a single constant")


def are_close(values: Iterable[float], wanted: Iterable[float]) -> bool:
    actual, expected = list(values), list(wanted)
    return len(actual) == len(expected) and all(
        isclose(a, b, rel_tol=_DIGITS_TOLERANCE) for a, b in zip(actual, expected, strict=True)
    )


def rewritable_constant(g: Editor, tensor: Tensor) -> Array:
    """Returns a constant that one consumer may change without making the model much larger."""
    value = g.constant(tensor)
    require(g.has_one_use(tensor) or value.size <= _WORTH_COPYING, f"{tensor.name!r} is shared")
    return value


def per_channel(values: Array, x: Tensor, axis: int = -1) -> Array:
    """Returns a constant as a vector with an entry per channel of x, or a single entry."""
    require(values.ndim <= x.rank, "the constant adds axes")
    shape = (1,) * (x.rank - values.ndim) + values.shape
    fits = values.size == 1 or values.size == shape[axis] == x.shape[axis]
    require(fits, "the constant is not one value for each channel")
    return values.reshape(-1)


class AffineStep(NamedTuple):
    """x * scale + shift. None stands for a scale of 1 or a shift of 0."""

    x: Tensor
    scale: Array | None = None
    shift: Array | None = None


def affine_step(g: Editor, op: Operator) -> AffineStep:
    """Returns what an operator with one constant does to its other operand, before activation."""
    if not isinstance(op, AFFINE) or (op.a.data is None) == (op.b.data is None):
        decline("it is not arithmetic with one constant")
    x, other = (op.a, op.b) if op.a.data is None else (op.b, op.a)
    value = g.constant(other)
    require(x.shape == op.output.shape, "the constant enlarges the result")
    if isinstance(op, Mul):
        return AffineStep(x, scale=value)
    if isinstance(op, Add):
        return AffineStep(x, shift=value)
    if isinstance(op, Sub):
        if x is op.a:
            return AffineStep(x, shift=-value)
        return AffineStep(x, scale=np.array(-1, np.float32), shift=value)
    require(x is op.a and value.all(), "the divisor is not a constant other than zero")
    return AffineStep(x, scale=1 / value.astype(np.float64))


def scaling(g: Editor, op: Operator) -> tuple[Tensor, Array]:
    """Returns the x and s of x * s or x / (1 / s), and declines any other operator."""
    x, scale, shift = affine_step(g, op)
    if scale is None or shift is not None:
        decline("it does not just scale")
    return x, scale


def shifting(g: Editor, op: Operator) -> tuple[Tensor, Array]:
    """Returns the x and t of x + t or x - (-t), and declines any other operator."""
    x, scale, shift = affine_step(g, op)
    if shift is None or scale is not None:
        decline("it does not just shift")
    return x, shift
