"""Validates the keywords and numbers that users pass, so that all such errors read alike."""

import sys
from collections.abc import Iterable
from numbers import Integral, Real

from roundel.errors import OptionError, nearest_hint


def one_of(what: str, value: object, known: Iterable[str]) -> str:
    """Returns the known keyword that `value` spells, ignoring case and `-` versus `_`."""
    choices = {_normalize(choice): str(choice) for choice in known}
    if (word := _normalize(value)) not in choices:
        raise OptionError(
            f"{what} is {value!r:.60}, which is none of {', '.join(choices.values())}",
            remedy=nearest_hint(word, choices.values()),
        )
    return choices[word]


def _normalize(word: object) -> str:
    return str(word).strip().lower().replace("-", "_")


def whole_number(what: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and least <= int(value) and (most is None or value <= most):
        return int(value)
    end = "up" if most is None else f"to {most}"
    raise OptionError(f"{what} is {value!r:.40}, but must be a whole number from {least} {end}")


def real_number(
    what: str, value: object, least: float, most: float | None = None, *, below: bool = False
) -> float:
    """Returns a finite number within the bounds. With `below`, `most` itself is excluded."""
    limit = sys.float_info.max if most is None else most
    # A NumPy float32 would compare in its own type, where the greatest float is infinity.
    number = value if isinstance(value, int) else float(value) if isinstance(value, Real) else None
    if number is not None and least <= number <= limit and not (below and number == limit):
        return float(number)
    end = "up" if most is None else f"to below {most:g}" if below else f"to {most:g}"
    raise OptionError(f"{what} is {value!r:.40}, but must be a number from {least:g} {end}")


def boolean(what: str, value: object) -> bool:
    """Returns a checked bool. Text is refused, since "no" would count as true."""
    if value not in (False, True):
        raise OptionError(f"{what} is {value!r:.40}, but must be True or False")
    return bool(value)


def unknown_signature(key: str, known: Iterable[str]) -> OptionError:
    keys = ", ".join(map(repr, known))
    return OptionError(f"the model has no signature {key!r}", remedy=keys and f"choose from {keys}")
