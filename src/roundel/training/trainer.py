"""Holds a model's weights during training, and runs the compiled steps that update them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from roundel.ir import Array, DType, Model, Tensor
from roundel.ir.state import State
from roundel.passes.surgery.indexed_metadata import renumbered
from roundel.runtime.session import Session
from roundel.training.network import Network, Shapes
from roundel.training.settings import Settings
from roundel.training.step import StepBuilder
from roundel.training.variables import WEIGHTS, VariableKey, variable_view
from roundel.training.weights.parameters import with_parameters


class Trainer:
    """Compiles a step for each shape of input. All the steps share one set of variables."""

    def __init__(
        self, network: Network, settings: Settings, *, threads: int = 1, engine: str = "native"
    ) -> None:
        self.network, self.settings = network, settings
        self._state = State()
        self._open = partial(Session, threads=threads, engine=engine, state=self._state)
        self._sessions: dict[tuple[Shapes, bool], Session] = {}
        self._sample_weights = cache(partial(_sample_weights, settings))
        #: The variables that the steps so far update, as views of the sessions' memory.
        self.variables: dict[VariableKey, Array] = {}
        for parameter in network.sources:
            key = WEIGHTS, parameter.name
            variable_view(self._state, key, parameter.value.shape)[...] = parameter.value

    def session(self, shapes: Shapes, *, learns: bool) -> Session:
        if (shapes, learns) not in self._sessions:
            step = StepBuilder(self.network, self.settings, shapes, weighted=True)
            self._sessions[shapes, learns] = self._open(
                step.training() if learns else step.evaluation()
            )
            for key, shape in step.variables.shapes.items():
                self.variables[key] = variable_view(self._state, key, shape)
        return self._sessions[shapes, learns]

    def reconfigure(self, settings: Settings) -> None:
        """Changes the losses or class axes, and keeps the variables."""
        self.settings = settings
        self._sessions.clear()

    def run(
        self, shapes: Shapes, arrays: Sequence[Array], rate: float | None = None
    ) -> tuple[Array, list[Array]]:
        """Returns a batch's losses and outputs. Given a learning rate, it updates the weights.

        A short batch is padded with copies of weight zero.
        """
        count, size = len(arrays[0]), self.settings.batch_size
        if count < size:
            arrays = [array[np.arange(size) % count] for array in arrays]
        more = () if rate is None else (np.array(rate, np.float32),)
        session = self.session(shapes, learns=rate is not None)
        losses, *outputs = session.run(*arrays, self._sample_weights(count), *more)
        return losses, outputs if count == size else [y[:count] for y in outputs]

    @property
    def trained(self) -> list[str]:
        """The names of the chosen weights that a gradient reaches."""
        return [p.name for p in self.network.sources if (WEIGHTS, p.name) in self.variables]

    def snapshot(self) -> dict[VariableKey, Array]:
        return {key: value.copy() for key, value in self.variables.items()}

    def restore(self, values: Mapping[VariableKey, Array]) -> None:
        for key, value in values.items():
            self.variables[key][...] = value

    def model(self) -> Model:
        """Returns the original model with the trained weights."""
        values = {name: self.variables[WEIGHTS, name].copy() for name in self.trained}
        return with_weights(self.network, values)


def with_weights(network: Network, values: Mapping[str, Array]) -> Model:
    """Returns the network's model with new values for the named weights. It copies none."""
    trained = {
        use: Tensor.constant(use.name, values[parameter.name])
        for parameter in network.sources
        if parameter.name in values
        for use in (parameter, *parameter.copies)
    }
    before = network.model
    return _without_ranges(_with_valid_indices(before, with_parameters(before, trained)))


def _with_valid_indices(before: Model, after: Model) -> Model:
    """Renumbers the tensors if unpacking or untying weights has changed how many there are."""
    pairs = zip(before.graphs, after.graphs, strict=True)
    if all((len(a.tensors), len(a.nodes)) == (len(b.tensors), len(b.nodes)) for a, b in pairs):
        return after
    unlisted = tuple(replace(graph, listed_tensors=()) for graph in after.graphs)
    return renumbered(before, replace(after, graphs=unlisted))


def _without_ranges(model: Model) -> Model:
    """Drops calibrated ranges, which were for the old weights and would spoil a quantization."""
    activations = (t for t in model.all_tensors if t.data is None)
    recorded = (t for t in activations if t.dtype is DType.FLOAT32 and t.quantization)
    return model.rewired({tensor: replace(tensor, quantization=None) for tensor in recorded})


def _sample_weights(settings: Settings, count: int) -> Array:
    is_real = np.arange(settings.batch_size) < count
    return np.asarray(is_real / (count if settings.reduction == "mean" else 1), np.float32)
