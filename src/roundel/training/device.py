"""A step of training that stands alone, as an export needs it."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import InputError
from roundel.formats.flatbuffer.training_metadata import stored_settings
from roundel.ir import Array, Model
from roundel.training.examples import Batch, Examples
from roundel.training.network import Network
from roundel.training.objectives import with_objectives
from roundel.training.reading import read_examples
from roundel.training.settings import Settings
from roundel.training.step import Step
from roundel.training.targets import for_losses, suited_to
from roundel.training.variables import WEIGHTS, state_key

#: Of the steps that a verification takes.
_MOST_STEPS = 20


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
        """Random inputs, made into steps that learn but for the last, which predicts."""
        rates = [*[self.settings.learning_rate] * (len(samples) - 1), 0]
        pairs = zip(samples, rates, strict=True)
        return [[*sample[:-1], np.array(rate, np.float32)] for sample, rate in pairs]


def device_step(model: Model, given: Mapping[str, Any], data: object = None) -> DeviceStep:
    """RAM is scarce on a device, so a batch is one sample unless something says otherwise."""
    batch = given.get("batch_size") or stored_settings(model).get("batch_size", 1)
    settings = Settings.of(model, {**given, "batch_size": batch})
    network = Network(model, settings.layers)
    shapes, samples = tuple(tensor.static_shape for tensor in network.inputs), []
    if data is None:
        settings = with_objectives(settings, network.heads(shapes))
    else:
        examples = read_examples(network, data)
        shapes = examples.groups[0].shapes
        settings = suited_to(examples, network, settings)
        samples = _steps(for_losses(examples, network, settings), settings)
    step = Step(network, settings, shapes, weighted=False)
    standalone, kept = step.standalone(), step.variables.shapes
    weights = {
        state_key(key): f"{key[1]}, float32{list(kept[key])}"
        for key in ((WEIGHTS, parameter.name) for parameter in network.sources)
        if key in kept
    }
    return DeviceStep(standalone, settings, weights, samples)


def _steps(examples: Examples, settings: Settings) -> list[list[Array]]:
    """The whole batches in the data's order, again from the start if they are few."""
    size, rate = settings.batch_size, np.array(settings.learning_rate, np.float32)
    if len(examples.groups) > 1 or len(examples) < size:
        raise InputError(f"the data must have {size} or more samples, all of one shape")
    batches = [batch for batch in examples.batches(size) if len(batch.numbers) == size]
    taken = map(Batch.read, islice(cycle(batches), _MOST_STEPS))
    return [[*inputs, *targets, rate] for inputs, targets in taken]
