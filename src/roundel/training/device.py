"""Builds training for a device: a standalone step to export as C, or the plan for a package."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from roundel.deploy.training import PlannedVariable, TrainingPlan
from roundel.errors import InputError, OptionError
from roundel.formats.flatbuffer.training_metadata import stored_settings
from roundel.ir import Array, Model
from roundel.training.checkpoint import RunPosition, encode_header, model_digest
from roundel.training.examples import Examples, Minibatch
from roundel.training.network import Network, Shapes
from roundel.training.objectives import objectives, with_objectives
from roundel.training.reading import read_examples
from roundel.training.settings import CATEGORICAL, SPARSE, Settings
from roundel.training.step import StepBuilder
from roundel.training.targets import infer_objectives, prepare_targets
from roundel.training.trainer import with_weights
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


def _device_settings(model: Model, options: Mapping[str, Any]) -> Settings:
    """RAM is scarce on a device, so the batch size defaults to 1."""
    batch = options.get("batch_size") or stored_settings(model).get("batch_size", 1)
    return Settings.of(model, {**options, "batch_size": batch})


def device_step(model: Model, options: Mapping[str, Any], data: object = None) -> DeviceStep:
    settings = _device_settings(model, options)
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


def training_plan(model: Model, options: Mapping[str, Any], shapes: Shapes) -> TrainingPlan:
    """Builds the same step and evaluation as `Trainer` runs, for a package to hold."""
    settings = _device_settings(model, options)
    network = Network(model, settings.layers)
    settings, heads = _with_default_loss(settings, network, shapes), network.heads(shapes)
    builder = StepBuilder(network, settings, shapes, weighted=True)
    evaluation, step = builder.evaluation(), builder.training()
    updated = builder.variables.shapes
    initial = {(WEIGHTS, p.name): p.value.copy() for p in network.sources}
    every = {key: value.shape for key, value in initial.items()} | updated
    trained = {name: initial[kind, name] for kind, name in updated if kind == WEIGHTS}
    # A checkpoint's arrays go in the order of the updates, as they do in Python.
    keys = [*updated, *(key for key in initial if key not in updated)]
    variables = [
        PlannedVariable(
            state_key(key), every[key], initial.get(key), key if key in updated else None
        )
        for key in keys
    ]
    digest, counts = model_digest(model), _trained_counts(network)
    operators = len(model.main.nodes)
    identity = {"optimizer": settings.optimizer, "layers": sorted(trained), "model": digest}
    goals = objectives(settings, heads)
    return TrainingPlan(
        step=step,
        evaluation=evaluation,
        exported=with_weights(network, trained),
        settings=asdict(settings),
        operators=operators,
        trained_positions=range(operators - counts[-1], operators) if counts else (),
        trained_counts=counts,
        classes=tuple(
            head.shape[goal.class_axis] if goal.loss == SPARSE else 0
            for head, goal in zip(heads, goals, strict=True)
        ),
        variables=variables,
        model_digest=digest,
        checkpoint_header=encode_header(identity, RunPosition(), updated),
    )


def _with_default_loss(settings: Settings, network: Network, shapes: Shapes) -> Settings:
    """By default the targets of a classifier are one-hot rows, as ONE's programs give them."""
    try:
        inferred = with_objectives(settings, network.heads(shapes))
    except OptionError as error:
        if "--data" in error.remedy:
            error.remedy = "give --loss: categorical for classes, or mse for regression"
        raise
    assert inferred.loss
    return replace(inferred, loss=settings.loss or inferred.loss.replace(SPARSE, CATEGORICAL))


def _trained_counts(network: Network) -> range:
    """Returns the numbers of operators, counted from the end, that hold just the chosen weights."""
    operators, chosen = len(network.model.main.nodes), set(network.sources)
    needed: dict[object, int] = {}
    for layer in network.weights.layers:
        count = operators - max(layer.positions)
        needed |= {p: min(count, needed.get(p, count)) for p in layer.parameters}
    fewest = max(needed.get(parameter, operators + 1) for parameter in chosen)
    too_many = min((n for p, n in needed.items() if p not in chosen), default=operators + 1)
    return range(fewest, too_many)
