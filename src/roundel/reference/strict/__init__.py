"""The meaning of float operators in a strict graph, where it must be the same bits everywhere.

`ops.core.strictness` says which graphs are strict. Each step here is one correctly rounded float32
operation, sums have a fixed order, and functions such as exp are the polynomials of `lang.libm`.
An operator that is not registered needs nothing special: its ordinary meaning is exact already.
"""

from roundel.reference.strict import attention, elementwise, products, recurrent, reductions, signal
from roundel.reference.strict.registry import has_fixed_order, strict_meaning

__all__ = [
    "attention",
    "elementwise",
    "has_fixed_order",
    "products",
    "recurrent",
    "reductions",
    "signal",
    "strict_meaning",
]
