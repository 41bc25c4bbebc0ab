"""Mirrors `onert.experimental.train.losses`."""

from typing import ClassVar

from roundel.compat.onert.native.libnnfw_api_pybind import loss, loss_reduction, lossinfo

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "LossFunction",
    "MeanSquaredError",
    "loss",
    "lossinfo",
]
_REDUCTIONS = {"mean": loss_reduction.SUM_OVER_BATCH_SIZE, "sum": loss_reduction.SUM}


class LossFunction:
    kind: ClassVar[loss] = loss.UNDEFINED
    class_axis: int | None = None

    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"there is no reduction {reduction!r}; choose mean or sum")
        self.reduction = _REDUCTIONS[reduction]


class MeanSquaredError(LossFunction):
    kind = loss.MEAN_SQUARED_ERROR


class CategoricalCrossentropy(LossFunction):
    """Cross-entropy. `class_axis` is Roundel's addition, for when the axis is ambiguous."""

    kind = loss.CATEGORICAL_CROSSENTROPY

    def __init__(self, reduction: str = "mean", *, class_axis: int | None = None) -> None:
        super().__init__(reduction)
        self.class_axis = class_axis


class BinaryCrossentropy(LossFunction):
    """Cross-entropy for labels of 0 and 1. It is Roundel's addition."""

    kind = loss.BINARY_CROSSENTROPY
