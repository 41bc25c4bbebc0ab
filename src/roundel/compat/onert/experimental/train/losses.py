"""`onert.experimental.train.losses`."""

from typing import ClassVar

from roundel.compat.onert.native.libnnfw_api_pybind import loss, loss_reduction, lossinfo

__all__ = ["CategoricalCrossentropy", "LossFunction", "MeanSquaredError", "loss", "lossinfo"]
_REDUCTIONS = {"mean": loss_reduction.SUM_OVER_BATCH_SIZE, "sum": loss_reduction.SUM}


class LossFunction:
    kind: ClassVar[loss] = loss.UNDEFINED

    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"there is no reduction {reduction!r}; choose mean or sum")
        self.reduction = _REDUCTIONS[reduction]


class MeanSquaredError(LossFunction):
    kind = loss.MEAN_SQUARED_ERROR


class CategoricalCrossentropy(LossFunction):
    kind = loss.CATEGORICAL_CROSSENTROPY
