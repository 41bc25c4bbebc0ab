"""What is measured of the outputs beside the loss. Each gives a sum and what to divide it by."""

from collections.abc import Callable

import numpy as np

from roundel.ir import Array
from roundel.training.settings import CATEGORICAL, MAE, MSE

ACCURACY = "accuracy"
_LEAST_PROBABILITY = 1e-7


def _rows(y: Array, target: Array) -> Array:
    """The targets in the outputs' shape."""
    is_classes = target.dtype.kind == "i"
    return target[..., np.newaxis] == np.arange(y.shape[-1]) if is_classes else target


def _accuracy(y: Array, target: Array, is_binary: bool, is_logits: bool) -> tuple[float, int]:
    if is_binary or y.ndim == 1 or y.shape[-1] == 1:
        return int(np.count_nonzero((y > (0 if is_logits else 0.5)) == (target > 0.5))), y.size
    classes = (
        target if target.dtype.kind == "i" else np.where(target.any(-1), target.argmax(-1), -1)
    )
    return int(np.count_nonzero(y.argmax(-1) == classes)), int(np.count_nonzero(classes >= 0))


def _crossentropy(y: Array, target: Array, _: bool, is_logits: bool) -> tuple[float, int]:
    if is_logits:
        logarithms = y - np.logaddexp.reduce(y, axis=-1, keepdims=True)
    else:
        logarithms = np.log(np.maximum(y, _LEAST_PROBABILITY))
    return -float((logarithms * _rows(y, target)).sum()), y.size // y.shape[-1]


def _error(power: int) -> Callable[[Array, Array, bool, bool], tuple[float, int]]:
    return lambda y, target, *_: (
        float((np.abs(y - _rows(y, target), dtype=float) ** power).sum()),
        y.size,
    )


#: Each takes outputs, targets, whether the loss is binary, and whether the outputs are logits.
METRICS = {ACCURACY: _accuracy, CATEGORICAL: _crossentropy, MSE: _error(2), MAE: _error(1)}
