"""Builds one time step of an LSTM, in floats or in integers."""

from math import inf

from roundel.ir import DType
from roundel.kernels.arithmetic import transcendental
from roundel.kernels.arithmetic.fixed_point_functions import rsqrt_mantissa, rsqrt_shift
from roundel.kernels.arithmetic.formulas import add, clamp, multiply, rsqrt, subtract
from roundel.kernels.arithmetic.requantize import Requantizer, bounded, scaled
from roundel.kernels.arithmetic.shifts import product_over_power_of_two
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.recurrent import gemmlowp_activations, lut_activations
from roundel.kernels.recurrent.projection import Accumulate
from roundel.kernels.recurrent.steps import RecurrentStep, activated, split
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.view import View
from roundel.lang import I32, Value, select
from roundel.lang.targets import Isa
from roundel.ops.numerics.fixed_point import Multiplier
from roundel.ops.recurrent.integer_lstm import GATE_FRACTION_BITS, IntegerLstmLayer
from roundel.ops.recurrent.lstm_layer import VARIANCE_FLOOR, Gate, LstmLayer


class FloatLstmStep:
    """Builds the expression of each new state, and collects the kernels that must run before."""

    #: What the sums of a gate saturate at.
    sum_limits: tuple[float, float] = (-inf, inf)

    def __init__(self, layer: LstmLayer, step: RecurrentStep) -> None:
        self.layer, self.step = layer, step
        self.kernels: list[Kernel] = []
        self.sums = step.input_projection
        if not step.weights.projects_each_step:
            self.sums = View.scratch(self.sums.dtype, self.sums.shape)

    def build(self) -> list[Kernel]:
        layer, (weights, input_projection, (hidden, cell), output) = self.layer, self.step
        self.kernels += weights.multiply(
            layer.recurrent, hidden, self.sums, Accumulate(input_projection, self.sum_limits)
        )
        forget = self.gate_value(Gate.FORGET, cell)
        if Gate.INPUT in layer.gates:
            input_gate = self.gate_value(Gate.INPUT, cell)
        else:
            input_gate = add(multiply(forget, -1), layer.gate_one)
        new_cell = self.next_cell(forget, cell, input_gate, self.gate_value(Gate.CELL, cell))
        new_hidden = self.next_hidden(self.gate_value(Gate.OUTPUT, new_cell), new_cell)
        if layer.projection is None:
            states = assign((cell, new_cell), (hidden, new_hidden), (output, new_hidden))
            return [*self.kernels, *states]
        unprojected = View.scratch(hidden.dtype, cell.shape)
        return [
            *self.kernels,
            *assign((cell, new_cell), (unprojected, new_hidden)),
            *weights.multiply(layer.projection, unprojected, hidden),
            Copy.of(hidden, output),
        ]

    def gate_value(self, gate: Gate, cell: Expression) -> Expression:
        """Returns a gate after its peephole, layer norm and activation."""
        layer = self.layer
        sums: Expression = split(self.sums, len(layer.gates))[layer.gates.index(gate)]
        if gate in layer.peepholes:
            sums = self.saturate(add(sums, self.peephole(gate, cell)))
        if gate in layer.norms:
            weights, bias = map(self.step.weights.vector, layer.norms[gate])
            sums = self.saturate(self.layer_norm(gate, sums, weights, bias))
        return self.candidate(sums) if gate is Gate.CELL else self.sigmoid(sums)

    def materialize(self, values: Expression) -> View:
        """Adds a kernel that stores an expression in scratch, and returns the scratch."""
        view = View.scratch(self.sums.dtype, self.step.states[1].shape)
        self.kernels += assign((view, values))
        return view

    def row_sums(self, values: View, term: Expression, result: Expression) -> View:
        """Adds a kernel that sums `term` over each row, and returns the column of `result`."""
        dtype = DType.FLOAT32 if values.dtype is DType.FLOAT32 else DType.INT64
        column = View.scratch(dtype, (values.shape[0], 1))
        reducer = Reducer(ReduceOp.SUM, term, wide=True)
        self.kernels.append(Reduce.of(reducer, values, [1], Epilogue.of(column, result)))
        return column

    def saturate(self, sums: Expression) -> Expression:
        return clamp(sums, *self.sum_limits)

    def peephole(self, gate: Gate, cell: Expression) -> Expression:
        return multiply(cell, self.step.weights.real(self.layer.peepholes[gate]))

    def layer_norm(self, gate: Gate, sums: Expression, weights: View, bias: View) -> Expression:
        values, average = self.materialize(sums), multiply(RESULT, 1 / self.layer.recurrent.units)
        mean = self.row_sums(values, RESULT, average)
        square = multiply(subtract(RESULT, mean), subtract(RESULT, mean))
        inverse = self.row_sums(values, square, rsqrt(add(average, VARIANCE_FLOOR)))
        return add(multiply(multiply(subtract(values, mean), inverse), weights), bias)

    def sigmoid(self, sums: Expression) -> Expression:
        return transcendental.logistic(sums)

    def candidate(self, sums: Expression) -> Expression:
        return activated(sums, self.layer.activation)

    def next_cell(
        self, forget: Expression, cell: View, input_gate: Expression, candidate: Expression
    ) -> Expression:
        total = add(multiply(forget, cell), multiply(input_gate, candidate))
        return clamp(total, *self.layer.cell_bounds)

    def next_hidden(self, output_gate: Expression, cell: Expression) -> Expression:
        return multiply(output_gate, activated(cell, self.layer.activation))


