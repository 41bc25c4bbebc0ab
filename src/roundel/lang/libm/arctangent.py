"""Computes atan2 by octant reduction and a Taylor series, to within a part in a million."""

from math import pi, tan

from roundel.lang import I32, Value, select
from roundel.lang.libm.exponential import polynomial
from roundel.lang.libm.float_bits import times_sign_of

#: atan(t) / t in powers of t², as far as float32 can tell for t up to tan(π / 8).
_SERIES = [(-1) ** n / (2 * n + 1) for n in range(8)]


def _within_an_octant(slope: Value) -> Value:
    """Returns the arctangent of a number from 0 to 1."""
    is_steep = slope > tan(pi / 8)
    t = select(is_steep, (slope - 1) / (slope + 1), slope)
    angle = polynomial(t * t, _SERIES) * t
    return select(is_steep, angle + pi / 4, angle)


def atan2(y: Value, x: Value) -> Value:
    y, x = y.broadcast_with(x)
    rise, run = y.math("fabs"), x.math("fabs")
    is_upright = rise > run
    slope = select(is_upright, run, rise) / select(is_upright, rise, run)
    # Two zeros lie along an axis, and two infinities on a diagonal.
    angle = _within_an_octant(select(rise.equals(run), (rise > 0).to(slope.type.scalar), slope))
    angle = select(is_upright, pi / 2 - angle, angle)
    return times_sign_of(select(x.bitcast(I32) < 0, pi - angle, angle), y)
