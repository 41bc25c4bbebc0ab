"""A model's weights in training, and the compiled steps that change and judge them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from roundel.ir import Array, DType, Model, Tensor
from roundel.ir.state import State
from roundel.passes.surgery.indexed_metadata import renumbered
from roundel.runtime.session import Session
from roundel.training.network import Network, Shapes
from roundel.training.parameters import with_parameters
from roundel.training.settings import Settings
from roundel.training.step import Step
from roundel.training.variables import WEIGHTS, Key, stored


class Trainer:
    """The steps for every shape of input share one set of variables."""

    def __init__(
        self, network: Network, settings: Settings, *, threads: int = 1, engine: str = "native"
    ) -> None:
        self.network, self.settings = network, settings
        self._state = State()
        self._open = partial(Session, threads=threads, engine=engine, state=self._state)
        self._sessions: dict[tuple[Shapes, bool], Session] = {}
        self._shares = cache(partial(_shares, settings))
        #: Those that the steps so far change, as views of the memory that they run on.
        self.variables: dict[Key, Array] = {}
        for parameter in network.sources:
            key = WEIGHTS, parameter.name
            stored(self._state, key, parameter.value.shape)[...] = parameter.value

    def session(self, shapes: Shapes, *, learns: bool) -> Session:
        if (shapes, learns) not in self._sessions:
            step = Step(self.network, self.settings, shapes, weighted=True)
            self._sessions[shapes, learns] = self._open(
                step.training() if learns else step.evaluation()
            )
            for key, shape in step.variables.shapes.items():
                self.variables[key] = stored(self._state, key, shape)
        return self._sessions[shapes, learns]

    def reconfigure(self, settings: Settings) -> None:
        """Changes how outputs meet their targets, and keeps the variables."""
        self.settings = settings
        self._sessions.clear()

    def run(
        self, shapes: Shapes, arrays: Sequence[Array], rate: float | None = None
    ) -> tuple[Array, list[Array]]:
        """The losses and outputs for some inputs and targets. Given a rate, it then learns.

        A short batch is filled with copies that count for nothing.
        """
        count, size = len(arrays[0]), self.settings.batch_size
        if count < size:
            arrays = [array[np.arange(size) % count] for array in arrays]
        more = () if rate is None else (np.array(rate, np.float32),)
        session = self.session(shapes, learns=rate is not None)
        losses, *outputs = session.run(*arrays, self._shares(count), *more)
        return losses, outputs if count == size else [y[:count] for y in outputs]

    @property
    def trained(self) -> list[str]:
        """The names of the chosen weights that a gradient reaches."""
        return [p.name for p in self.network.sources if (WEIGHTS, p.name) in self.variables]

    def snapshot(self) -> dict[Key, Array]:
        return {key: value.copy() for key, value in self.variables.items()}

    def restore(self, values: Mapping[Key, Array]) -> None:
        for key, value in values.items():
            self.variables[key][...] = value

    def model(self) -> Model:
        """The model that it began with, but for the weights that have been trained."""
        trained = {}
        for parameter in self.network.sources:
            if (key := (WEIGHTS, parameter.name)) in self.variables:
                value = self.variables[key].copy()
                trained[parameter] = Tensor.constant(parameter.name, value)
                for copy in parameter.copies:
                    trained[copy] = Tensor.constant(copy.name, value)
        before = self.network.model
        return _without_ranges(_with_right_numbers(before, with_parameters(before, trained)))


def _with_right_numbers(before: Model, after: Model) -> Model:
    """Tensors keep their numbers, unless weights were unpacked or merged ones were parted."""
    pairs = zip(before.graphs, after.graphs, strict=True)
    if all((len(a.tensors), len(a.nodes)) == (len(b.tensors), len(b.nodes)) for a, b in pairs):
        return after
    unlisted = tuple(replace(graph, listed_tensors=()) for graph in after.graphs)
    return renumbered(before, replace(after, graphs=unlisted))


def _without_ranges(model: Model) -> Model:
    """Those that calibration recorded were for the old weights, and would ruin a quantization."""
    activations = (t for graph in model.graphs for t in graph.tensors if t.data is None)
    recorded = (t for t in activations if t.dtype is DType.FLOAT32 and t.quantization)
    return model.rewired({tensor: replace(tensor, quantization=None) for tensor in recorded})


def _shares(settings: Settings, count: int) -> Array:
    is_real = np.arange(settings.batch_size) < count
    return np.asarray(is_real / (count if settings.reduction == "mean" else 1), np.float32)
