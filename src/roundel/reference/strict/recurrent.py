"""Defines strict recurrent layers: the ordinary steps, with strict matmuls and activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from roundel.ir import Array
from roundel.ops.core.fused_activation import Activation
from roundel.ops.numerics.hybrid import quantize_rows
from roundel.ops.recurrent.lstm_layer import VARIANCE_FLOOR, Gate, LstmLayer
from roundel.ops.recurrent.projection import Projection, Values, real, signed
from roundel.ops.recurrent.rnn import GruLayer, RnnLayer
from roundel.ops.recurrent.sequence import Recurrent, RecurrentLayer, activated
from roundel.ops.recurrent.svdf import Svdf
from roundel.reference.strict.arithmetic import logistic, ordered_matmul, ordered_sum, rsqrt, tanh
from roundel.reference.strict.products import scale_hybrid
from roundel.reference.strict.registry import defines


def _activated(x: Array, activation: Activation) -> Array:
    return tanh(x) if activation is Activation.TANH else activated(x, activation)


class _StrictProduct(Projection):
    def apply(self, rows: Array, values: Values) -> Array:
        weights = signed(np.concatenate([values[tensor] for tensor in self.weights]))
        biases = [values[tensor].reshape(-1) for tensor in self.biases]
        bias = np.concatenate(biases) if biases else np.zeros(1, np.float32)
        if self.is_hybrid:
            steps, scales = quantize_rows(rows, asymmetric=self.asymmetric)
            exact = steps.astype(np.float64) @ weights.T
            sums = scale_hybrid(exact, scales, self.weight_scales.reshape(-1)) + bias
        else:
            sums = ordered_matmul(rows, weights.T, bias)
        return np.asarray(np.clip(sums, *self.bounds))


class _StrictRnn(RnnLayer):
    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        return [
            _activated(projected_input + self.recurrent.apply(states[0], values), self.activation)
        ]


class _StrictGru(GruLayer):
    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        new = np.split(projected_input, 3, axis=1)
        old = np.split(self.recurrent.apply(states[0], values), 3, axis=1)
        update, reset = new[0] + old[0], new[1] + old[1]
        candidate = tanh(new[2] + logistic(reset) * old[2])
        return [logistic(update) * states[0] + logistic(-update) * candidate]


class _StrictLstm(LstmLayer):
    def normalized(self, gate: Gate, sums: Array, weights: Array, bias: Array) -> Array:
        inverse_count = np.float32(1 / self.recurrent.units)
        deviations = sums - ordered_sum(sums, [1]) * inverse_count
        variance = ordered_sum(deviations * deviations, [1]) * inverse_count
        return np.asarray(deviations * rsqrt(variance + VARIANCE_FLOOR) * weights + bias)

    def gate_activation(self, sums: Array) -> Array:
        return logistic(sums)

    def candidate(self, sums: Array) -> Array:
        return _activated(sums, self.activation)

    def hidden_output(self, output_gate: Array, cell: Array) -> Array:
        return np.asarray(output_gate * _activated(cell, self.activation))


_STRICT_LAYERS: dict[type[RecurrentLayer], type[RecurrentLayer]] = {
    RnnLayer: _StrictRnn,
    GruLayer: _StrictGru,
    LstmLayer: _StrictLstm,
}


def strict_product(product: Projection) -> Projection:
    return _StrictProduct(**vars(product))


def _strict_layer(layer: RecurrentLayer) -> RecurrentLayer:
    fields: dict[str, Any] = {
        name: strict_product(value) if isinstance(value, Projection) else value
        for name, value in vars(layer).items()
    }
    strict = _STRICT_LAYERS[type(layer)](**fields)
    return replace(strict, input_projections=tuple(map(strict_product, layer.input_projections)))


@defines(Recurrent)
def _recurrent(op: Recurrent, *arrays: Array) -> Array | list[Array]:
    return op.run_layers(list(map(_strict_layer, op.layers)), arrays)


@defines(Svdf)
def _svdf(
    op: Svdf, x: Array, features: Array, weights: Array, bias: Array | None, memory: Array
) -> Array:
    """Each unit sums its filters' terms one by one, from the oldest of its first filter."""
    values = {op.feature_weights: features, op.time_weights: weights}
    kept = op.remember(memory, strict_product(op.features()).apply(x, values))
    terms = kept * real(op.time_weights, values)
    sums = np.cumsum(terms.reshape(len(x), op.units, op.rank * weights.shape[1]), axis=2)[..., -1]
    return _activated(
        sums if bias is None else sums + bias.reshape(-1), op.fused_activation_function
    )
