"""Defines float operators in a strict graph, where results must be the same bits everywhere.

`ops.core.strictness` says which graphs are strict. Each step here is one correctly rounded float32
operation, sums have a fixed order, and functions such as exp are the polynomials of `lang.libm`.
A declaration gives its strict meaning as `evaluate_strict`. The families whose sums need an order
are registered here instead, since they share the code in `arithmetic`. An operator with neither
needs nothing special: its ordinary meaning is exact already.
"""

from roundel.reference.strict import attention, products, recurrent, reductions, signal
from roundel.reference.strict.registry import has_fixed_order, strict_meaning

__all__ = [
    "attention",
    "has_fixed_order",
    "products",
    "recurrent",
    "reductions",
    "signal",
    "strict_meaning",
]
