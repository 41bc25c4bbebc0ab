"""What the bits of a float32 give more cheaply than arithmetic does."""

from roundel.lang import F32, I32, Value

#: Adding this rounds a float below 2**22 to a whole number, which is left in its low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SIGN_BIT = -(2**31)


def rounded_integer(shifted: Value) -> Value:
    """The int32 that a float was rounded to when ROUNDER was added."""
    return shifted.bitcast(I32) - _ROUNDER_BITS


def magnitude_bits(x: Value) -> Value:
    """As int32 these are in the order of the magnitudes, and NaN is beyond them all."""
    return x.bitcast(I32) & ~_SIGN_BIT


def times_sign_of(x: Value, signed: Value) -> Value:
    return (x.bitcast(I32) ^ (signed.bitcast(I32) & _SIGN_BIT)).bitcast(F32)


def is_odd(whole: Value) -> Value:
    """Whether a float that holds a whole number holds an odd one."""
    half = whole * 0.5
    return half > half.math("floor")
