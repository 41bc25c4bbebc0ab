"""Reads and records the calibrated ranges (min and max) of a model's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from roundel.ir import DType, Model, Quantization, Tensor
from roundel.quantization.floats import value_of

Range: TypeAlias = tuple[float, float]
Ranges: TypeAlias = Mapping[Tensor, Range]

#: Beyond this, a number stands for infinity, and products of scales overflow.
HUGE = 1e18


def recorded_ranges(model: Model) -> dict[Tensor, Range]:
    """Returns the ranges that the model's float activations carry."""
    ranges = {}
    for tensor in model.all_tensors:
        if tensor.dtype is DType.FLOAT32 and tensor.data is None and tensor.quantization:
            low, high = tensor.quantization.minimum, tensor.quantization.maximum
            if low is not None and high is not None and low.size and high.size:
                ranges[tensor] = float(low.min()), float(high.max())
    return ranges


def with_recorded_ranges(model: Model, ranges: Ranges) -> Model:
    none = Quantization.of([])
    return model.rewired(
        {t: replace(t, quantization=with_min_max(none, r)) for t, r in ranges.items()}
    )


def with_min_max(quantization: Quantization, extremes: Range) -> Quantization:
    low, high = np.array(extremes, np.float32).reshape(2, 1)
    return replace(quantization, minimum=low, maximum=high)


def constant_range(constant: Tensor) -> Range:
    """Returns a constant's least and greatest value, zero included."""
    values = value_of(constant)
    return float(values.min(initial=0)), float(values.max(initial=0))


def is_usable(extremes: Range) -> bool:
    return -HUGE < extremes[0] <= extremes[1] < HUGE
