"""Declares the simple RNN operators and Circle's GRU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import TypeSignature
from roundel.ops.core.fused_activation import Activation, apply_activation
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value
from roundel.ops.recurrent.projection import HYBRID, Projection, Values
from roundel.ops.recurrent.sequence import (
    Bidirectional,
    Recurrent,
    RecurrentLayer,
    Sequential,
    activated,
    logistic,
)

_F32 = DType.FLOAT32


@dataclass(frozen=True)
class RnnLayer(RecurrentLayer):
    def check(self) -> None:
        super().check()
        weights = self.recurrent.weights[0]
        expect(self.recurrent.units == self.recurrent.depth, f"tensor {weights} should be square")

    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        return [
            activated(projected_input + self.recurrent.apply(states[0], values), self.activation)
        ]

    def decompose_step(self, projected_input: Value, states: Sequence[Value]) -> list[Value]:
        return [
            apply_activation(projected_input + self.recurrent.decompose(states[0]), self.activation)
        ]


class RnnBase(Recurrent):
    """The base of the simple (Elman) RNN operators."""

    weights: Tensor
    recurrent_weights: Tensor
    bias: Tensor
    hidden: Tensor
    asymmetric_quantize_inputs: bool = False

    signatures: ClassVar[Sequence[TypeSignature]] = ((_F32,), (_F32, HYBRID, HYBRID, _F32))
    state_inputs: ClassVar[tuple[str, ...]] = ("hidden",)

    def layer(
        self, sources: Sequence[Tensor], own: Sequence[Tensor], aux_weights: Tensor | None = None
    ) -> RecurrentLayer:
        weights, recurrent, bias, hidden = own
        asymmetric = self.asymmetric_quantize_inputs
        input_projections = [Projection(sources[0], (weights,), (bias,), asymmetric)]
        if aux_weights:
            input_projections.append(Projection(sources[1], (aux_weights,), (), asymmetric))
        back = Projection(hidden, (recurrent,), (), asymmetric)
        return RnnLayer(tuple(input_projections), back, self.fused_activation_function)

    def unchecked_layers(self) -> list[RecurrentLayer]:
        return [self.layer([self.x], self.node.operands[1:])]


@operator("RNN", options="RNNOptions")
class Rnn(RnnBase):
    """One step of hidden = activation(x @ weights.T + hidden @ recurrent_weights.T + bias)."""

    input_rank = 2
    litert = Support()


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", options="SequenceRNNOptions")
class SequenceRnn(RnnBase, Sequential):
    """RNN at each step of a sequence."""

    litert = Support()


@operator("BIDIRECTIONAL_SEQUENCE_RNN", options="BidirectionalSequenceRNNOptions")
class BidirectionalRnn(RnnBase, Bidirectional):
    """RNN forward through a sequence, and another backward."""

    backward_weights: Tensor
    backward_recurrent_weights: Tensor
    backward_bias: Tensor
    backward_hidden: Tensor
    aux: Tensor | None
    aux_weights: Tensor | None
    backward_aux_weights: Tensor | None

    signatures = ((_F32,), (_F32, *(HYBRID, HYBRID, _F32, _F32) * 2, _F32, HYBRID, HYBRID, _F32))
    state_inputs = ("hidden", "backward_hidden")
    litert = Support()

    def unchecked_layers(self) -> list[RecurrentLayer]:
        aux_weights = self.aux_weights, self.backward_aux_weights
        own = self.node.operands[1:5], self.node.operands[5:9]
        return list(map(self.layer, self.sources(self.aux, aux_weights), own, aux_weights))


@dataclass(frozen=True)
class GruLayer(RecurrentLayer):
    def check(self) -> None:
        super().check()
        expect(
            self.recurrent.units == 3 * self.recurrent.depth,
            f"tensor {self.recurrent.weights[0]} should have three rows for each column",
        )

    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        new = np.split(projected_input, 3, axis=1)
        old = np.split(self.recurrent.apply(states[0], values), 3, axis=1)
        update, reset = logistic(new[0] + old[0]), logistic(new[1] + old[1])
        return [update * states[0] + (1 - update) * np.tanh(new[2] + reset * old[2])]

    def decompose_step(self, projected_input: Value, states: Sequence[Value]) -> list[Value]:
        return [
            self.decompose_gates(projected_input, self.recurrent.decompose(states[0]), states[0])
        ]

    @staticmethod
    def decompose_gates(input_sums: Value, hidden_sums: Value, hidden: Value) -> Value:
        """Returns the next hidden state, from the products with the input and with this one."""
        new, old = input_sums.split(3, 1), hidden_sums.split(3, 1)
        update, reset = ((new[gate] + old[gate]).apply("LOGISTIC") for gate in (0, 1))
        candidate = (new[2] + reset * old[2]).apply("TANH")
        return update * hidden + (1 - update) * candidate


@operator("GRU", options="GRUOptions")
class Gru(Recurrent):
    """Gated recurrent units over x [steps, sequences, features]: the last state, or every one.

    As in ONE, whose importer drops the option `time_major`, the steps always come first.
    """

    weights: Tensor
    bias: Tensor | None
    recurrent_weights: Tensor
    recurrent_bias: Tensor | None
    hidden: Tensor
    return_sequences: bool = False

    signatures = ((_F32,), (_F32, DType.INT8, _F32, DType.INT8, _F32))
    state_inputs = ("hidden",)

    @property
    def returns_sequences(self) -> bool:
        return self.return_sequences

    def check(self) -> None:
        if self.fused_activation_function not in (Activation.NONE, Activation.TANH):
            raise UnsupportedError(f"with a fused {self.fused_activation_function.name}")
        super().check()

    def unchecked_layers(self) -> list[RecurrentLayer]:
        pairs = [(self.weights, self.bias), (self.recurrent_weights, self.recurrent_bias)]
        # Circle's names for the two suggest the other order, and some files go by the names.
        if self.weights.shape[1:] != self.x.shape[2:] == self.recurrent_weights.shape[1:]:
            pairs.reverse()
        feed, recurrent = (
            Projection(source, (weights,), (bias,) if bias else ())
            for source, (weights, bias) in zip((self.x, self.hidden), pairs, strict=True)
        )
        return [GruLayer((feed,), recurrent, Activation.TANH)]
