"""Defines `Data`, the user's description of where the samples are and how to read them."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from typing import NamedTuple, TypeAlias

from roundel.data.classes import DataFindings, LabelUse, parse_classes
from roundel.data.description import Description
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.options import one_of, whole_number
from roundel.runtime.input_shapes import InputShapes

FORMATS = ("arrays", "hdf5", "list", "directory", "images", "csv", "wav")
_SIZE = re.compile(r"([1-9][0-9]{0,3})(?:\s*[x×,]\s*([1-9][0-9]{0,3}))?")
_FORMAT_ALIASES = {"h5": "hdf5", "filelist": "list", "dir": "directory", "tsv": "csv"}

#: "stretch", "crop", the length of the shorter side, or a height and a width.
Resize: TypeAlias = str | tuple[int, ...]


class RandomSource(NamedTuple):
    samples: int
    seed: int
    input_shapes: InputShapes | None


class DataContext(NamedTuple):
    """The model that the data is read for, the use of its labels, and what reading has found."""

    model: Description
    label_use: LabelUse
    #: Copies of a `Data` share them, so the caller's own object learns what a job has found.
    findings: DataFindings
    #: The findings in the training data, if this is its validation data.
    training_findings: DataFindings


class Data:
    """A source of samples, with the options for reading it.

    `mean` and `deviation`, one number or one for each channel, make each value x into
    (x - mean) / deviation. `resize` fits images to the model by "stretch" or by "crop", or is the
    size that they get before their middle is cut out. If it is given, arrays of uint8 pixels count
    as images too. `format` is found from the content unless it is given. `limit` keeps the first
    samples only. `classes` numbers the class folders or a table's text labels: the names in order,
    a mapping, a file of names, "sorted", "numbers" or "none". `label_column` is a table's column of
    labels: its name, its position from 1, "first" or "last".
    """

    def __init__(
        self,
        source: object,
        *,
        format: str | None = None,
        mean: float | Sequence[float] | str | None = None,
        deviation: float | Sequence[float] | str | None = None,
        resize: str | int | tuple[int, int] | None = None,
        limit: int | None = None,
        classes: PathLike | Sequence[str] | Mapping[str, int] | None = None,
        label_column: str | int | None = None,
    ) -> None:
        self.source = source
        self.format = None if format is None else _parse_format(format)
        self.is_scaled = mean is not None or deviation is not None
        self.mean = _parse_numbers("mean", 0 if mean is None else mean)
        self.deviation = _parse_numbers("deviation", 1 if deviation is None else deviation)
        self.resize = None if resize is None else _parse_resize(resize)
        self.limit = None if limit is None else whole_number("limit", limit, 1)
        if min(self.deviation) <= 0:
            raise OptionError(f"deviation is {deviation!r:.60}, but must be above 0")
        self.classes = None if classes is None else parse_classes(classes)
        self.label_column = None if label_column is None else str(label_column).strip()
        self._context = DataContext(Description(), "scored", DataFindings(), DataFindings())

    @property
    def class_numbers(self) -> dict[str, int]:
        """The number that each class name was given, when the data was last read."""
        return dict(self._context.findings.classes)

    @classmethod
    def random(
        cls, count: int = 3, seed: int = 0, *, input_shapes: InputShapes | None = None
    ) -> "Data":
        """Random floats from -5 to 5, plain integers from 0 to 100, and any quantized value.

        `input_shapes` gives sizes for dynamic axes. Only a batch axis defaults to 1.
        """
        return cls(
            RandomSource(
                whole_number("the count of samples", count, 1),
                whole_number("seed", seed, 0),
                input_shapes,
            )
        )


def for_model(data: object, model: Description, label_use: LabelUse) -> Data:
    """Returns a copy of the data that is bound to a model and to a use of its labels."""
    request = _copy_request(data)
    request._context = request._context._replace(model=model, label_use=label_use)
    return request


def for_signature(data: Data, source: object, model: Description, *, is_main: bool) -> Data:
    """Returns the request for one signature's source, which has `data`'s options unless its own."""
    request = _copy_request(source if isinstance(source, Data) else data)
    request.source = source.source if isinstance(source, Data) else source
    request._context = data._context._replace(model=model)
    if not is_main:
        request._context = request._context._replace(label_use="unused", findings=DataFindings())
    return request


def as_validation(data: object, training: Data) -> Data:
    """Returns a copy of the data that must share the training data's classes and sample rate."""
    request = _copy_request(data)
    request._context = request._context._replace(training_findings=training._context.findings)
    return request


def context_of(data: Data) -> DataContext:
    return data._context


def _copy_request(data: object) -> Data:
    return copy.copy(data) if isinstance(data, Data) else Data(data)


def _parse_format(value: object) -> str:
    return one_of(
        "the data format", _FORMAT_ALIASES.get(str(value).strip().lower(), value), FORMATS
    )


def _parse_resize(value: object) -> Resize:
    text = str(value).strip("()[] ").lower()
    if size := _SIZE.fullmatch(text):
        return tuple(map(int, filter(None, size.groups())))
    if text not in ("stretch", "crop"):
        raise OptionError(
            f"cannot resize images by {value!r:.60}",
            remedy="give stretch, crop, the shorter side as in 256, or HEIGHTxWIDTH",
        )
    return text


def _parse_numbers(what: str, value: float | Sequence[float] | str) -> tuple[float, ...]:
    try:
        listed = value.split(",") if isinstance(value, str) else value
        numbers = tuple(map(float, listed if isinstance(listed, Iterable) else [listed]))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not numbers or not all(map(isfinite, numbers)):
        raise OptionError(f"{what} is {value!r:.60}, but must be a number, or one for each channel")
    return numbers
