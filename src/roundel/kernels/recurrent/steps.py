"""Builds one time step of an RNN or a GRU: a matmul with the state, and an elementwise map."""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.ir import DType
from roundel.kernels.arithmetic.formulas import add, clamp, multiply
from roundel.kernels.arithmetic.transcendental import logistic, tanh
from roundel.kernels.copy import Copy
from roundel.kernels.expression import Expression
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.recurrent.projection import RecurrentWeights
from roundel.kernels.view import View, require_static
from roundel.ops.core.fused_activation import Activation
from roundel.ops.recurrent.rnn import GruLayer, RnnLayer
from roundel.ops.recurrent.sequence import float_bounds


class RecurrentStep(NamedTuple):
    """The operands of one time step. Each view has a row for each sequence."""

    weights: RecurrentWeights
    #: This step's inputs times their weights.
    input_projection: View
    states: Sequence[View]
    #: Takes a copy of the new hidden state.
    output: View


def activated(x: Expression, activation: Activation) -> Expression:
    return tanh(x) if activation is Activation.TANH else clamp(x, *float_bounds(activation))


def split(view: View, count: int) -> list[View]:
    width = require_static(view.shape[1]) // count
    return [view.sliced(1, number * width, width) for number in range(count)]


def rnn_step(layer: RnnLayer, step: RecurrentStep) -> list[Kernel]:
    def new_hidden(sums: Expression) -> Expression:
        return activated(add(sums, step.input_projection), layer.activation)

    (hidden,) = step.states
    product = step.weights.multiply(layer.recurrent, hidden, step.output, new_hidden)
    return [*product, Copy.of(step.output, hidden)]


def gru_step(layer: GruLayer, step: RecurrentStep) -> list[Kernel]:
    (hidden,) = step.states
    sums = View.scratch(DType.FLOAT32, step.input_projection.shape)
    new, old = split(step.input_projection, 3), split(sums, 3)
    update, reset = (logistic(add(new[gate], old[gate])) for gate in (0, 1))
    candidate = tanh(add(new[2], multiply(reset, old[2])))
    # 1 - logistic(x) is computed as logistic(-x), which avoids cancellation.
    input_gate = logistic(multiply(add(new[0], old[0]), -1))
    blended = add(multiply(update, hidden), multiply(input_gate, candidate))
    return [
        *step.weights.multiply(layer.recurrent, hidden, sums),
        *assign((hidden, blended), (step.output, blended)),
    ]
