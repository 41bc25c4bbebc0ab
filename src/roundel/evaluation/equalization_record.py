"""Reads the metadata that records how cross-layer equalization rescaled inner tensors."""

import json

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Model

#: A metadata entry in JSON: {tensor name: [k for each channel of the last axis]}. The tensor holds
#: the original model's values times 2 ** (k / STEPS_PER_DOUBLING).
EQUALIZATION = "roundel.equalization"
STEPS_PER_DOUBLING = 4


def channel_factors(model: Model) -> dict[str, Array]:
    try:
        recorded = json.loads(dict(model.metadata).get(EQUALIZATION, b"{}"))
        return {
            name: np.exp2(np.array(steps, np.int16).reshape(-1) / STEPS_PER_DOUBLING)
            for name, steps in recorded.items()
        }
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"its metadata entry {EQUALIZATION!r} is damaged") from error
