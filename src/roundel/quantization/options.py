"""Holds the options of integer quantization: the calibration, the refinements and any search."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from numbers import Real

from roundel.errors import OptionError
from roundel.ir import DType
from roundel.options import boolean, one_of
from roundel.quantization.calibration.collect import ONE_METHODS, Calibration
from roundel.quantization.mixed_precision.bisection import check_bisection
from roundel.quantization.mixed_precision.precisions import (
    DYNAMIC,
    FLOAT,
    Precision,
    usual_precision,
)
from roundel.quantization.scheme import Scheme

PATTERNS = ("layer_norm", "softmax")
#: The types that a search may give to some layers, in the order that it tries them.
_WIDER = {
    "int8": (DType.INT16, DType.FLOAT32),
    "uint8": (DType.INT16, DType.FLOAT32),
    "w4a8": (DType.INT8, DType.INT16, DType.FLOAT32),
    "w4": (DType.INT8, DType.FLOAT32),
}


def patterns_in(value: str | Iterable[str]) -> tuple[str, ...]:
    listed = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = (word for entry in listed for word in str(entry).split(","))
    return tuple(one_of("a pattern", word, PATTERNS) for word in words)


@dataclass(frozen=True)
class QuantizeOptions:
    """A refinement that is None is on, unless the method is one of ONE's."""

    calibration: Calibration = field(default_factory=Calibration)
    optimize: bool | None = None
    equalize: bool | None = None
    compensate: bool | None = None
    correct_bias: bool | None = None
    budget: float | None = None
    widen_to: str | None = None
    error_ratio: float | None = None
    side: str = "auto"
    patterns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("optimize", "equalize", "compensate", "correct_bias"):
            if (value := getattr(self, name)) is not None:
                boolean(name, value)

    @property
    def is_one(self) -> bool:
        return self.calibration.method in ONE_METHODS

    def wants(self, refinement: bool | None) -> bool:
        return not self.is_one if refinement is None else refinement

    def families(self, scheme: Scheme) -> list[list[Precision]]:
        """Returns the sets of precisions that a search may mix."""
        usual = usual_precision(scheme)
        if scheme.is_automatic and self.widen_to is None:
            integers, floats = [usual, Precision(DType.INT16)], [DYNAMIC, FLOAT]
            return [integers, floats, integers + floats]
        return [[usual, Precision(dtype)] for dtype in self.wider_types(scheme)]

    def wider_types(self, scheme: Scheme) -> tuple[DType, ...]:
        candidates = _WIDER.get(scheme.to, (DType.FLOAT32,))
        if self.widen_to is None:
            return candidates
        return (DType(one_of(f"the type to widen {scheme.to} to", self.widen_to, candidates)),)

    def check(self, scheme: Scheme) -> None:
        budget = self.budget
        if budget is not None and not (isinstance(budget, Real) and 0 < budget < inf):
            raise OptionError(
                f"the budget is {budget!r:.40}, but must be a number above 0",
                remedy="0.02 allows an error of 2%",
            )
        if budget is None and self.widen_to is not None:
            raise OptionError("a type to widen to is given, but no budget to search for")
        self.wider_types(scheme)
        if self.error_ratio is not None:
            check_bisection(scheme, self.error_ratio, self.side)
            if budget is not None:
                raise OptionError("give a budget or an error ratio, but not both")
        elif self.side != "auto":
            raise OptionError("a side is given, but no error ratio to bisect for")
        if self.patterns and scheme.to not in ("int8", "uint8", "w4a8"):
            raise OptionError(f"patterns mix int16 into int8 or uint8, but not into {scheme.to}")
