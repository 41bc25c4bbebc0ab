"""Decides between cases on symbolic dimensions, by an assumption or by exact arithmetic.

An assumption, such as that a slice is not clamped, gives a simple expression, and inputs that break
it get a variant of the program. Breaking an assumption about data would send the run back to
Python, so sizes and numbers that depend on data get the exact expression in `min` and `max`.
"""

from collections.abc import Callable
from typing import TypeAlias

from roundel.ir import Dim
from roundel.ir.dims import always_at_most, free_symbols, is_negative, maximum, minimum
from roundel.ir.guards import assume_at_most, is_bound_in_run

#: Says whether the caller may rely on a <= b.
AtMost: TypeAlias = Callable[[Dim, Dim], bool]


def is_read_from_data(dim: Dim) -> bool:
    """Whether the dimension depends on an element of a tensor. Only those may be negative."""
    return any(symbol.low < 0 for symbol in free_symbols([dim]))


def usually_at_most(a: Dim, b: Dim) -> bool:
    """Returns whether the caller may rely on a <= b, which is assumed only of the inputs' sizes."""
    depends_on_data = is_read_from_data(b - a) or is_bound_in_run(b - a)
    return always_at_most(a, b) if depends_on_data else assume_at_most(a, b)


def if_negative(test: Dim, then: Dim, otherwise: Dim, at_most: AtMost = usually_at_most) -> Dim:
    if always_at_most(test, 0) and at_most(test, -1):
        return then
    if not always_at_most(test, 0) and at_most(0, test):
        return otherwise
    return otherwise + (then - otherwise) * is_negative(test)


def clamped(dim: Dim, low: Dim, high: Dim, at_most: AtMost = usually_at_most) -> Dim:
    """Limits a dimension to a range that is not empty."""
    if always_at_most(high, dim):
        return high
    limited = dim if at_most(dim, high) else minimum(dim, high)
    return limited if at_most(low, dim) else maximum(limited, low)
