"""Sets some samples aside from calibration, so that the measured error is that of unseen data."""

import numpy as np

from roundel.data import Dataset
from roundel.evaluation.probe import is_streaming
from roundel.evaluation.shared_probe import SharedProbe
from roundel.ir import DType, Model
from roundel.quantization.calibration.statistics import expect_finite
from roundel.quantization.result import MAX_EVALUATION_SAMPLES

#: One sample in so many is held out, unless that would be fewer than the second number.
_ONE_IN, _FEWEST = 6, 2


def split_samples(model: Model, dataset: Dataset) -> tuple[Dataset, Dataset | None]:
    """Returns the samples to calibrate on, and those that are held out, if any can be spared."""
    extremes = _extreme_samples(dataset)
    total = dataset.counted()
    count = min(total // _ONE_IN, MAX_EVALUATION_SAMPLES)
    if is_streaming(model):
        chosen = set(range(total - count, total))
    else:
        chosen = dataset.spread_indices(count) - extremes
    if len(chosen) < _FEWEST:
        return dataset, None
    return dataset.without(chosen), dataset.only(chosen)


def _extreme_samples(dataset: Dataset) -> set[int]:
    """Finds the first sample to reach each end of each input's range, which calibration needs."""
    peaks: dict[tuple[int, int], tuple[float, int]] = {}
    for number, sample in enumerate(dataset):
        for position, array in enumerate(sample.arrays):
            if array.dtype.kind == "f" and array.size:
                for side, peak in enumerate((-array.min(), array.max())):
                    if peak > peaks.get((position, side), (-np.inf,))[0]:
                        peaks[position, side] = peak, number
    return {number for _, number in peaks.values()}


def expect_numbers(reference: SharedProbe, held_out: Dataset) -> None:
    """Names a held-out sample on which the float model fails, as calibration names its own."""
    for sample in held_out:
        (results,) = reference.result_runs([sample])
        for tensor, values in zip(reference.results, results, strict=True):
            if tensor.dtype is DType.FLOAT32:
                expect_finite(sample, tensor, values[values != -np.inf])
