"""Checks of the keywords and numbers that users pass, so that all refusals read alike."""

import sys
from collections.abc import Iterable
from numbers import Integral, Real

from roundel.errors import OptionError, nearest_hint


def one_of(what: str, given: object, known: Iterable[str]) -> str:
    """The known keyword that was typed, in any letter case and with `-` for `_` or the reverse."""
    choices = {_folded(choice): str(choice) for choice in known}
    if (word := _folded(given)) not in choices:
        raise OptionError(
            f"{what} is {given!r:.60}, which is none of {', '.join(choices.values())}",
            remedy=nearest_hint(word, choices.values()),
        )
    return choices[word]


def _folded(word: object) -> str:
    return str(word).strip().lower().replace("-", "_")


def whole_number(what: str, given: object, least: int, most: int | None = None) -> int:
    if isinstance(given, Integral) and least <= int(given) and (most is None or given <= most):
        return int(given)
    end = "up" if most is None else f"to {most}"
    raise OptionError(f"{what} is {given!r:.40}, but must be a whole number from {least} {end}")


def real_number(
    what: str, given: object, least: float, most: float | None = None, *, below: bool = False
) -> float:
    """A finite one. With `below`, it may not be `most` itself."""
    limit = sys.float_info.max if most is None else most
    # A NumPy float32 would compare in its own type, where the greatest float is infinity.
    number = given if isinstance(given, int) else float(given) if isinstance(given, Real) else None
    if number is not None and least <= number <= limit and not (below and number == limit):
        return float(number)
    end = "up" if most is None else f"to below {most:g}" if below else f"to {most:g}"
    raise OptionError(f"{what} is {given!r:.40}, but must be a number from {least:g} {end}")


def truth(what: str, given: object) -> bool:
    """Refuses text, since "no" would count as true."""
    if given not in (False, True):
        raise OptionError(f"{what} is {given!r:.40}, but must be True or False")
    return bool(given)
