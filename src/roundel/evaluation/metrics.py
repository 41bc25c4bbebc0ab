"""Computes error metrics (MAE, MSE, SQNR, cosine, top-k) from sums that merge across samples."""

from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from roundel.analysis.json_numbers import finite
from roundel.evaluation.part_errors import Part, relative_rms
from roundel.ir import Array

#: The epsilon that visq adds to an interval that may be zero.
_RELAXATION = 1e-6


class _Sums(NamedTuple):
    samples: float
    with_nan: float
    mae: float
    mse: float
    tae: float
    peir: float
    relaxed_peir: float
    noise: float
    first_energy: float
    second_energy: float
    #: The rest are for outputs only.
    mape: float = np.nan
    top1: float = np.nan
    top5: float = np.nan


class ErrorSums(NamedTuple):
    sums: Array
    #: The error, then each tensor's negated minimum and its maximum.
    peaks: Array

    @classmethod
    def empty(cls) -> "ErrorSums":
        return cls(np.zeros(len(_Sums._fields)), np.full(5, -np.inf))

    def merged(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(self.sums + other.sums, np.maximum(self.peaks, other.peaks))


@dataclass(frozen=True)
class Difference:
    """The error of a tensor of the second model against its match. See docs/diff.md."""

    name: str
    first_name: str
    operator: str
    #: How many samples gave both tensors the same shape.
    samples: int
    samples_with_nan: int
    mae: float
    mse: float
    mpeir: float
    relaxed_mpeir: float
    tae: float
    max_error: float
    #: In decibels: infinite for equal tensors, and NaN if only one of them has numbers.
    sqnr: float
    cosine: float
    first_range: tuple[float, float]
    second_range: tuple[float, float]
    #: Only where one of the tensors is quantized.
    srmse: float | None
    #: Only for outputs, and the matches only for those with that many elements.
    mape: float | None
    top1_match: float | None
    top5_match: float | None
    #: The relative RMS error. For an output, it is that of the worst part.
    error: float
    #: Only for outputs of real numbers, which have at least one.
    parts: tuple[Part, ...] = ()

    @property
    def identical(self) -> bool:
        return self.max_error == 0

    def to_json(self) -> dict[str, Any]:
        fields = {name: finite(value) for name, value in vars(self).items()}
        parts = [part.to_json() for part in self.parts]
        return fields | {"identical": self.identical, "parts": parts}


def measure(first: Array, second: Array, *, is_output: bool) -> ErrorSums:
    """Returns one sample's sums and extremes, for real values of the same shape."""
    with np.errstate(all="ignore"):
        a, b = _flat(first), _flat(second)
        error, with_nan = np.abs(a - b), False
        if not isfinite(total := error.sum()):
            with_nan = bool(np.isnan(a).any() or np.isnan(b).any())
            # An infinity or NaN that both have, as a mask does, is no difference.
            compared = np.isfinite(a) | ~((a == b) | (np.isnan(a) & np.isnan(b)))
            a, b, error = a[compared], b[compared], error[compared]
            total = error.sum()
        if not a.size:
            a = b = error = np.zeros(1)
        peak, low, high, noise = error.max(), a.min(), a.max(), error @ error
        sums = _Sums(
            samples=1,
            with_nan=with_nan,
            mae=total / a.size,
            mse=noise / a.size,
            tae=total,
            peir=peak / (high - low or 1),
            relaxed_peir=peak / (high - low + _RELAXATION),
            noise=noise,
            first_energy=float(a @ a),
            second_energy=float(b @ b),
        )
        if is_output:
            mape = 100 * np.mean(error / np.abs(a))
            sums = sums._replace(mape=mape, top1=_top_match(a, b, 1), top5=_top_match(a, b, 5))
    return ErrorSums(np.array(sums), np.array([peak, -low, high, -b.min(), b.max()]))


def _flat(array: Array) -> Array:
    parts = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    return parts.astype(np.float64, order="C").reshape(-1)


def _top_match(a: Array, b: Array, k: int) -> float:
    return len(_top(a, k) & _top(b, k)) / k if a.size >= k else np.nan


def _top(values: Array, k: int) -> set[int]:
    """Returns the indices of the k largest values. Of equal values, the earlier wins."""
    values = np.fmax(values, -np.inf)
    least = np.partition(values, -k)[-k]
    above = np.flatnonzero(values > least)
    return {*above, *np.flatnonzero(values == least)[: k - len(above)]}


def to_difference(
    tally: ErrorSums,
    names: tuple[str, str],
    operator: str,
    scale: float | None,
    *,
    is_output: bool,
    parts: tuple[Part, ...] = (),
) -> Difference:
    total = _Sums(*tally.sums)
    peak, first_low, first_high, second_low, second_high = map(float, tally.peaks)
    with np.errstate(all="ignore"):
        mean = _Sums(*map(float, tally.sums / total.samples))
        sqnr = 10 * np.log10(total.first_energy / total.noise) if total.noise else np.inf
        product = (total.first_energy + total.second_energy - total.noise) / 2
        norms = np.sqrt(total.first_energy) * np.sqrt(total.second_energy)
        cosine = np.clip(product / norms, -1, 1) if norms else 0
    return Difference(
        name=names[1],
        first_name=names[0],
        operator=operator,
        samples=int(total.samples),
        samples_with_nan=int(total.with_nan),
        mae=mean.mae,
        mse=mean.mse,
        mpeir=mean.peir,
        relaxed_mpeir=mean.relaxed_peir,
        tae=mean.tae,
        max_error=peak,
        sqnr=float(sqnr),
        cosine=float(cosine if total.noise else 1),
        first_range=(-first_low, first_high),
        second_range=(-second_low, second_high),
        srmse=mean.mse**0.5 / scale if scale else None,
        mape=mean.mape if is_output else None,
        top1_match=mean.top1 if isfinite(mean.top1) else None,
        top5_match=mean.top5 if isfinite(mean.top5) else None,
        error=max(
            (part.error for part in parts),
            default=relative_rms(float(total.noise), float(total.first_energy)),
        ),
        parts=parts,
    )
