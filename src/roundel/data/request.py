"""Where the data is, and how to read it."""

import re
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import NamedTuple, TypeAlias

from roundel.errors import OptionError
from roundel.options import one_of, whole_number

FORMATS = ("arrays", "hdf5", "list", "directory", "images")
_SIZE = re.compile(r"([1-9][0-9]{0,3})(?:\s*[x×,]\s*([1-9][0-9]{0,3}))?")
_ONE_SPELLINGS = {"h5": "hdf5", "filelist": "list", "dir": "directory"}

#: "stretch", "crop", the length of the shorter side, or a height and a width.
Resize: TypeAlias = str | tuple[int, ...]


class Random(NamedTuple):
    samples: int
    seed: int


class Data:
    """A source of samples, with the options for reading it.

    `mean` and `deviation`, one number or one for each channel, make each value x into
    (x - mean) / deviation. `resize` fits images to the model by "stretch" or by "crop", or is the
    size that they get before their middle is cut out. If it is given, arrays of uint8 pixels count
    as images too. `format` is found from the content unless it is given. `limit` keeps the first
    samples only.
    """

    def __init__(
        self,
        source: object,
        *,
        format: str | None = None,
        mean: float | Sequence[float] | None = None,
        deviation: float | Sequence[float] | None = None,
        resize: str | int | tuple[int, int] | None = None,
        limit: int | None = None,
    ) -> None:
        self.source = source
        self.format = None if format is None else _format(format)
        self.is_scaled = mean is not None or deviation is not None
        self.mean = _numbers("mean", 0 if mean is None else mean)
        self.deviation = _numbers("deviation", 1 if deviation is None else deviation)
        self.resize = None if resize is None else _resize(resize)
        self.limit = None if limit is None else whole_number("limit", limit, 1)
        if min(self.deviation) <= 0:
            raise OptionError(f"deviation is {deviation!r:.60}, but must be above 0")

    @classmethod
    def random(cls, count: int = 3, seed: int = 0) -> "Data":
        """Floats from -5 to 5, plain integers from 0 to 100, and any quantized value."""
        return cls(
            Random(whole_number("the count of samples", count, 1), whole_number("seed", seed, 0))
        )


def _format(given: object) -> str:
    return one_of("the data format", _ONE_SPELLINGS.get(str(given).strip().lower(), given), FORMATS)


def _resize(given: object) -> Resize:
    text = str(given).strip("()[] ").lower()
    if size := _SIZE.fullmatch(text):
        return tuple(map(int, filter(None, size.groups())))
    if text not in ("stretch", "crop"):
        raise OptionError(
            f"cannot resize images by {given!r:.60}",
            remedy="give stretch, crop, the shorter side as in 256, or HEIGHTxWIDTH",
        )
    return text


def _numbers(what: str, given: float | Sequence[float]) -> tuple[float, ...]:
    try:
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        numbers = tuple(map(float, listed))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not numbers or not all(map(isfinite, numbers)):
        raise OptionError(f"{what} is {given!r:.60}, but must be a number, or one for each channel")
    return numbers
