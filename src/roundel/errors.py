"""Defines the errors that Roundel raises about a model, its data or an option."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LONGEST_WORD = 500


class RoundelError(Exception):
    """The base error. Its message gives the location, the problem and, if known, the remedy."""

    def __init__(self, problem: str, *, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy
        self.places: list[str] = []

    def __str__(self) -> str:
        text = ": ".join([*self.places, self.problem])
        text = f"{text}; {self.remedy}" if self.remedy else text
        # A name from a damaged file can have any length.
        return " ".join(shortened(word, _LONGEST_WORD) for word in text.split(" "))


class FileError(RoundelError):
    """A file cannot be read or written, or does not hold what it should."""


class ModelError(RoundelError):
    """A model breaks the rules of its format or of one of its operators."""


class BrokenModelError(ModelError):
    """A run's fault that the data did not cause: a damaged constant, or a user's operator."""


class UnsupportedError(RoundelError):
    """A model may well be valid, but needs something that Roundel does not have."""


class InputError(RoundelError):
    """The data given to a run does not suit the model."""


class OptionError(RoundelError):
    """An argument has a value that Roundel cannot honour."""


class VerificationError(RoundelError):
    """A pass changed a model's results, or exported C does not give them."""


class DivergenceError(RoundelError):
    """Training produced a loss or weights that are NaN or infinite."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefixes any RoundelError raised in the block with the file or node it is about."""
    try:
        yield
    except RoundelError as error:
        if error.places[:1] != [str(place)]:
            error.places.insert(0, str(place))
        raise


def nearest_hint(name: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" remedy for an unknown name, or "" if no known name is close."""
    from difflib import get_close_matches

    spellings = {other.casefold(): other for other in known}
    close = get_close_matches(name[:200].casefold(), spellings, n=1)
    return f"did you mean {spellings[close[0]]!r}?" if close else ""


def shortened(text: str, most: int) -> str:
    """Cuts out the middle of a long text, since layer names may differ at either end."""
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"
