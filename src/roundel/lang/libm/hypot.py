"""Computes sqrt(x² + y²), scaling by a power of two so that the squares cannot overflow."""

from math import inf

from roundel.lang import Value, maximum, select


def hypot(x: Value, y: Value) -> Value:
    a, b = x.math("fabs"), y.math("fabs")
    # A power of two brings the parts to where their squares neither overflow nor vanish.
    larger = maximum(a, b)
    one = a.builder.constant(a.type, 1.0)
    factor = select(larger > 2.0**60, 2.0**-70, select(larger < 2.0**-50, 2.0**100, one))
    near_a, near_b = a * factor, b * factor
    length = near_a.muladd(near_a, near_b * near_b).math("sqrt") / factor
    return select(a.equals(inf) | b.equals(inf), inf, length)
