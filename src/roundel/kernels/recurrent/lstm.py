"""One step of an LSTM, in floats or in integers."""

from roundel.ir import DType
from roundel.kernels.arithmetic import transcendental
from roundel.kernels.arithmetic.fixed_point_functions import rsqrt_mantissa, rsqrt_shift
from roundel.kernels.arithmetic.formulas import add, clamp, multiply, rsqrt, subtract
from roundel.kernels.arithmetic.requantize import Requantizer, bounded, scaled
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.recurrent import gemmlowp_activations, lut_activations
from roundel.kernels.recurrent.steps import RecurrentStep, activated, split
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.view import View
from roundel.lang import I32, Value, select
from roundel.lang.targets import Isa
from roundel.ops.recurrent.integer_lstm import GATE_FRACTION_BITS, IntegerLstmLayer
from roundel.ops.recurrent.lstm_layer import VARIANCE_FLOOR, Gate, LstmLayer


class FloatLstmStep:
    """Builds the expression of each new state, and gathers the kernels that must come before."""

    def __init__(self, layer: LstmLayer, step: RecurrentStep) -> None:
        self.layer, self.step = layer, step
        self.kernels: list[Kernel] = []
        self.sums = View.scratch(step.fed.dtype, step.fed.shape)

    def build(self) -> list[Kernel]:
        layer, (weights, fed, (hidden, cell), output) = self.layer, self.step
        self.kernels += weights.multiply(
            layer.recurrent, hidden, self.sums, lambda sums: self.stored(add(sums, fed))
        )
        forget = self.opened(Gate.FORGET, cell)
        if Gate.INPUT in layer.gates:
            admit = self.opened(Gate.INPUT, cell)
        else:
            admit = add(multiply(forget, -1), layer.whole)
        new_cell = self.blended(forget, cell, admit, self.opened(Gate.CELL, cell))
        new_hidden = self.released(self.opened(Gate.OUTPUT, new_cell), new_cell)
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

    def opened(self, gate: Gate, cell: Expression) -> Expression:
        layer = self.layer
        sums: Expression = split(self.sums, len(layer.gates))[layer.gates.index(gate)]
        if gate in layer.peepholes:
            sums = self.stored(add(sums, self.peek(gate, cell)))
        if gate in layer.norms:
            weights, bias = map(self.step.weights.vector, layer.norms[gate])
            sums = self.stored(self.normalized(gate, sums, weights, bias))
        return self.candidate(sums) if gate is Gate.CELL else self.share(sums)

    def kept(self, values: Expression) -> View:
        """Computes a value for each unit now."""
        view = View.scratch(self.sums.dtype, self.step.states[1].shape)
        self.kernels += assign((view, values))
        return view

    def summed(self, values: View, term: Expression, finished: Expression) -> View:
        """Computes a column now: from each row's sum of a term of its values."""
        dtype = DType.FLOAT32 if values.dtype is DType.FLOAT32 else DType.INT64
        column, folding = (
            View.scratch(dtype, (values.shape[0], 1)),
            Reducer(ReduceOp.SUM, term, wide=True),
        )
        self.kernels.append(Reduce.of(folding, values, [1], Epilogue.of(column, finished)))
        return column

    def stored(self, sums: Expression) -> Expression:
        return sums

    def peek(self, gate: Gate, cell: Expression) -> Expression:
        return multiply(cell, self.step.weights.real(self.layer.peepholes[gate]))

    def normalized(self, gate: Gate, sums: Expression, weights: View, bias: View) -> Expression:
        values, average = self.kept(sums), multiply(RESULT, 1 / self.layer.recurrent.units)
        mean = self.summed(values, RESULT, average)
        square = multiply(subtract(RESULT, mean), subtract(RESULT, mean))
        inverse = self.summed(values, square, rsqrt(add(average, VARIANCE_FLOOR)))
        return add(multiply(multiply(subtract(values, mean), inverse), weights), bias)

    def share(self, sums: Expression) -> Expression:
        return transcendental.logistic(sums)

    def candidate(self, sums: Expression) -> Expression:
        return activated(sums, self.layer.activation)

    def blended(
        self, forget: Expression, cell: View, admit: Expression, candidate: Expression
    ) -> Expression:
        total = add(multiply(forget, cell), multiply(admit, candidate))
        return clamp(total, *self.layer.cell_bounds)

    def released(self, share: Expression, cell: Expression) -> Expression:
        return multiply(share, activated(cell, self.layer.activation))


@Formula
def _mean(_: Isa, total: Value, count: int) -> Value:
    """With 10 bits of fraction."""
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


class IntegerLstmStep(FloatLstmStep):
    layer: IntegerLstmLayer

    def stored(self, sums: Expression) -> Expression:
        return clamp(sums, *DType.INT16.limits)

    def peek(self, gate: Gate, cell: Expression) -> Expression:
        products = multiply(cell, self.step.weights.vector(self.layer.peepholes[gate]))
        # The clamp keeps the sum that follows from wrapping.
        return clamp(scaled(products, self.layer.peephole_multiplier(gate)), -(2**16), 2**16)

    def normalized(self, gate: Gate, sums: Expression, weights: View, bias: View) -> Expression:
        count, least = self.layer.recurrent.units, self.layer.least_variance(gate)
        values = self.kept(sums)
        mean = self.summed(values, RESULT, _mean(RESULT, count))
        variance = self.summed(
            values, multiply(RESULT, RESULT), _variance(RESULT, mean, count, least)
        )
        mantissa, shift = (View.scratch(DType.INT32, mean.shape) for _ in range(2))
        self.kernels += assign((mantissa, rsqrt_mantissa(variance)), (shift, rsqrt_shift(variance)))
        weighted = _weighted_deviation(weights, bias, values, mean, mantissa, shift)
        return scaled(weighted, self.layer.norm_multiplier(gate))

    def share(self, sums: Expression) -> Expression:
        return (lut_activations.logistic if self.layer.is_plain else gemmlowp_activations.logistic)(
            sums
        )

    def _tanh(self, x: Expression, fraction_bits: int) -> Expression:
        return (lut_activations.tanh if self.layer.is_plain else gemmlowp_activations.tanh)(
            x, fraction_bits
        )

    def candidate(self, sums: Expression) -> Expression:
        return self._tanh(sums, GATE_FRACTION_BITS)

    def blended(
        self, forget: Expression, cell: View, admit: Expression, candidate: Expression
    ) -> Expression:
        of_kept, of_added = self.layer.cell_multipliers()
        kept = scaled(multiply(forget, cell), of_kept)
        added = scaled(multiply(admit, candidate), of_added)
        return bounded(add(kept, self.stored(added)), self.layer.cell_bounds)

    def released(self, share: Expression, cell: Expression) -> Expression:
        layer, hidden = self.layer, self.layer.unprojected
        rescaling = Requantizer(layer.hidden_multiplier(), hidden.zero_point, hidden.dtype.limits)
        return rescaling.of(multiply(share, self._tanh(cell, layer.cell_fraction_bits)))
