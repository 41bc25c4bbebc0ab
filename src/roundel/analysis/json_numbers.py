"""Makes numbers fit for JSON, which has no infinity or NaN."""

from math import isfinite


def finite(value: object) -> object:
    """Returns the value with None in place of each number that is not finite."""
    if isinstance(value, tuple | list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value
