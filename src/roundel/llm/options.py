"""Checks of the numbers that users pass."""

from numbers import Integral, Real

from roundel.errors import OptionError


def whole_number(name: str, given: object, least: int) -> int:
    if not isinstance(given, Integral) or int(given) < least:
        raise OptionError(f"{name} is {given!r:.40}, but must be a whole number from {least} up")
    return int(given)


def real_number(name: str, given: object, most: float) -> float:
    if not isinstance(given, Real) or given < 0 or not given <= most:
        raise OptionError(f"{name} is {given!r:.40}, but must be a number from 0 to {most:g}")
    return float(given)
