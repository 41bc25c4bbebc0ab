"""Defines the base of recurrent operators, whose layers step forward or backward in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import product
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import expect, expect_equal, expect_rank
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.fused_activation import Activation, stored_bounds
from roundel.ops.core.value import Value, concatenate
from roundel.ops.recurrent.projection import Projection, Values

_ANY_FLOAT = Tensor("", DType.FLOAT32, ())


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def float_bounds(activation: Activation) -> tuple[float, float]:
    return stored_bounds(activation, _ANY_FLOAT)


def activated(x: Array, activation: Activation) -> Array:
    return np.tanh(x) if activation is Activation.TANH else np.clip(x, *float_bounds(activation))


def expect_activation(activation: Activation) -> None:
    if activation is Activation.SIGN_BIT:
        raise UnsupportedError(f"with a fused {activation.name}")


def expect_state(state: Tensor, batch: Dim, width: Dim) -> None:
    expect(
        must_equal(state.size, batch * width),
        f"its state {state} should hold {width} values for each of {batch} sequences",
    )


def expect_distinct_states(states: Sequence[Tensor]) -> None:
    variables = [tensor for tensor in states if tensor.is_variable]
    expect(len(set(variables)) == len(variables), "one variable is given for two of its states")


@dataclass(frozen=True)
class RecurrentLayer:
    """One direction of a recurrent operator: its weights, and the rule for one time step."""

    #: The projections of the input and any auxiliary one, which need no state and are summed.
    input_projections: tuple[Projection, ...]
    #: The projection of the hidden state, which is also each step's output.
    recurrent: Projection
    activation: Activation

    @property
    def states(self) -> list[tuple[Tensor, int]]:
        """Each state tensor with its size for one sequence. The hidden state comes first."""
        return [(self.recurrent.x, self.recurrent.depth)]

    @property
    def products(self) -> list[Projection]:
        return [*self.input_projections, self.recurrent]

    def check(self) -> None:
        for each in self.products:
            each.check()
        for feed in self.input_projections:
            feed.expect_depth(feed.x, feed.x.shape[-1])
            weights = self.recurrent.weights[0]
            expect_equal("the unit count", feed.weights[0], feed.units, weights, weights.shape[0])

    def prepared(self) -> "RecurrentLayer":
        """Returns the layer with the multipliers that its scales imply. Runs after `check`."""
        return self

    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        """Returns the new states, given the projected input. Each array is [batch, size]."""
        raise NotImplementedError

    def decompose_step(self, projected_input: Value, states: Sequence[Value]) -> list[Value]:
        """The same, by operators that have derivatives."""
        raise NotImplementedError


class Recurrent(Operator):
    """An operator of one layer, or of a forward and a backward one."""

    x: Tensor
    fused_activation_function: Activation = Activation.NONE

    #: With rank 2, the input is one step of each sequence.
    input_rank: ClassVar[int] = 3
    defines_channels = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        given = ("x", "aux", *cls.state_inputs)
        cls.learned_inputs = tuple(name for name in cls.declared_inputs if name not in given)

    def unchecked_layers(self) -> list[RecurrentLayer]:
        raise NotImplementedError

    @property
    def time_axis(self) -> int:
        """The time axis of an input of rank 3. The other leading axis is the batch."""
        return 0

    @property
    def returns_sequences(self) -> bool:
        return True

    @property
    def merges_outputs(self) -> bool:
        return True

    @cached_property
    def layers(self) -> list[RecurrentLayer]:
        return [layer.prepared() for layer in self.unchecked_layers()]

    @property
    def steps(self) -> Dim:
        return self.x.shape[self.time_axis] if self.input_rank == 3 else 1

    @property
    def batch(self) -> Dim:
        return self.x.shape[1 - self.time_axis if self.input_rank == 3 else 0]

    def check(self) -> None:
        expect_activation(self.fused_activation_function)
        expect_rank(self.x, self.input_rank)
        for layer in self.unchecked_layers():
            for feed in layer.input_projections:
                expect_rank(feed.x, self.input_rank)
                for mine, theirs in zip(self.x.shape[:-1], feed.x.shape[:-1], strict=True):
                    expect_equal("the count of steps or sequences", self.x, mine, feed.x, theirs)
            layer.check()
            for state, width in layer.states:
                expect_state(state, self.batch, width)
        expect_distinct_states([state for layer in self.layers for state, _ in layer.states])

    def infer_all(self) -> list[InferredShape]:
        leading = self.x.shape[:-1] if self.returns_sequences else (1, self.batch)
        widths = [layer.recurrent.depth for layer in self.layers]
        return [[*leading, width] for width in ([sum(widths)] if self.merges_outputs else widths)]

    def macs(self) -> Dim:
        weights = sum(each.size for layer in self.layers for each in layer.products)
        return product(self.x.shape[:-1]) * weights

    def evaluate(self, *arrays: Array) -> Array | list[Array]:
        return self.run_layers(self.layers, arrays)

    def run_layers(
        self, layers: Sequence[RecurrentLayer], arrays: Sequence[Array]
    ) -> Array | list[Array]:
        values = {t: array for t, array in zip(self.inputs, arrays, strict=True) if t is not None}
        outputs = [self._run(layer, values, number > 0) for number, layer in enumerate(layers)]
        if self.merges_outputs:
            outputs = [np.concatenate(outputs, axis=-1)]
        return outputs[0] if self.output_count == 1 else outputs

    def _run(self, layer: RecurrentLayer, values: Values, backward: bool) -> Array:
        projected_input = np.sum(
            [feed.apply(values[feed.x], values) for feed in layer.input_projections], axis=0
        )
        projected_input = (
            np.moveaxis(projected_input, self.time_axis, 0)
            if self.input_rank == 3
            else projected_input[np.newaxis]
        )
        steps, batch, _ = projected_input.shape
        states = [values[state].reshape(batch, width) for state, width in layer.states]
        output = np.empty((steps, *states[0].shape), states[0].dtype)
        for time in range(steps if batch else 0)[:: -1 if backward else 1]:
            stepped = layer.step(projected_input[time], states, values)
            states = [new.astype(old.dtype) for new, old in zip(stepped, states, strict=True)]
            output[time] = states[0]
        for (state, _), last in zip(layer.states, states, strict=True):
            if state.is_variable:
                values[state][...] = last.reshape(values[state].shape)
        if not self.returns_sequences:
            return states[0][np.newaxis].copy()
        return np.moveaxis(output, 0, self.time_axis) if self.input_rank == 3 else output[0]

    def decompose(self, x: Value, *_: Value) -> list[Value]:
        """Step by step, from the states that it is given, which it does not update."""
        outputs = [self._unrolled(x, layer, n > 0) for n, layer in enumerate(self.layers)]
        return [concatenate(outputs, x.rank - 1)] if self.merges_outputs else outputs

    def _unrolled(self, x: Value, layer: RecurrentLayer, backward: bool) -> Value:
        steps, batch, axis = require_static(self.steps), require_static(self.batch), self.time_axis
        first, *others = (
            feed.decompose(x.builder.value(feed.x)) for feed in layer.input_projections
        )
        states = [x.builder.value(state).reshape([batch, width]) for state, width in layer.states]
        shape = [batch, 1, -1] if axis else [1, batch, -1]
        order, hidden = -1 if backward else 1, []
        for projected_input in sum(others, first).split(steps, axis)[::order]:
            states = layer.decompose_step(projected_input.reshape([batch, -1]), states)
            hidden.append(states[0].reshape(shape) if self.input_rank == 3 else states[0])
        start, *rest = hidden[::order] if self.returns_sequences else hidden[-1:]
        return concatenate([start, *rest], axis)


class Sequential(Recurrent):
    time_major: bool = False

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1


class Bidirectional(Sequential):
    merge_outputs: bool = False

    output_count = None

    @property
    def merges_outputs(self) -> bool:
        return self.merge_outputs

    def sources(self, aux: Tensor | None, aux_weights: Sequence[object]) -> list[list[Tensor]]:
        """Returns each layer's inputs. Without weights of its own, `aux` feeds the backward one."""
        if any(aux_weights):
            expect(aux and all(aux_weights), "it lacks the auxiliary input or some of its weights")
            return [[*filter(None, (self.x, aux))]] * 2
        return [[self.x], [aux or self.x]]