@Formula
def _mean(_: Isa, total: Value, count: int) -> Value:
    """Returns the mean, with 10 fractional bits."""
    return (total << 10) // count


@Formula
def _variance(_: Isa, squares: Value, mean: Value, count: int, least: int) -> Value:
    variance = (squares * (2**20 // count) - mean * mean) >> 20
    return select(variance < 1, least, variance)


@Formula
def _weighted_deviation(isa: Isa, weights: Value, bias: Value, *wide: Value) -> Value:
    x, mean, mantissa, shift = (value.to(I32) for value in wide)
    deviation = isa.rounding_shift(isa.high_multiply((x << 10) - mean, mantissa), shift)
    return isa.rounding_shift(deviation * weights + bias, x.builder.constant(I32, 10))


def _scaled_product(a: Expression, b: Expression, multiplier: Multiplier) -> Expression:
    bits = 1 - multiplier.exponent.item()
    if multiplier.mantissa.item() == 2**30 and 2 <= bits <= 30:
        return product_over_power_of_two(a, b, bits)
    return scaled(multiply(a, b), multiplier)


class IntegerLstmStep(FloatLstmStep):
    """Replaces each float operation by its fixed-point form, with int16 gates."""

    layer: IntegerLstmLayer
    sum_limits = DType.INT16.limits

    def peephole(self, gate: Gate, cell: Expression) -> Expression:
        products = multiply(cell, self.step.weights.vector(self.layer.peepholes[gate]))
        # The clamp keeps the sum that follows from wrapping.
        return clamp(scaled(products, self.layer.peephole_multiplier(gate)), -(2**16), 2**16)

    def layer_norm(self, gate: Gate, sums: Expression, weights: View, bias: View) -> Expression:
        count, least = self.layer.recurrent.units, self.layer.least_variance(gate)
        values = self.materialize(sums)
        mean = self.row_sums(values, RESULT, _mean(RESULT, count))
        variance = self.row_sums(
            values, multiply(RESULT, RESULT), _variance(RESULT, mean, count, least)
        )
        mantissa, shift = (View.scratch(DType.INT32, mean.shape) for _ in range(2))
        self.kernels += assign((mantissa, rsqrt_mantissa(variance)), (shift, rsqrt_shift(variance)))
        weighted = _weighted_deviation(weights, bias, values, mean, mantissa, shift)
        return scaled(weighted, self.layer.norm_multiplier(gate))

    def sigmoid(self, sums: Expression) -> Expression:
        if self.layer.is_plain:
            return lut_activations.logistic(sums)
        return gemmlowp_activations.logistic(sums)

    def _tanh(self, x: Expression, fraction_bits: int) -> Expression:
        if self.layer.is_plain:
            return lut_activations.tanh(x, 2.0**-fraction_bits)
        return gemmlowp_activations.tanh(x, fraction_bits)

    def candidate(self, sums: Expression) -> Expression:
        return self._tanh(sums, GATE_FRACTION_BITS)

    def next_cell(
        self, forget: Expression, cell: View, input_gate: Expression, candidate: Expression
    ) -> Expression:
        forget_multiplier, input_multiplier = self.layer.cell_multipliers()
        retained = _scaled_product(forget, cell, forget_multiplier)
        added = _scaled_product(input_gate, candidate, input_multiplier)
        return bounded(add(retained, self.saturate(added)), self.layer.cell_bounds)

    def next_hidden(self, output_gate: Expression, cell: Expression) -> Expression:
        layer, hidden = self.layer, self.layer.unprojected
        rescaling = Requantizer(layer.hidden_multiplier(), hidden.zero_point, hidden.dtype.limits)
        return rescaling.of(multiply(output_gate, self._tanh(cell, layer.cell_fraction_bits)))
