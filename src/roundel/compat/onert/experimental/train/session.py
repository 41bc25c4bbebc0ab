"""Mirrors `onert.experimental.train.session`. Times are in milliseconds."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from roundel.compat.onert.common import BaseSession
from roundel.compat.onert.experimental.train.dataloader import DataLoader
from roundel.compat.onert.experimental.train.losses import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    LossFunction,
    MeanSquaredError,
)
from roundel.compat.onert.experimental.train.metrics import CategoricalAccuracy, Metric
from roundel.compat.onert.experimental.train.optimizer import SGD, Adam, Optimizer
from roundel.compat.onert.native.libnnfw_api_pybind import experimental, lossinfo, traininfo
from roundel.files import PathLike
from roundel.ir import Array

_Kind = TypeVar("_Kind")
_OPTIMIZERS = {"sgd": SGD, "adam": Adam}
_LOSSES = {
    "mean_squared_error": MeanSquaredError,
    "categorical_crossentropy": CategoricalCrossentropy,
    "binary_crossentropy": BinaryCrossentropy,
}
_METRICS = {"categorical_accuracy": CategoricalAccuracy}


def _resolve(value: object, kind: type[_Kind], named: Mapping[str, Callable[[], Any]]) -> _Kind:
    if isinstance(value, str) and value not in named:
        raise ValueError(f"there is no {kind.__name__} {value!r}; choose from {', '.join(named)}")
    instance = named[value]() if isinstance(value, str) else value
    if not isinstance(instance, kind):
        raise TypeError(f"expected a {kind.__name__} or the name of one, but got {value!r:.60}")
    return instance


def _elapsed_ms(start: float) -> float:
    return (perf_counter() - start) * 1000


class TrainSession(BaseSession):
    def __init__(self, nnpackage_path: PathLike, backends: str = "train") -> None:
        start = perf_counter()
        super().__init__(experimental.nnfw_session(nnpackage_path, backends))
        self.total_time: dict[str, Any] = {"MODEL_LOAD": _elapsed_ms(start)}
        self.train_info: traininfo = self.session.train_get_traininfo()
        self.optimizer: Optimizer | None = None
        self.loss: LossFunction | None = None
        self.metrics: list[Metric] = []

    def compile(
        self,
        optimizer: str | Optimizer,
        loss: str | LossFunction,
        metrics: Sequence[str | Metric] = (),
        batch_size: int = 16,
    ) -> None:
        new_optimizer, new_loss = (
            _resolve(optimizer, Optimizer, _OPTIMIZERS),
            _resolve(loss, LossFunction, _LOSSES),
        )
        self.metrics = [_resolve(metric, Metric, _METRICS) for metric in metrics]
        if len(metrics) not in (0, outputs := self.session.output_size()):
            raise ValueError(f"there are {len(metrics)} metrics for {outputs} outputs")
        self.train_info = traininfo(
            new_optimizer.learning_rate,
            batch_size,
            lossinfo(new_loss.kind, new_loss.reduction),
            new_optimizer.kind,
            new_optimizer.nums_trainable_ops,
            {name: getattr(new_optimizer, name) for name in new_optimizer.settings}
            | ({} if new_loss.class_axis is None else {"class_axis": new_loss.class_axis}),
        )
        start = perf_counter()
        self.session.train_set_traininfo(self.train_info)
        self.session.train_prepare()
        self.total_time["COMPILE"] = _elapsed_ms(start)
        self.optimizer, self.loss = new_optimizer, new_loss

    def train(
        self,
        data_loader: DataLoader,
        epochs: int,
        validation_split: float = 0.0,
        checkpoint_path: PathLike | None = None,
    ) -> dict[str, Any]:
        """Prints a line for each epoch, and returns `total_time`."""
        self._expect_compiled()
        training, held_out = data_loader.split(validation_split)
        times = []
        for epoch in range(1, epochs + 1):
            start = perf_counter()
            steps = [
                self._step(*batch, update_weights=True, update_metrics=False) for batch in training
            ]
            step_time = sum(time for _, time in steps) / max(len(steps), 1)
            parts = [
                f"Epoch {epoch}/{epochs}",
                f"Train time: {step_time:.3f}ms/step",
                f"IO time: {_elapsed_ms(start) / max(len(steps), 1) - step_time:.3f}ms/step",
                f"Train Loss: {_mean_loss(steps):.4f}",
            ]
            if validation_split:
                steps = [
                    self._step(*batch, update_weights=False, update_metrics=True)
                    for batch in held_out
                ]
                parts.append(f"Validation Loss: {_mean_loss(steps):.4f}")
                parts += [f"{name}: {value:.4f}" for name, value in self._collect_metrics().items()]
            times.append(_elapsed_ms(start))
            print(" - ".join(parts))
            if checkpoint_path:
                self.session.train_export_checkpoint(checkpoint_path)
        self.total_time |= {"EXECUTE": sum(times), "EPOCH_TIMES": times}
        return self.total_time

    def train_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        losses, time = self._step(inputs, expecteds, update_weights=True, update_metrics=True)
        return {"loss": losses, "metrics": self._collect_metrics(), "train_time": time}

    def eval_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        losses, time = self._step(inputs, expecteds, update_weights=False, update_metrics=True)
        return {"loss": losses, "metrics": self._collect_metrics(), "eval_time": time}

    def _expect_compiled(self) -> None:
        if self.optimizer is None:
            raise RuntimeError("the session is not compiled; call compile first")

    def _step(
        self,
        inputs: Sequence[Array],
        expecteds: Sequence[Array],
        *,
        update_weights: bool,
        update_metrics: bool,
    ) -> tuple[list[float], float]:
        self._expect_compiled()
        session, batch_size = self.session, self.train_info.batch_size
        if (count := max(map(len, (*inputs, *expecteds)))) > batch_size:
            raise ValueError(f"the batch has {count} samples, but the session takes {batch_size}")
        outputs = [np.empty(np.shape(expected), np.float32) for expected in expecteds]
        for index, array in enumerate(inputs):
            session.train_set_input(index, array)
        for index, (expected, output) in enumerate(zip(expecteds, outputs, strict=True)):
            session.train_set_expected(index, expected)
            session.train_set_output(index, output)
        start = perf_counter()
        session.train(update_weights)
        time = _elapsed_ms(start)
        for metric in self.metrics if update_metrics else ():
            if isinstance(metric, CategoricalAccuracy):
                metric.update_state(*session.class_scores(outputs, expecteds))
            else:
                metric.update_state(outputs, expecteds)
        return list(map(session.train_get_loss, range(len(outputs)))), time

    def _collect_metrics(self) -> dict[str, float]:
        """Returns the metrics' results, and resets them."""
        results = {type(metric).__name__: metric.result() for metric in self.metrics}
        for metric in self.metrics:
            metric.reset_state()
        return results


def _mean_loss(steps: Sequence[tuple[list[float], float]]) -> float:
    return fmean([sum(losses) for losses, _ in steps] or [0.0])
