"""Implements ONE's percentile and moving-average calibration, from each sample's extremes."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce
from itertools import chain, groupby
from tempfile import TemporaryFile

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_chunks
from roundel.files import temporary_file_errors
from roundel.ir import Array
from roundel.progress import Progress
from roundel.quantization.calibration.probe_view import Probe
from roundel.quantization.calibration.ranges import Range
from roundel.quantization.calibration.statistics import not_a_number

_LOWEST = float(np.finfo(np.float32).min)


def sample_extremes(
    probe: Probe, data: Dataset, executor: Executor | None, progress: Progress | None
) -> Iterator[Array]:
    """Yields chunks of [sample, tensor, least or greatest]. NaN is skipped, as ONE does."""
    has_warned = False
    for extremes, skipped in map_chunks(
        _Extremes(probe), data, executor, progress, probe.chunk_size
    ):
        if skipped and not has_warned:
            warnings.warn(f"{skipped}, which is skipped", stacklevel=1)
            has_warned = True
        yield extremes


def percentiles(chunks: Iterable[Array], low: float, high: float) -> list[Range]:
    """An exact percentile needs every sample's extremes, so they wait in a temporary file."""

    def percentile(values: Array, percent: float) -> float:
        with np.errstate(invalid="ignore"):
            return float(np.float32(np.percentile(values.astype(np.float64), percent)))

    with temporary_file_errors("the samples' extremes"), TemporaryFile(buffering=0) as file:
        for chunk in chunks:
            chunk.tofile(file)
        stored = np.memmap(file, np.float32, "r").reshape(-1, *chunk.shape[1:])
        by_tensor = stored.transpose(1, 2, 0)
        return [(percentile(lows, low), percentile(highs, high)) for lows, highs in by_tensor]


def moving_averages(chunks: Iterable[Array], batch: int, weight: float) -> list[Range]:
    def widest(first: Array, second: Array) -> Array:
        return np.where([True, False], np.minimum(first, second), np.maximum(first, second))

    def moved(average: Array, new: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(average + weight * (new.astype(np.float64) - average), np.float32)

    groups = groupby(enumerate(chain.from_iterable(chunks)), lambda entry: entry[0] // batch)
    batches = (reduce(widest, (ends for _, ends in group)) for _, group in groups)
    return [(low, high) for low, high in reduce(moved, batches).tolist()]


@dataclass(frozen=True)
class _Extremes:
    """Finds each sample's extremes, and says where it first skipped a NaN."""

    probe: Probe

    def __call__(self, samples: Sequence[Sample]) -> tuple[Array, str]:
        extremes = np.zeros((len(samples), len(self.probe.tensors), 2), np.float32)
        skipped = ""
        for sample, probed, record in zip(samples, self.probe.runs(samples), extremes, strict=True):
            for tensor, values, ends in zip(self.probe.tensors, probed, record, strict=True):
                if values.size and not values.min() > _LOWEST:
                    if (is_nan := np.isnan(values)).all():
                        raise not_a_number(sample, tensor, "only NaN")
                    if is_nan.any():
                        skipped = skipped or not_a_number(sample, tensor, "NaN").problem
                    values = values[~is_nan & (values != _LOWEST)]
                if values.size:
                    ends[:] = values.min(), values.max()
        return extremes, skipped
