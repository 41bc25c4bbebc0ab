"""Lowers RNN, GRU, LSTM and SVDF: the products of the inputs, and a loop over time."""

from collections.abc import Callable

from roundel.ir import Dim, DType, Symbol
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.arithmetic.requantize import Requantizer
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.expression import Expression
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.lowering.nn.convolution import fully_connected_operands
from roundel.kernels.lowering.registry import LoweringContext, always, lowering_candidate, lowers
from roundel.kernels.map import Map
from roundel.kernels.recurrent.lstm import FloatLstmStep, IntegerLstmStep
from roundel.kernels.recurrent.projection import Accumulate, RecurrentWeights
from roundel.kernels.recurrent.state_product import flip_parity, state_product, suits_state_product
from roundel.kernels.recurrent.steps import RecurrentStep, activated, gru_step, rnn_step
from roundel.kernels.recurrent.svdf import SvdfTimeFilter
from roundel.kernels.view import View
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.recurrent.integer_lstm import IntegerLstmLayer
from roundel.ops.recurrent.lstm import BidirectionalLstm, Lstm, SequenceLstm
from roundel.ops.recurrent.lstm_layer import LstmLayer
from roundel.ops.recurrent.projection import Projection
from roundel.ops.recurrent.rnn import BidirectionalRnn, Gru, GruLayer, Rnn, RnnLayer, SequenceRnn
from roundel.ops.recurrent.sequence import Recurrent, RecurrentLayer
from roundel.ops.recurrent.svdf import Svdf

_TIME = Symbol("time")


def _step(layer: RecurrentLayer, step: RecurrentStep) -> list[Kernel]:
    if isinstance(layer, IntegerLstmLayer):
        return IntegerLstmStep(layer, step).build()
    if isinstance(layer, LstmLayer):
        return FloatLstmStep(layer, step).build()
    if isinstance(layer, GruLayer):
        return gru_step(layer, step)
    assert isinstance(layer, RnnLayer)
    return rnn_step(layer, step)


def _accumulator_type(x: DType) -> DType:
    return x if x is DType.FLOAT32 else DType.INT32


def _outputs(op: Recurrent, context: LoweringContext) -> list[View]:
    """Returns the view that each direction's layer writes."""
    if not op.merges_outputs:
        return list(map(context.view, op.outputs))
    output, widths = context.view(op.output), [layer.recurrent.depth for layer in op.layers]
    return [output.sliced(output.rank - 1, sum(widths[:n]), w) for n, w in enumerate(widths)]


def _lower_layer(
    op: Recurrent, context: LoweringContext, layer: RecurrentLayer, output: View, time: Dim
) -> list[Action]:
    weights = RecurrentWeights(context.target, context.view)
    before: list[Action] = []
    states = []
    for tensor, width in layer.states:
        view, copies = context.state(tensor)
        states.append(view.reshaped([op.batch, width]))
        before += copies
    results = len(layer.recurrent.weights) * layer.recurrent.units

    def at_step(view: View) -> View:
        return view.at(time, op.time_axis) if op.input_rank == 3 else view

    def project(rows_of: Callable[[Projection], View], sums: View) -> list[Kernel]:
        if op.steps == 0:
            return []
        kernels = []
        for number, feed in enumerate(layer.input_projections):
            kernels += weights.multiply(
                feed, rows_of(feed), sums, Accumulate(sums if number else 0)
            )
        return kernels

    body: list[Kernel] = []
    if weights.projects_each_step:
        projected = View.scratch(_accumulator_type(op.x.dtype), (op.batch, results))
        body += project(
            lambda feed: at_step(context.view(feed.x)).reshaped([op.batch, feed.depth]), projected
        )
    else:
        whole = View.scratch(_accumulator_type(op.x.dtype), (*op.x.shape[:-1], results))
        rows, projected = op.steps * op.batch, at_step(whole)
        before += project(
            lambda feed: context.view(feed.x).reshaped([rows, feed.depth]),
            whole.reshaped([rows, results]),
        )
    if op.steps not in (0, 1):
        weights.parity = View.scratch(DType.INT32, ())
    step = RecurrentStep(
        weights, projected, states, at_step(output) if op.returns_sequences else output.at(0)
    )
    if op.steps != 0:
        body += _step(layer, step)
    if weights.parity and weights.parity in views_in(tuple(body)):
        before.append(Copy.filling(weights.parity, 0))
        body += flip_parity(weights.parity)
    loop = [Repeat(_TIME, op.steps, body)] if body else []
    if not op.returns_sequences:
        before.append(Copy.of(states[0], output.at(0)))
    return [*weights.setup, *before, *loop]


@lowers(Lstm, SequenceLstm, BidirectionalLstm, Rnn, SequenceRnn, BidirectionalRnn, Gru)
def recurrent(op: Recurrent, context: LoweringContext) -> list[Action]:
    times = _TIME.dim, op.steps - 1 - _TIME.dim
    passes = zip(op.layers, _outputs(op, context), times, strict=False)
    return [action for direction in passes for action in _lower_layer(op, context, *direction)]


@lowering_candidate(FullyConnected, priority=10, when=lambda op: not op.has_blocks)
def product_in_loop(op: FullyConnected, context: LoweringContext) -> list[Kernel] | None:
    """Lowers a product in the body of a WHILE, which is how most files hold a recurrent layer."""
    if context.parity is None:
        return None
    state, operands, make_epilogue, setup, _ = fully_connected_operands(op, context)
    if not suits_state_product(context.target, state, operands):
        return None
    return [*setup, state_product(context.target, state, operands, make_epilogue, context.parity)]


@lowers(Svdf, fuses_epilogue=always)
def svdf(op: Svdf, context: LoweringContext) -> list[Action]:
    weights = RecurrentWeights(context.target, context.view)
    memory, copies = context.state(op.memory)
    sums = View.scratch(_accumulator_type(op.x.dtype), op.output.shape)
    features = View.scratch(sums.dtype, (op.x.shape[0], op.feature_weights.shape[0]))
    product = weights.multiply(op.features(), context.view(op.x), features)
    result: Expression = add(sums, weights.vector(op.bias)) if op.bias else sums
    if op.x.dtype is DType.FLOAT32:
        over_time = weights.real(op.time_weights)
        result = activated(result, op.fused_activation_function)
    else:
        over_time = weights.vector(op.time_weights)
        requantizer = Requantizer(op.multiplier(), op.output.zero_point, op.output.dtype.limits)
        result = requantizer.of(result)
    shape = (*sums.shape, op.rank, op.time_weights.shape[1])
    views = features.reshaped(shape[:3]), memory.reshaped(shape), over_time.reshaped(shape[1:])
    time_filter = SvdfTimeFilter(*views, sums, op.memory.zero_point)
    return [*weights.setup, *copies, *product, time_filter, Map.of(context.epilogue(result))]
