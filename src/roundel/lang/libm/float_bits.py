"""Rounds floats and reads their signs by bit tricks, which are cheaper than arithmetic."""

from roundel.lang import F32, I32, Value

#: Adding this rounds a float below 2**22 to a whole number, which is left in its low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SIGN_BIT = -(2**31)


def rounded_integer(shifted: Value) -> Value:
    """Returns the int32 that a float was rounded to when ROUNDER was added."""
    return shifted.bitcast(I32) - _ROUNDER_BITS


def magnitude_bits(x: Value) -> Value:
    """Returns int32 that sort as the magnitudes do, with NaN above them all."""
    return x.bitcast(I32) & ~_SIGN_BIT


def times_sign_of(x: Value, signed: Value) -> Value:
    return (x.bitcast(I32) ^ (signed.bitcast(I32) & _SIGN_BIT)).bitcast(F32)


def is_odd(whole: Value) -> Value:
    """Returns whether a float that holds an integer holds an odd one."""
    half = whole * 0.5
    return half > half.math("floor")
