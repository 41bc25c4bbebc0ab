"""Mirrors onert's lower-level training session."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel.api.model import Model, ir_of
from roundel.compat.onert.native.libnnfw_api_pybind import infer
from roundel.compat.onert.native.libnnfw_api_pybind.exception import (
    OnertError,
    OnertInvalidStateError,
    as_onert_errors,
)
from roundel.files import PathLike
from roundel.ir import Array

if TYPE_CHECKING:
    from roundel.training.stepper import Stepper


class loss(IntEnum):
    UNDEFINED = 0
    MEAN_SQUARED_ERROR = 1
    CATEGORICAL_CROSSENTROPY = 2
    #: Roundel's own, for a model with one logit or with several labels.
    BINARY_CROSSENTROPY = 100


class loss_reduction(IntEnum):
    UNDEFINED = 0
    SUM_OVER_BATCH_SIZE = 1
    SUM = 2


class optimizer(IntEnum):
    UNDEFINED = 0
    SGD = 1
    ADAM = 2


class trainable_ops(IntEnum):
    INCORRECT_STATE = -2
    ALL = -1
    NONE = 0


_Loss = loss


@dataclass
class lossinfo:
    loss: _Loss = _Loss.MEAN_SQUARED_ERROR
    reduction_type: loss_reduction = loss_reduction.SUM_OVER_BATCH_SIZE


@dataclass
class traininfo:
    learning_rate: float = 0.001
    batch_size: int = 1
    loss_info: lossinfo = field(default_factory=lossinfo)
    opt: optimizer = optimizer.SGD
    #: Counts operators from the end, whether or not they have weights.
    num_of_trainable_ops: int = trainable_ops.NONE
    #: Roundel's own settings, such as `momentum`.
    more: dict[str, Any] = field(default_factory=dict)


class nnfw_session(infer.nnfw_session):
    """A training session. The training package is imported only by `train_prepare`."""

    def __init__(self, package_file_path: PathLike, backends: str = "train") -> None:
        super().__init__(package_file_path, backends)
        with as_onert_errors():
            self._info = _stored_info(self._model)
        self._expected: dict[int, Array] = {}
        self._buffers: dict[int, Array] = {}
        self._losses: list[float] | None = None
        self._stepper: Stepper | None = None

    def train_get_traininfo(self) -> traininfo:
        return replace(self._info, loss_info=replace(self._info.loss_info))

    def train_set_traininfo(self, train_info: traininfo) -> None:
        if self._stepper:
            raise OnertInvalidStateError("the session is prepared already")
        self._info = replace(train_info, loss_info=replace(train_info.loss_info))

    def train_prepare(self) -> None:
        from roundel.training.stepper import Stepper

        if self._stepper:
            raise OnertInvalidStateError("the session is prepared already")
        info, model = self._info, ir_of(self._model)
        count, nodes = int(info.num_of_trainable_ops), len(model.main.nodes)
        if count < trainable_ops.ALL or count > nodes:
            raise OnertError(f"cannot train the last {count} of the model's {nodes} operators")
        settings = {
            **info.more,
            "learning_rate": info.learning_rate,
            "batch_size": info.batch_size,
            "optimizer": info.opt.name,
            "loss": info.loss_info.loss.name,
            "reduction": "sum" if info.loss_info.reduction_type is loss_reduction.SUM else "mean",
        }
        positions = range(0 if count == trainable_ops.ALL else nodes - count, nodes)
        with as_onert_errors():
            self._stepper = Stepper(model, settings, frozenset(positions))

    def train_set_input(self, index: int, buffer: Array) -> None:
        self._set_buffer(self._inputs, index, buffer, self.input_size(), "input")

    def train_set_expected(self, index: int, buffer: Array) -> None:
        self._set_buffer(self._expected, index, buffer, self.output_size(), "expected")

    def train_set_output(self, index: int, buffer: Array) -> None:
        """Sets the array that each step writes an output to."""
        self._set_buffer(self._buffers, index, buffer, self.output_size(), "output")

    def train(self, update_weights: bool = True) -> None:
        stepper = self._prepared("train")
        if (len(self._inputs), len(self._expected)) != (self.input_size(), self.output_size()):
            raise OnertError("some inputs or expected outputs are not set")
        inputs, expected = (
            [a for _, a in sorted(d.items())] for d in (self._inputs, self._expected)
        )
        with as_onert_errors():
            self._losses, outputs = stepper.step(inputs, expected, learns=update_weights)
        for index, buffer in self._buffers.items():
            if buffer.size != outputs[index].size:
                raise OnertError(
                    f"output {index} has {outputs[index].size} values, not {buffer.size}"
                )
            buffer[...] = outputs[index].reshape(buffer.shape)

    def train_get_loss(self, index: int) -> float:
        if self._losses is None:
            raise OnertInvalidStateError("there is no loss yet", remedy="call train first")
        if not 0 <= index < len(self._losses):
            raise OnertError(f"there is no output {index}: the model has {len(self._losses)}")
        return self._losses[index]

    def class_scores(
        self, outputs: Sequence[Array], expecteds: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Reshapes the latest step's arrays to rows of class scores. onert has no such call."""
        return self._prepared("class_scores").class_scores(outputs, expecteds)

    def train_export_circle(self, path: PathLike) -> None:
        with as_onert_errors():
            Model(self._prepared("train_export_circle").trainer.model()).save(path, weights=True)

    def train_export_checkpoint(self, path: PathLike) -> None:
        with as_onert_errors():
            self._prepared("train_export_checkpoint").save(path)

    def train_import_checkpoint(self, path: PathLike) -> None:
        with as_onert_errors():
            self._prepared("train_import_checkpoint").restore(path)

    def _prepared(self, call: str) -> "Stepper":
        if self._stepper is None:
            raise OnertInvalidStateError(
                f"{call} came too early", remedy="call train_prepare first"
            )
        return self._stepper

    def _set_buffer(
        self, buffers: dict[int, Array], index: int, buffer: Array, count: int, kind: str
    ) -> None:
        self._prepared(f"train_set_{kind}")
        if not 0 <= index < count:
            raise OnertError(f"there is no {kind} {index}: the model has {count}")
        buffers[index] = np.asarray(buffer)


def _stored_info(model: Model) -> traininfo:
    """Returns the settings in the CIRCLE_TRAINING metadata that `traininfo` can hold."""
    from roundel.formats.flatbuffer.training_metadata import stored_settings

    stored, info = stored_settings(ir_of(model)), traininfo()
    if not stored:
        return info
    reduction = (
        loss_reduction.SUM if stored["reduction"] == "sum" else info.loss_info.reduction_type
    )
    return traininfo(
        stored.get("learning_rate", info.learning_rate),
        stored.get("batch_size", info.batch_size),
        lossinfo(loss.__members__.get(stored["loss"].upper(), loss.UNDEFINED), reduction),
        optimizer[stored["optimizer"].upper()],
        len(ir_of(model).main.nodes) - min(stored["layers"]) if "layers" in stored else 0,
    )
