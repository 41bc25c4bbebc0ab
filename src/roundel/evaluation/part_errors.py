"""Computes the relative RMS error of each part of an output, from sums that merge."""

from dataclasses import dataclass
from math import inf, isnan, sqrt
from typing import Any, NamedTuple

import numpy as np

from roundel.analysis.json_numbers import finite
from roundel.evaluation.parts import OutputParts
from roundel.ir import Array


@dataclass(frozen=True)
class Part:
    """The error of a part of an output that has its own range. See docs/diff.md."""

    name: str
    kind: str
    error: float
    max_error: float
    first_range: tuple[float, float]
    #: The error less its standard error. It is far lower if a few samples cause most of it.
    least_error: float

    def to_json(self) -> dict[str, Any]:
        return {name: finite(value) for name, value in vars(self).items()}


class PartSums(NamedTuple):
    #: For each part, the squared error, the squared values, and each sample's squared error
    #: squared again.
    sums: Array
    #: For each part, the error, the negated minimum and the maximum.
    peaks: Array

    @classmethod
    def empty(cls, count: int) -> "PartSums":
        return cls(np.zeros((count, 3)), np.tile([0, -inf, -inf], (count, 1)))

    @classmethod
    def of(
        cls, parts: OutputParts, first: Array, second: Array, counted: Array | bool = True
    ) -> "PartSums":
        tally = cls.empty(len(parts.kinds))
        with np.errstate(all="ignore"):
            # An infinity or NaN that both have, as a mask does, is no difference.
            shared = ~np.isfinite(first) & ((first == second) | np.isnan(first) & np.isnan(second))
            labels = parts.labels(np.asarray(first, np.float32), np.asarray(second, np.float32))
            for number in range(len(parts.kinds)):
                inside = (labels == number) & counted & ~shared
                if (values := first[inside].astype(np.float64)).size:
                    error = np.abs(values - second[inside])
                    noise = error @ error
                    tally.sums[number] = noise, values @ values, noise**2
                    tally.peaks[number] = error.max(), -values.min(), values.max()
        return tally

    def merged(self, other: "PartSums") -> "PartSums":
        return PartSums(self.sums + other.sums, np.maximum(self.peaks, other.peaks))

    def to_parts(self, parts: OutputParts, samples: int) -> tuple[Part, ...]:
        rows = enumerate(zip(parts.kinds, self.sums.tolist(), self.peaks.tolist(), strict=True))
        return tuple(
            Part(
                parts.name(number),
                kind.value,
                relative_rms(noise, energy),
                peak,
                (-low, high),
                relative_rms(
                    noise - sqrt(max(0, squares - noise * noise / max(samples, 1))), energy
                ),
            )
            for number, (kind, (noise, energy, squares), (peak, low, high)) in rows
        )


def relative_rms(noise: float, energy: float) -> float:
    """Returns the error's root mean square over that of the values, or infinity for NaN."""
    if noise <= 0:
        return 0.0
    return inf if not energy or isnan(noise / energy) else sqrt(noise / energy)
