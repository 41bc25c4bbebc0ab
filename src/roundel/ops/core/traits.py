"""Defines the values of the traits that a declaration gives. `Operator` documents each trait."""

from enum import Enum, Flag, auto
from typing import NamedTuple, TypeAlias

from roundel.ir import Array

#: A permutation of axes: axis i of the result is axis `order[i]` of the source.
AxisOrder: TypeAlias = tuple[int, ...]
#: New values for some of an operator's constant inputs and options, by name.
Changes: TypeAlias = dict[str, Array | int]


class ValueFlow(Enum):
    """Says how the elements of an operator's output come from those of its data inputs."""

    COMPUTED = auto()
    #: Each is an element of the one data input, or zero.
    COPIED = auto()
    #: Each is an element of one of several data inputs.
    MERGED = auto()


class Forms(Flag):
    """The quantized forms that the quantizer may give an operator.

    A form counts as TFLite's if LiteRT runs it, and so does tflite-micro unless it lacks the
    operator altogether.
    """

    NONE = 0
    #: int8 activations, by TFLite's convention.
    INT8 = auto()
    #: int16 activations with int8 weights, by TFLite's convention.
    INT16 = auto()
    #: uint8 or int16 throughout, by ONE's convention.
    ONE = auto()
    #: Integer weights with float activations.
    HYBRID = auto()
    ALL_INTEGER = INT8 | INT16 | ONE


class ScaleRule(Enum):
    """Says how the scale and zero point of a quantized output are tied to those of the inputs."""

    #: The output's own calibrated range decides them.
    CALIBRATED = auto()
    #: As CALIBRATED, but the scale is rounded to a whole number.
    WHOLE = auto()
    #: The outputs take those of the input.
    FROM_INPUT = auto()
    #: As FROM_INPUT, but an input that nothing else reads first takes the output's range.
    SHARED = auto()
    #: Constant inputs, and inputs that nothing else reads, take those of the output.
    FROM_OUTPUT = auto()


class FixedScale(NamedTuple):
    """The (scale, zero point) that a convention prescribes for an output, in 8 and in 16 bits."""

    bits8: tuple[float, int]
    bits16: tuple[float, int] | None = None


class Support(NamedTuple):
    """Says which forms of an operator another runtime of TFLite files computes correctly.

    Types are written as names with spaces between them. `qint8` has a scale and `int8` is a plain
    integer; `8`, `u8` and `16` stand for both. `numbers` is those with float32, int32 and int64,
    and `any` is every type of a fixed size. Finer limits are checks in `formats.runtimes`.
    """

    #: The types of the first data input. If it is empty, any type in `signatures` will do.
    types: str = ""
    #: The least and greatest rank of the data inputs, if they are limited.
    ranks: tuple[int, int] | None = None
    #: The types that index inputs may have besides int32.
    indices: str = ""
    #: The types that an index output may have, preferred first. If it is empty, any will do.
    output_indices: str = ""


class Versions(dict[str, int]):
    """Maps the name of a type to an operator's version, as in `Versions(int8=2, int16=3)`."""


class ActivationKind(Enum):
    """The family of an activation function. Training picks its default loss by the last one."""

    LINEAR = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    LOGISTIC = auto()
    TANH = auto()
    #: A ReLU, a hard sigmoid or the like, so the values are never negative.
    RECTIFIER = auto()
