"""Mirrors `onert.experimental.train.metrics`."""

from collections.abc import Sequence

from roundel.ir import Array


class Metric:
    """The base class of metrics, which programs may subclass."""

    def reset_state(self) -> None:
        raise NotImplementedError

    def update_state(self, outputs: Sequence[Array], expecteds: Sequence[Array]) -> None:
        raise NotImplementedError

    def result(self) -> float:
        raise NotImplementedError


class CategoricalAccuracy(Metric):
    """The fraction of samples whose output and expected values have the same argmax."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.correct = self.total = 0

    def update_state(self, outputs: Sequence[Array], expecteds: Sequence[Array]) -> None:
        for pair in zip(outputs, expecteds, strict=True):
            predicted, expected = (array.reshape(len(array), -1).argmax(1) for array in pair)
            self.correct += int((predicted == expected).sum())
            self.total += len(predicted)

    def result(self) -> float:
        return self.correct / max(self.total, 1)
