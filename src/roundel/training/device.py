"""Builds a standalone training step, with its own initial weights, for export as C."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import InputError
from roundel.formats.flatbuffer.training_metadata import stored_settings
from roundel.ir import Array, Model
from roundel.training.examples import Examples, Minibatch
from roundel.training.network import Network
from roundel.training.objectives import with_objectives
from roundel.training.reading import read_examples
from roundel.training.settings import Settings
from roundel.training.step import StepBuilder
from roundel.training.targets import infer_objectives, prepare_targets
from roundel.training.variables import WEIGHTS, state_key

#: How many steps a verification takes on the user's data.
_VERIFIED_STEPS = 20


class DeviceStep(NamedTuple):
    model: Model
    settings: Settings
    #: The tensors that it trains, by the key of their variables.
    weights: dict[str, str]
    #: The inputs of each of the first steps, if there is data.
    samples: list[list[Array]]

    @property
    def note(self) -> str:
        settings = self.settings
        return (
            f"A run is a step of training by {settings.optimizer} on {settings.loss}, for a batch "
            f"of {settings.batch_size}. The last input is the learning rate, and at 0 a run only "
            "predicts. The first output is the loss."
        )

    def with_rates(self, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """Sets the learning rate in random inputs, so that all steps but the last learn."""
        rates = [*[self.settings.learning_rate] * (len(samples) - 1), 0]
        pairs = zip(samples, rates, strict=True)
        return [[*sample[:-1], np.array(rate, np.float32)] for sample, rate in pairs]


def device_step(model: Model, options: Mapping[str, Any], data: object = None) -> DeviceStep:
    """Builds the step. RAM is scarce on a device, so the batch size defaults to 1."""
    batch = options.get("batch_size") or stored_settings(model).get("batch_size", 1)
    settings = Settings.of(model, {**options, "batch_size": batch})
    network = Network(model, settings.layers)
    shapes, samples = tuple(tensor.static_shape for tensor in network.inputs), []
    if data is None:
        settings = with_objectives(settings, network.heads(shapes))
    else:
        examples = read_examples(network, data)
        shapes = examples.groups[0].shapes
        settings = infer_objectives(examples, network, settings)
        samples = _step_inputs(prepare_targets(examples, network, settings), settings)
    step = StepBuilder(network, settings, shapes, weighted=False)
    standalone, variable_shapes = step.standalone(), step.variables.shapes
    weights = {
        state_key(key): f"{key[1]}, float32{list(variable_shapes[key])}"
        for key in ((WEIGHTS, parameter.name) for parameter in network.sources)
        if key in variable_shapes
    }
    return DeviceStep(standalone, settings, weights, samples)


def _step_inputs(examples: Examples, settings: Settings) -> list[list[Array]]:
    """Returns the inputs of the first steps: full batches in order, cycling if they are few."""
    size, rate = settings.batch_size, np.array(settings.learning_rate, np.float32)
    if len(examples.groups) > 1 or len(examples) < size:
        raise InputError(f"the data must have {size} or more samples, all of one shape")
    batches = [batch for batch in examples.batches(size) if len(batch.numbers) == size]
    taken = map(Minibatch.read, islice(cycle(batches), _VERIFIED_STEPS))
    return [[*inputs, *targets, rate] for inputs, targets in taken]
