"""Runs the training loop: epochs of steps, with metrics, validation and checkpoints."""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from math import isfinite, isnan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import DivergenceError, FileError, OptionError, located
from roundel.training.checkpoint import Checkpoint, RunPosition, model_digest
from roundel.training.examples import Examples, Minibatch
from roundel.training.metrics import measure
from roundel.training.objectives import objectives
from roundel.training.trainer import Trainer

#: Unless steps are counted, the most time between checkpoints.
CHECKPOINT_SECONDS = 30


class Progress(NamedTuple):
    """The progress after a step. Both epochs and steps count from 1."""

    epoch: int
    epochs: int
    step: int
    steps: int
    #: Averages over the epoch so far. After its last step they include those of validation.
    measures: dict[str, float]


class TrainingLoop:
    def __init__(
        self,
        trainer: Trainer,
        examples: Examples,
        validation: Examples | None,
        metrics: Sequence[str],
    ) -> None:
        self._trainer, self._settings = trainer, trainer.settings
        self._examples, self._validation, self._metrics = examples, validation, metrics
        self.position = RunPosition()
        shapes = examples.groups[0].shapes
        self._outputs = objectives(self._settings, trainer.network.heads(shapes))
        trainer.session(shapes, learns=True)
        self._path: str | None = None
        self._every: int | None = None
        self._identity: dict[str, Any] = {}
        #: A checkpoint that is written only once the next step's loss has proved finite.
        self._pending: Checkpoint | None = None
        self._saved: RunPosition | None = None
        self._saved_at = time.monotonic()

    def keep_checkpoints(self, path: str, every: int | None) -> None:
        """Saves checkpoints to `path`, and resumes from that file if it exists."""
        network, settings = self._trainer.network, asdict(self._settings)
        for free in ("epochs", "learning_rate", "schedule"):
            del settings[free]
        names = [parameter.name for parameter in network.sources]
        axes = self._settings.class_axes(len(self._outputs))
        settings |= {
            # A checkpoint without this entry had all its classes on the last axis.
            "class_axis": axes if any(o.class_axis != -1 for o in self._outputs) else None,
            "layers": sorted(names),
            "model": model_digest(network.model),
            "data": self._examples.digest(),
        }
        self._path, self._every, self._identity = path, every, settings
        if not os.path.isdir(folder := Path(path).parent):  # noqa: PTH112 (Path raises for a long name)
            raise FileError(f"cannot write {path}: there is no folder {folder}")
        if os.path.exists(path):  # noqa: PTH110
            checkpoint = Checkpoint.load(path)
            identity = self._identity
            if "model" in checkpoint.identity and "data" not in checkpoint.identity:
                # It is from the C library, whose application chooses the batches.
                identity = {name: identity[name] for name in ("optimizer", "model")}
            with located(path):
                checkpoint.expect_same(identity, self._trainer.variables)
                self._expect_within_run(checkpoint.position)
            self._trainer.restore(checkpoint.variables)
            self.position, self._saved = copy.deepcopy(checkpoint.position), checkpoint.position

    def _expect_within_run(self, position: RunPosition) -> None:
        epochs, steps = (
            self._settings.epochs,
            len(self._examples.batches(self._settings.batch_size)),
        )
        if not 0 <= position.step < steps:
            raise FileError(f"it is damaged: an epoch has no step {position.step}")
        if (len(position.history), position.step) > (epochs, 0):
            raise OptionError(
                f"it is from {_describe_position(position)}, "
                f"past the {epochs} epochs that are asked for",
                remedy="ask for more, or name another checkpoint",
            )

    def run(self, report: Callable[[Progress], object] | None) -> None:
        settings, position = self._settings, self.position
        batches: list[Minibatch] = []
        while (epoch := len(position.history)) < settings.epochs:
            seed = [settings.seed, epoch] if settings.shuffle else None
            batches = self._examples.batches(settings.batch_size, seed)
            for step in range(position.step, len(batches)):
                rate = settings.rate_at((epoch + step / len(batches)) / settings.epochs)
                self._run_batch(batches[step], position.totals, rate)
                self._save_pending()
                position.step += 1
                measures = _averages(position.totals)
                if is_last := position.step == len(batches):
                    measures |= self._validate()
                    position.history.append(measures)
                    position.step, position.totals = 0, {}
                if self._path and (is_last or self._is_due(epoch * len(batches) + step + 1)):
                    self._pending = self._checkpoint(position)
                if report:
                    report(
                        Progress(epoch + 1, settings.epochs, step + 1, len(batches), dict(measures))
                    )
        if batches:
            # No step follows to show that the last did no harm, so one runs at a rate of 0.
            last = self._checkpoint(position)
            self._run_batch(batches[-1], {}, 0.0)
            self._save_pending()
            self._trainer.restore(last.variables)

    def _run_batch(
        self, batch: Minibatch, totals: dict[str, list[float]], rate: float | None
    ) -> None:
        (group, numbers), (inputs, targets) = batch, batch.read()
        losses, outputs = self._trainer.run(group.shapes, [*inputs, *targets], rate)
        loss, count = sum(losses.tolist()), len(numbers)
        if not isfinite(loss):
            which = "validation loss" if rate is None else "loss"
            raise self._divergence(f"the {which} is {'NaN' if isnan(loss) else 'infinite'}")
        _add(totals, "loss", loss * count if self._settings.reduction == "mean" else loss, count)
        for name in self._metrics:
            for amount, divisor in measure(name, self._outputs, outputs, targets):
                _add(totals, name, amount, divisor)

    def _validate(self) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        if self._validation:
            for batch in self._validation.batches(self._settings.batch_size):
                self._run_batch(batch, totals, None)
        return {f"validation_{name}": value for name, value in _averages(totals).items()}

    def _is_due(self, steps_taken: int) -> bool:
        if self._every:
            return steps_taken % self._every == 0
        return time.monotonic() - self._saved_at > CHECKPOINT_SECONDS

    def _checkpoint(self, position: RunPosition) -> Checkpoint:
        variables = self._trainer.snapshot()
        for (container, name), value in variables.items():
            if not np.isfinite(value).all():
                raise self._divergence(f"the {container} of {name!r} came to hold NaN or infinity")
        return Checkpoint(self._identity, copy.deepcopy(position), variables)

    def _save_pending(self) -> None:
        if self._pending and self._path:
            self._pending.save(self._path)
            self._saved, self._saved_at = self._pending.position, time.monotonic()
            self._pending = None

    def _divergence(self, problem: str) -> DivergenceError:
        remedy = "lower the learning rate, or scale the data"
        if self._saved:
            saved = _describe_position(self._saved)
            remedy = f"{self._path} keeps the last good weights, from {saved}; {remedy}"
        return DivergenceError(f"{problem} {_describe_position(self.position)}", remedy=remedy)


def _describe_position(position: RunPosition) -> str:
    epochs, step = len(position.history), position.step
    if step:
        return f"after step {step} of epoch {epochs + 1}"
    return f"after epoch {epochs}" if epochs else "at the start"


def _add(totals: dict[str, list[float]], name: str, amount: float, count: int) -> None:
    total = totals.setdefault(name, [0.0, 0.0])
    total[0] += amount
    total[1] += count


def _averages(totals: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: amount / max(count, 1) for name, (amount, count) in totals.items()}
