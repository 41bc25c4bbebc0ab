"""Defines the statistics that calibration keeps of a tensor. They merge, and do not grow."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import add
from typing import Self, TypeVar

import numpy as np

from roundel.data import Sample
from roundel.errors import InputError
from roundel.ir import Array, Tensor

Merging = TypeVar("Merging")

#: A bin is a float32's sign, exponent and first six bits of mantissa. So bins need no range to be
#: known beforehand, are at most 1.6% wide, and add up exactly.
_DROPPED_BITS = 17
_MOST_LEVELS = 256
#: A histogram of this many values or more samples those that are not in a tail.
_SAMPLED_SIZE = 1 << 15
#: It takes one in so many. A prime falls on every channel in turn.
_SAMPLING_STRIDE = 61
#: The tails are sought in groups of this many values, and in one of so many groups at each end.
_GROUP_SIZE, _TAIL_GROUPS = 32, 128


@dataclass(frozen=True)
class Histogram:
    """A sparse histogram with logarithmic bins."""

    bins: Array
    counts: Array

    @classmethod
    def of(cls, values: Array) -> Self:
        """Counts the values. Of many, it counts the tails exactly and samples the rest."""
        values = values.reshape(-1)
        if values.size < _SAMPLED_SIZE:
            return cls._sparse(np.bincount(_bins_of(values)))
        tails, body = _tails_and_body(values)
        bins = _bins_of(np.concatenate([tails, body]))
        counts = np.full(bins.size, (values.size - tails.size) / body.size)
        counts[: tails.size] = 1
        return cls._sparse(np.bincount(bins, counts))

    @classmethod
    def _sparse(cls, counts: Array) -> Self:
        bins = np.flatnonzero(counts != 0)
        return cls(bins, counts[bins])

    def __add__(self, other: Self) -> Self:
        bins, counts = np.append(self.bins, other.bins), np.append(self.counts, other.counts)
        return self._sparse(np.bincount(bins, counts))

    @property
    def centres(self) -> Array:
        middles = (self.bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).astype(np.uint32)
        return middles.view(np.float32).astype(np.float64)


def _bins_of(values: Array) -> Array:
    return values.view(np.uint32) >> _DROPPED_BITS


def _tails_and_body(values: Array) -> tuple[Array, Array]:
    """Returns all the values beyond two bounds, and a sample of those within them.

    The tails decide where to clip. They lie in the few groups with the most extreme values, and
    NumPy finds the groups' extremes far sooner than it can count or sort.
    """
    whole = values.size - values.size % _GROUP_SIZE
    groups, rest = values[:whole].reshape(_GROUP_SIZE, -1), values[whole:]
    lows, highs = groups.min(axis=0), groups.max(axis=0)
    count = lows.size // _TAIL_GROUPS
    low, high = np.partition(lows, count)[count], np.partition(highs, ~count)[~count]
    outer = np.append(groups[:, np.flatnonzero((lows < low) | (highs > high))], rest)
    sampled = values[::_SAMPLING_STRIDE].clip(low, high)
    return outer[(outer < low) | (outer > high)], sampled


@dataclass(frozen=True)
class Statistics:
    samples: int
    low: float
    high: float
    #: The sums of each sample's own extremes. They say how far those of unseen samples may reach.
    sum_of_lows: float
    sum_of_highs: float
    histogram: Histogram | None = None
    #: The distinct values of an input, unless a byte could not tell them apart.
    levels: Array | None = None
    #: For the input of a softmax: the least of its rows' greatest values.
    least_peak: float = -np.inf

    def __add__(self, other: "Statistics") -> "Statistics":
        known = [levels for levels in (self.levels, other.levels) if levels is not None]
        return Statistics(
            self.samples + other.samples,
            min(self.low, other.low),
            max(self.high, other.high),
            self.sum_of_lows + other.sum_of_lows,
            self.sum_of_highs + other.sum_of_highs,
            self.histogram and other.histogram and self.histogram + other.histogram,
            levels_of(np.concatenate(known)) if len(known) == 2 else None,
            min(self.least_peak, other.least_peak),
        )


def add_each(first: Iterable[Merging], second: Iterable[Merging]) -> list[Merging]:
    with np.errstate(over="ignore", invalid="ignore"):
        return list(map(add, first, second))


def levels_of(values: Array) -> Array | None:
    if np.unique(values.reshape(-1)[: 4 * _MOST_LEVELS]).size > _MOST_LEVELS:
        return None
    levels = np.unique(values)
    return levels if levels.size <= _MOST_LEVELS else None


def not_a_number(sample: Sample, tensor: Tensor, what: str) -> InputError:
    return InputError(
        f"{sample.name}: the model computes {what} in tensor {tensor.name!r}",
        remedy="check that the sample is scaled as the model expects, or leave it out",
    )


def expect_finite(sample: Sample, tensor: Tensor, values: Array) -> None:
    if not np.isfinite(values).all():
        raise not_a_number(sample, tensor, "NaN" if np.isnan(values).any() else "infinity")
