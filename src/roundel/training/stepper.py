"""Trains one batch at a time, for a caller that has a training loop of its own."""

from collections.abc import Mapping, Sequence
from math import isfinite, prod
from typing import Any

import numpy as np

from roundel.errors import DivergenceError, InputError, located
from roundel.files import PathLike
from roundel.ir import Array, Model, Tensor
from roundel.ir.dims import is_static
from roundel.training.checkpoint import Checkpoint, RunPosition
from roundel.training.metrics import threshold
from roundel.training.network import Network, Shapes
from roundel.training.objectives import LabelledHead, objectives, with_objectives
from roundel.training.settings import BINARY, CATEGORICAL, Settings
from roundel.training.trainer import Trainer
from roundel.training.weights.parameters import ModelWeights


class Stepper:
    """Trains the operators at `positions`. If none has weights, its steps only measure."""

    def __init__(self, model: Model, given: Mapping[str, Any], positions: frozenset[int]) -> None:
        self._learns = any(
            not positions.isdisjoint(layer.positions) for layer in ModelWeights(model).layers
        )
        network = Network(model, positions if self._learns else None)
        self.trainer = Trainer(network, Settings.of(model, given))
        #: The input shapes of the latest step.
        self._shapes: Shapes = tuple(t.static_shape for t in network.inputs)
        self.trainer.session(self._shapes, learns=self._learns)

    def step(
        self, inputs: Sequence[Array], targets: Sequence[Array], *, learns: bool
    ) -> tuple[list[float], list[Array]]:
        """Returns the losses and outputs. Arrays are cast and reshaped to suit the model."""
        network, settings = self.trainer.network, self.trainer.settings
        count = len(np.atleast_1d(inputs[0]))
        if not 0 < count <= settings.batch_size:
            raise InputError(
                f"the batch has {count} samples, and may have 1 to {settings.batch_size}"
            )
        shapes: Shapes = tuple(map(_run_shape, network.inputs, inputs))
        input_shapes, output_shapes = network.sample_shapes(shapes)
        dtypes = [
            *(t.dtype.numpy for t in network.inputs),
            *[np.dtype(np.float32)] * len(output_shapes),
        ]
        arrays = []
        for array, shape, dtype in zip(
            (*inputs, *targets), (*input_shapes, *output_shapes), dtypes, strict=False
        ):
            if array.size != count * prod(shape):
                raise InputError(
                    f"expected the shape {[count, *shape]}, but got {list(array.shape)}"
                )
            arrays.append(array.astype(dtype, copy=False).reshape(count, *shape))
        self._shapes = shapes
        if settings.class_axis is None and settings.loss == CATEGORICAL:
            self._find_class_axes(arrays[len(input_shapes) :])
        rate = settings.learning_rate if learns and self._learns else None
        losses, outputs = self.trainer.run(shapes, arrays, rate)
        if not isfinite(sum(listed := losses.tolist())):
            raise DivergenceError("the loss is NaN or infinite", remedy="lower the learning rate")
        return listed, outputs

    def _find_class_axes(self, targets: Sequence[Array]) -> None:
        """Infers from the first targets a class axis that the model leaves open."""
        before, heads = self.trainer.settings, self.trainer.network.heads(self._shapes)
        after = with_objectives(
            before, heads, [[labelled] for labelled in map(LabelledHead, heads, targets)]
        )
        if objectives(after, heads) == objectives(before, heads):
            self.trainer.settings = after
        else:
            self.trainer.reconfigure(after)

    def class_scores(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Reshapes the latest step's arrays to [positions, classes]. Binary is two classes."""
        heads = self.trainer.network.heads(self._shapes)
        scores, wanted = [], []
        for head, objective, y, target in zip(
            heads, objectives(self.trainer.settings, heads), outputs, targets, strict=True
        ):
            axis = objective.class_axis
            pair = [np.reshape(array, (-1, *head.shape)) for array in (y, target)]
            is_one_score = head.has_one_channel and objective.loss != CATEGORICAL
            if objective.loss == BINARY or is_one_score or axis not in head.long_axes:
                labels = pair[0].ravel() > threshold(objective, pair[1]), pair[1].ravel() > 0.5
                pair = [np.stack([~label, label], 1) for label in labels]
            else:
                pair = [np.moveaxis(a, axis, -1).reshape(-1, head.shape[axis]) for a in pair]
            scores.append(pair[0])
            wanted.append(pair[1])
        return scores, wanted

    def save(self, path: PathLike) -> None:
        Checkpoint(self._identity, RunPosition(), self.trainer.variables).save(path)

    def restore(self, path: PathLike) -> None:
        checkpoint = Checkpoint.load(path)
        with located(path):
            checkpoint.expect_same(self._identity, self.trainer.variables)
        self.trainer.restore(checkpoint.variables)

    @property
    def _identity(self) -> dict[str, Any]:
        return {
            "optimizer": self.trainer.settings.optimizer,
            "layers": sorted(self.trainer.trained),
        }


def _run_shape(tensor: Tensor, batch: Array) -> tuple[int, ...]:
    """Returns an input's shape, taking dynamic dimensions other than the first from the batch."""
    if is_static(tensor.shape[1:]) or batch.ndim != tensor.rank:
        return tensor.static_shape
    dims = zip(tensor.shape[1:], batch.shape[1:], strict=True)
    return (tensor.static_shape[0], *(dim if isinstance(dim, int) else n for dim, n in dims))
