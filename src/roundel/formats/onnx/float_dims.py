"""Follows shape arithmetic through floats, as in `int(width * 0.5)` or `ceil(length / 4)`.

A float that is computed from dimensions is kept as an exact fraction, so that the integer it is
cast to is a symbolic dimension again. Only steps that cannot round past an integer are followed,
which holds for sizes below 2**24.
"""

from fractions import Fraction
from math import isfinite
from typing import NamedTuple

from roundel.formats.onnx.values import producer_of, symbolic_elements
from roundel.ir import Dim, DType
from roundel.ir.dims import ceil_div, maximum, minimum
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.shape_values import MAX_SHAPE_ELEMENTS, is_nonnegative
from roundel.ops.core.value import Value

#: A constant with a longer mantissa, such as 0.1, makes products that are rounded.
_MAX_DENOMINATOR = 256
_MAX_STEPS = 8


class _Ratio(NamedTuple):
    numerator: Dim
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it without rounding, as the denominator is a power of two."""
        return self.denominator.bit_count() == 1


def truncated_dims(x: Value) -> list[Dim] | None:
    """Returns the dimensions that a float scalar or vector is cast to, if they can be told."""
    if x.array is not None or x.rank > 1 or (ratios := _ratios(x, _MAX_STEPS)) is None:
        return None
    return [
        n // d if d == 1 or is_nonnegative(n) else maximum(n, 0) // d - -minimum(n, 0) // d
        for n, d in ratios
    ]


def _ratios(x: Value, steps: int) -> list[_Ratio] | None:
    size = x.size
    if not isinstance(size, int) or not 0 < size <= MAX_SHAPE_ELEMENTS or x.rank > 1:
        return None
    if x.dtype in INDEX_TYPES:
        return _complete([None if dim is None else _Ratio(dim) for dim in symbolic_elements(x)])
    if x.dtype is not DType.FLOAT32 or not steps:
        return None
    if x.array is not None:
        return _complete([_constant(float(number)) for number in x.array.flat])
    node = producer_of(x)
    if node is None or node.kind not in _FOLLOWED:
        return None
    columns = []
    for tensor in node.operands[: _FOLLOWED[node.kind]]:
        if (ratios := _ratios(Value(x.builder, tensor), steps - 1)) is None:
            return None
        columns.append(ratios * (size // len(ratios)))
    return _complete([_applied(node.kind, *operands) for operands in zip(*columns, strict=True)])


def _complete(ratios: list[_Ratio | None]) -> list[_Ratio] | None:
    return None if None in ratios else [ratio for ratio in ratios if ratio]


def _constant(number: float) -> _Ratio | None:
    if not isfinite(number) or abs(number) >= 2**24:
        return None
    fraction = Fraction(number)
    is_short = fraction.denominator <= _MAX_DENOMINATOR
    return _Ratio(fraction.numerator, fraction.denominator) if is_short else None


#: The operators that `_applied` knows, and how many of their inputs hold numbers.
_FOLLOWED = dict.fromkeys(("CAST", "RESHAPE", "SQUEEZE", "FLOOR", "CEIL"), 1) | dict.fromkeys(
    ("ADD", "SUB", "MUL", "DIV"), 2
)


def _applied(kind: str, a: _Ratio, b: _Ratio | None = None) -> _Ratio | None:
    if b is None:
        if kind == "FLOOR":
            return _Ratio(a.numerator // a.denominator)
        return _Ratio(ceil_div(a.numerator, a.denominator)) if kind == "CEIL" else a
    if kind in ("ADD", "SUB"):
        # A rounded quotient stays between the same integers when an integer is added.
        if not (a.is_exact and b.is_exact) and 1 not in (a.denominator, b.denominator):
            return None
        second = b.numerator * a.denominator * (1 if kind == "ADD" else -1)
        return _Ratio(a.numerator * b.denominator + second, a.denominator * b.denominator)
    if not (a.is_exact and b.is_exact):
        return None
    if kind == "MUL":
        is_scaling = isinstance(a.numerator, int) or isinstance(b.numerator, int)
        product = _Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
        return product if is_scaling else None
    if not isinstance(b.numerator, int) or b.numerator <= 0:
        return None
    return _Ratio(a.numerator * b.denominator, a.denominator * b.numerator)
