"""A value of the reference, with how far a correct engine may be from it."""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array


class Estimate(NamedTuple):
    value: Array
    #: For each element, in float64. Where it is infinite the element is *open*: rounding before
    #: a jump or a pole may have made it anything. That of an integer is zero or infinite.
    slack: Array

    @classmethod
    def exactly(cls, value: Array) -> "Estimate":
        return cls(value, np.broadcast_to(0.0, value.shape))

    @property
    def is_open(self) -> Array:
        return np.asarray(np.isinf(self.slack))

    @property
    def is_exact(self) -> bool:
        return not self.slack.any()

    @property
    def size(self) -> Array:
        """The magnitudes, with zero for NaN and infinity, which no rounding changes."""
        return np.asarray(np.nan_to_num(np.abs(self.value, dtype=np.float64), posinf=0))

    def difference(self, got: Array) -> str:
        """In words; empty if there is none."""
        value = self.value
        if (got.dtype, got.shape) != (value.dtype, value.shape):
            return f"is {got.dtype}{list(got.shape)}, not {value.dtype}{list(value.shape)}"
        wrong = np.asarray(distance(got, value) > self.slack)
        if not wrong.any():
            return ""
        first = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"differs in {wrong.sum():,} of {wrong.size:,} elements: {list(first)} is "
            f"{got[first]}, not {value[first]} ± {self.slack[first]:.2g}"
        )


def distance(a: Array, b: Array) -> Array:
    """Infinite between unequal integers, and between NaN or an infinity and anything else."""
    if a.dtype.kind not in "fc":
        return np.where(a == b, 0.0, np.inf)
    with np.errstate(invalid="ignore"):
        gap = np.abs(a.astype(np.result_type(a, np.float64)) - b)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0.0, np.where(np.isnan(gap), np.inf, gap))
