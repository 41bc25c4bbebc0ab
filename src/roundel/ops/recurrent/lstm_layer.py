"""Implements one time step of an LSTM cell, with its arithmetic in floats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops.core.checks import expect_quantized
from roundel.ops.core.fused_activation import apply_activation
from roundel.ops.core.value import Value
from roundel.ops.nn.norm_formulas import standardize
from roundel.ops.recurrent.projection import Projection, Values, real
from roundel.ops.recurrent.sequence import RecurrentLayer, activated, logistic

#: Keeps layer normalization from dividing by zero.
VARIANCE_FLOOR = 1e-8


class Gate(IntEnum):
    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


@dataclass(frozen=True)
class LstmLayer(RecurrentLayer):
    cell: Tensor
    #: The gates that have weights, in the order of the projections' results.
    gates: tuple[Gate, ...]
    peepholes: Mapping[Gate, Tensor]
    #: Each gate's weights and bias after layer normalization.
    norms: Mapping[Gate, tuple[Tensor, Tensor]]
    projection: Projection | None
    cell_bounds: tuple[float, float]

    @property
    def states(self) -> list[tuple[Tensor, int]]:
        return [*super().states, (self.cell, self.recurrent.units)]

    @property
    def products(self) -> list[Projection]:
        return [*super().products, *filter(None, [self.projection])]

    def check(self) -> None:
        super().check()
        recurrent = self.recurrent
        vectors = [*self.peepholes.values(), *(weights for weights, _ in self.norms.values())]
        recurrent.expect_one_per_unit(*vectors, *(bias for _, bias in self.norms.values()))
        expect_quantized(*(tensor for tensor in vectors if tensor.dtype is not DType.FLOAT32))
        last = self.projection or recurrent
        recurrent.expect_depth(last.weights[0], last.units)
        if self.projection:
            self.projection.expect_depth(recurrent.weights[0], recurrent.units)

    def step(self, projected_input: Array, states: Sequence[Array], values: Values) -> list[Array]:
        hidden, cell = states
        total = self.stored(projected_input + self.recurrent.apply(hidden, values))
        gate_sums = dict(zip(self.gates, np.split(total, len(self.gates), axis=1), strict=True))

        def gate_value(gate: Gate, cell: Array) -> Array:
            sums = gate_sums[gate]
            if gate in self.peepholes:
                sums = self.stored(sums + self.peephole_term(gate, cell, values))
            if gate in self.norms:
                weights, bias = (values[tensor].reshape(-1) for tensor in self.norms[gate])
                sums = self.stored(self.normalized(gate, sums, weights, bias))
            return self.candidate(sums) if gate is Gate.CELL else self.gate_activation(sums)

        forget = gate_value(Gate.FORGET, cell)
        input_gate = (
            gate_value(Gate.INPUT, cell) if Gate.INPUT in gate_sums else self.gate_one - forget
        )
        cell = self.update_cell(forget, cell, input_gate, gate_value(Gate.CELL, cell))
        cell = np.clip(cell, *self.cell_bounds)
        hidden = self.hidden_output(gate_value(Gate.OUTPUT, cell), cell)
        return [self.projection.apply(hidden, values) if self.projection else hidden, cell]

    @property
    def gate_one(self) -> float:
        """The value of a gate that is fully open."""
        return 1.0

    def stored(self, sums: Array) -> Array:
        return sums

    def peephole_term(self, gate: Gate, cell: Array, values: Values) -> Array:
        return np.asarray(cell * real(self.peepholes[gate], values).reshape(-1))

    def normalized(self, gate: Gate, sums: Array, weights: Array, bias: Array) -> Array:
        spread = np.sqrt(sums.var(axis=1, keepdims=True) + VARIANCE_FLOOR)
        return np.asarray((sums - sums.mean(axis=1, keepdims=True)) / spread * weights + bias)

    def gate_activation(self, sums: Array) -> Array:
        return logistic(sums)

    def candidate(self, sums: Array) -> Array:
        return activated(sums, self.activation)

    def update_cell(self, forget: Array, cell: Array, input_gate: Array, candidate: Array) -> Array:
        return np.asarray(forget * cell + input_gate * candidate)

    def hidden_output(self, output_gate: Array, cell: Array) -> Array:
        return np.asarray(output_gate * activated(cell, self.activation))

    def decompose_step(self, projected_input: Value, states: Sequence[Value]) -> list[Value]:
        hidden, cell = states
        total = projected_input + self.recurrent.decompose(hidden)
        sums = dict(zip(self.gates, total.split(len(self.gates), 1), strict=True))
        return self.decompose_gates(sums.__getitem__, cell)

    def decompose_gates(self, sums_of: Callable[[Gate], Value], cell: Value) -> list[Value]:
        """Returns the next hidden and cell states. `sums_of` gives a gate's two products, added."""

        def vector(tensor: Tensor) -> Value:
            return cell.builder.value(tensor).ravel()

        def gate_value(gate: Gate, cell: Value) -> Value:
            sums = sums_of(gate)
            if gate in self.peepholes:
                sums += cell * vector(self.peepholes[gate])
            if gate in self.norms:
                weights, bias = map(vector, self.norms[gate])
                sums = standardize(sums, [1], VARIANCE_FLOOR) * weights + bias
            if gate is Gate.CELL:
                return apply_activation(sums, self.activation)
            return sums.apply("LOGISTIC")

        forget = gate_value(Gate.FORGET, cell)
        input_gate = gate_value(Gate.INPUT, cell) if Gate.INPUT in self.gates else 1 - forget
        cell = (forget * cell + input_gate * gate_value(Gate.CELL, cell)).clip(*self.cell_bounds)
        hidden = gate_value(Gate.OUTPUT, cell) * apply_activation(cell, self.activation)
        return [self.projection.decompose(hidden) if self.projection else hidden, cell]
