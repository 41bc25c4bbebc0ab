"""What is measured of the outputs beside the loss. Each gives a sum and what to divide it by."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.training.losses import LEAST_PROBABILITY
from roundel.training.settings import BINARY, CATEGORICAL, CROSS_ENTROPIES, MAE, MSE

ACCURACY = "accuracy"


class Output(NamedTuple):
    """What a metric must know of one of the model's outputs."""

    loss: str
    is_logits: bool


def measured(
    metric: str, outputs: Sequence[Output], results: Sequence[Array], targets: Sequence[Array]
) -> Iterator[tuple[float, int]]:
    """For each output. Beside outputs that classify, the others have no accuracy."""
    classifies = [output.loss in CROSS_ENTROPIES for output in outputs]
    skips_others = metric in (ACCURACY, CATEGORICAL) and any(classifies)
    for output, y, target, counts in zip(outputs, results, targets, classifies, strict=True):
        if counts or not skips_others:
            yield METRICS[metric](y, target, output)


def _rows(y: Array, target: Array) -> Array:
    """The targets in the outputs' shape."""
    is_classes = target.dtype.kind == "i"
    return target[..., np.newaxis] == np.arange(y.shape[-1]) if is_classes else target


def _accuracy(y: Array, target: Array, output: Output) -> tuple[float, int]:
    if output.loss == BINARY or y.ndim == 1 or y.shape[-1] == 1:
        middle = 0 if output.is_logits else 0.5
        return int(np.count_nonzero((y > middle) == (target > 0.5))), y.size
    classes = (
        target if target.dtype.kind == "i" else np.where(target.any(-1), target.argmax(-1), -1)
    )
    return int(np.count_nonzero(y.argmax(-1) == classes)), int(np.count_nonzero(classes >= 0))


def _crossentropy(y: Array, target: Array, output: Output) -> tuple[float, int]:
    if output.is_logits:
        logarithms = y - np.logaddexp.reduce(y, axis=-1, keepdims=True)
    else:
        logarithms = np.log(np.maximum(y, LEAST_PROBABILITY))
    return -float((logarithms * _rows(y, target)).sum()), y.size // y.shape[-1]


def _error(power: int) -> Callable[[Array, Array, Output], tuple[float, int]]:
    return lambda y, target, _: (
        float((np.abs(y - _rows(y, target), dtype=float) ** power).sum()),
        y.size,
    )


METRICS = {ACCURACY: _accuracy, CATEGORICAL: _crossentropy, MSE: _error(2), MAE: _error(1)}
