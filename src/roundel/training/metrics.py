"""Computes metrics such as accuracy, each as a sum and a count that accumulate over batches."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from roundel.ir import Array
from roundel.training.losses import LEAST_PROBABILITY
from roundel.training.objectives import Objective
from roundel.training.settings import BINARY, CATEGORICAL, CROSS_ENTROPIES, MAE, MSE

ACCURACY = "accuracy"


def measure(
    metric: str, outputs: Sequence[Objective], results: Sequence[Array], targets: Sequence[Array]
) -> Iterator[tuple[float, int]]:
    """Yields each output's sum and count. If some outputs classify, the others have no accuracy."""
    classifies = [output.loss in CROSS_ENTROPIES for output in outputs]
    skips_others = metric in (ACCURACY, CATEGORICAL) and any(classifies)
    for output, y, target, counts in zip(outputs, results, targets, classifies, strict=True):
        if counts or not skips_others:
            is_classes = target.dtype.kind == "i"
            wanted = target if is_classes else np.moveaxis(target, output.class_axis, -1)
            yield METRICS[metric](np.moveaxis(y, output.class_axis, -1), wanted, output)


def threshold(objective: Objective, target: Array) -> float:
    """Returns the output above which a binary label counts as predicted."""
    if objective.loss in CROSS_ENTROPIES:
        return 0 if objective.is_logits else 0.5
    # A regression's threshold is midway between its labels, be they 0 and 1 or -1 and 1.
    return 0 if target.min() < 0 else 0.5


def _dense_targets(y: Array, target: Array) -> Array:
    """Returns the targets in the outputs' shape, with class numbers made one-hot."""
    is_classes = target.dtype.kind == "i"
    return target[..., np.newaxis] == np.arange(y.shape[-1]) if is_classes else target


def _accuracy(y: Array, target: Array, output: Objective) -> tuple[float, int]:
    if output.loss == BINARY or y.ndim == 1 or y.shape[-1] == 1:
        middle = threshold(output, target)
        return int(np.count_nonzero((y > middle) == (target > 0.5))), y.size
    classes = (
        target if target.dtype.kind == "i" else np.where(target.any(-1), target.argmax(-1), -1)
    )
    return int(np.count_nonzero(y.argmax(-1) == classes)), int(np.count_nonzero(classes >= 0))


def _crossentropy(y: Array, target: Array, output: Objective) -> tuple[float, int]:
    if output.is_logits:
        logarithms = y - np.logaddexp.reduce(y, axis=-1, keepdims=True)
    else:
        logarithms = np.log(np.maximum(y, LEAST_PROBABILITY))
    return -float((logarithms * _dense_targets(y, target)).sum()), y.size // y.shape[-1]


def _error(power: int) -> Callable[[Array, Array, Objective], tuple[float, int]]:
    return lambda y, target, _: (
        float((np.abs(y - _dense_targets(y, target), dtype=float) ** power).sum()),
        y.size,
    )


METRICS = {ACCURACY: _accuracy, CATEGORICAL: _crossentropy, MSE: _error(2), MAE: _error(1)}
