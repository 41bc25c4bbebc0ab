"""Pairs a value from the reference with a bound on a correct engine's error."""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array


class BoundedValue(NamedTuple):
    value: Array
    #: The absolute error bound of each element, in float64. Infinity marks an *undetermined*
    #: element, which rounding before a discontinuity or a pole may have made anything. An
    #: integer's bound is zero or infinite.
    bound: Array

    @classmethod
    def exactly(cls, value: Array) -> "BoundedValue":
        return cls(value, np.broadcast_to(0.0, value.shape))

    @property
    def is_undetermined(self) -> Array:
        return np.asarray(np.isinf(self.bound))

    @property
    def is_exact(self) -> bool:
        return not self.bound.any()

    @property
    def size(self) -> Array:
        """The magnitudes, with zero for NaN and infinity, which no rounding changes."""
        return np.asarray(np.nan_to_num(np.abs(self.value, dtype=np.float64), posinf=0))

    def difference(self, got: Array) -> str:
        """Describes how `got` exceeds the bound, or returns an empty string."""
        value = self.value
        if (got.dtype, got.shape) != (value.dtype, value.shape):
            return f"is {got.dtype}{list(got.shape)}, not {value.dtype}{list(value.shape)}"
        wrong = np.asarray(distance(got, value) > self.bound)
        if not wrong.any():
            return ""
        first = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"differs in {wrong.sum():,} of {wrong.size:,} elements: {list(first)} is "
            f"{got[first]}, not {value[first]} ± {self.bound[first]:.2g}"
        )


def distance(a: Array, b: Array) -> Array:
    """Returns |a - b|, or infinity for unequal integers and mismatched NaN or infinities."""
    if a.dtype.kind not in "fc":
        return np.where(a == b, 0.0, np.inf)
    with np.errstate(invalid="ignore"):
        gap = np.abs(a.astype(np.result_type(a, np.float64)) - b)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0.0, np.where(np.isnan(gap), np.inf, gap))
