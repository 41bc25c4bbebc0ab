"""Operators that carry state from step to step, spelled out."""

from dataclasses import replace
from math import inf, sqrt

import numpy as np

from roundel.ir import Array, DType, Model, Tensor
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.declaration import require_static
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.attention import CACHE_BLOCK, Attention
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.ops.recurrent.lstm_layer import VARIANCE_FLOOR, Gate, LstmLayer
from roundel.ops.recurrent.projection import Projection
from roundel.ops.recurrent.rnn import Gru
from roundel.passes.engine.build_helpers import floats, int32
from roundel.passes.engine.decompose import Expansion, expand, initial_value
from roundel.passes.engine.editor import decline, require
from roundel.passes.engine.registry import FOR_LITERT, Effect, preparation

#: A longer sequence would become more nodes than any engine cares for.
_MOST_UNROLLED_STEPS = 2048


def _dense(b: Expansion, x: Tensor, product: Projection, gate: int = 0) -> Tensor:
    bias = product.biases[gate] if product.biases else None
    bias = b.reshaped(bias, -1) if bias and bias.rank != 1 else bias
    return b.add("FULLY_CONNECTED", x, product.weights[gate], bias, keep_num_dims=True)


def _clipped(b: Expansion, x: Tensor, bounds: tuple[float, float]) -> Tensor:
    low, high = bounds
    return x if high == inf else b.add("MAXIMUM", b.add("MINIMUM", x, floats(high)), floats(low))


def _lstm_step(
    b: Expansion, layer: LstmLayer, x: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    def activated(y: Tensor) -> Tensor:
        return y if layer.activation is Activation.NONE else b.add(layer.activation.name, y)

    def opened(gate: Gate, cell: Tensor) -> Tensor:
        number = layer.gates.index(gate)
        fed = _dense(b, x, layer.feeds[0], number)
        sums = b.add("ADD", fed, _dense(b, hidden, layer.recurrent, number))
        if gate in layer.peepholes:
            sums = b.add("ADD", sums, b.add("MUL", cell, b.reshaped(layer.peepholes[gate], -1)))
        if gate in layer.norms:
            weights, bias = (b.reshaped(tensor, -1) for tensor in layer.norms[gate])
            sums = b.add("SUB", sums, b.add("MEAN", sums, int32([1]), keep_dims=True))
            variance = b.add("MEAN", b.add("SQUARE", sums), int32([1]), keep_dims=True)
            sums = b.add(
                "MUL", sums, b.add("RSQRT", b.add("ADD", variance, floats(VARIANCE_FLOOR)))
            )
            sums = b.add("ADD", b.add("MUL", sums, weights), bias)
        return activated(sums) if gate is Gate.CELL else b.add("LOGISTIC", sums)

    forget = opened(Gate.FORGET, cell)
    admit = (
        opened(Gate.INPUT, cell) if Gate.INPUT in layer.gates else b.add("SUB", floats(1), forget)
    )
    cell = b.add("ADD", b.add("MUL", forget, cell), b.add("MUL", admit, opened(Gate.CELL, cell)))
    cell = _clipped(b, cell, layer.cell_bounds)
    output = b.add("MUL", opened(Gate.OUTPUT, cell), activated(cell))
    if layer.projection:
        output = _clipped(b, _dense(b, output, layer.projection), layer.projection.bounds)
    return output, cell


def _unrolled_lstm(op: SequenceLstm, b: Expansion) -> Tensor:
    (layer,), steps = op.layers, require_static(op.steps)
    assert isinstance(layer, LstmLayer)
    require(all(t.dtype is DType.FLOAT32 for t in op.node.operands), "it is not float32")
    require(0 < steps <= _MOST_UNROLLED_STEPS, "the sequence is empty or very long")
    for state, _ in layer.states:
        if state.is_variable:
            b.require_unshared(state)
    hidden, cell = (
        b.reshaped(initial_value(state) if state.is_variable else state, -1, width)
        for state, width in layer.states
    )
    outputs = []
    for x in b.parts("UNPACK", steps, op.x, num=steps, axis=op.time_axis):
        hidden, cell = _lstm_step(b, layer, x, hidden, cell)
        outputs.append(hidden)
    return b.add("PACK", *outputs, values_count=steps, axis=op.time_axis)


@preparation("unroll_unidirseqlstm", effect=Effect.RESULTS)
def unroll_lstm(model: Model) -> Model:
    """A float UNIDIRECTIONAL_SEQUENCE_LSTM becomes its steps, and starts afresh on each run"""
    return expand(model, SequenceLstm, _unrolled_lstm)


def _gru_step(b: Expansion, fed: Tensor, hidden: Tensor, recurrent: Projection) -> Tensor:
    new, old = (
        b.parts("SPLIT", 3, int32(1), sums, num_splits=3)
        for sums in (fed, _dense(b, hidden, recurrent))
    )
    update, reset = (b.add("LOGISTIC", b.add("ADD", new[n], old[n])) for n in range(2))
    candidate = b.add("TANH", b.add("ADD", new[2], b.add("MUL", reset, old[2])))
    admitted = b.add("MUL", b.add("SUB", floats(1), update), candidate)
    return b.add("ADD", b.add("MUL", update, hidden), admitted)


def _gru_loop(op: Gru, b: Expansion) -> Tensor:
    (layer,) = op.layers
    start = b.read_state(op.hidden) if op.hidden.is_variable else op.hidden
    fed = _dense(b, op.x, layer.feeds[0])
    steps = b.add(
        "GATHER",
        b.add("SHAPE", fed, dtype=DType.INT32, out_type=INDEX_CODES[DType.INT32]),
        int32(0),
    )
    carried = [
        Tensor.constant(b.fresh_name("time"), int32(0)),
        steps,
        fed,
        b.reshaped(start, -1, layer.recurrent.depth),
        # Any third of the sums has the shape of the output, and each step overwrites its row.
        *b.parts("SPLIT", 3, int32(2), fed, num_splits=3)[: op.return_sequences],
    ]
    # A subgraph sees only its own inputs and constants.
    computed = [t for t in (*layer.recurrent.weights, *layer.recurrent.biases) if t.data is None]
    carried += computed

    def entered(graph: Expansion) -> list[Tensor]:
        return [
            graph.input(t.dtype, t.shape, t.quantization, graph.fresh_name("in")) for t in carried
        ]

    test, body = b.subgraph(), b.subgraph()
    condition = test.finish(test.add("LESS", *entered(test)[:2], dtype=DType.BOOL))
    time, _, sums, hidden, *_ = values = entered(body)
    own = dict(zip(carried, values, strict=True))
    weights, biases = (
        tuple(own.get(t) or Tensor.constant(t.name, _value(t), t.quantization) for t in tensors)
        for tensors in (layer.recurrent.weights, layer.recurrent.biases)
    )
    recurrent = replace(layer.recurrent, weights=weights, biases=biases)
    values[0] = body.add("ADD", time, int32(1))
    values[3] = _gru_step(body, body.add("GATHER", sums, time), hidden, recurrent)
    if op.return_sequences:
        row, corner = (
            body.add("EXPAND_DIMS", values[3], int32(0)),
            body.add("MUL", time, int32([1, 0, 0])),
        )
        values[4] = body.add("DYNAMIC_UPDATE_SLICE", values[4], row, corner)
    results = [Tensor(b.fresh_name("loop"), t.dtype, t.shape, t.quantization) for t in carried]
    graphs = {"cond_subgraph_index": condition, "body_subgraph_index": body.finish(*values)}
    b.add_unchecked(make_node("WHILE", carried, *results, **graphs))
    b.write_state(op.hidden, results[3])
    return results[4] if op.return_sequences else b.add("EXPAND_DIMS", results[3], int32(0))


def _value(tensor: Tensor) -> Array:
    if tensor.value is None:
        decline(f"{tensor.name!r} is not a plain constant")
    return tensor.value


@preparation(FOR_LITERT, effect=Effect.ROUNDING)
def gru(model: Model) -> Model:
    """GRU = a WHILE over its steps, with any lasting state in a resource variable"""
    return expand(model, Gru, _gru_loop)


def _attention_step(op: Attention, b: Expansion) -> Tensor:
    _, rows, heads, width = op.keys.static_shape
    x, position = b.reshaped(op.x, 1, -1), b.reshaped(op.position, 1)
    position = (
        position if position.dtype is DType.INT32 else b.add("CAST", position, dtype=DType.INT32)
    )
    query = b.reshaped(_dense(b, x, op.asking), 1, heads, -1, width)
    key, value = (b.reshaped(_dense(b, x, op.inward, n), 1, 1, heads, width) for n in range(2))
    sines, cosines = (b.reshaped(table, width) for table in (op.sines, op.cosines))
    query, key = (b.add("ROPE", y, sines, cosines) for y in (query, key))
    corner, caches = b.add("MUL", position, int32([0, 1, 0, 0])), []
    for state, row in ((op.keys, key), (op.values, value)):
        b.require_unshared(state)
        old = b.read_state(state) if state.is_variable or state.data is not None else state
        cache = b.add("DYNAMIC_UPDATE_SLICE", old, row, corner)
        b.write_state(state, cache)
        if rows > op.positions:
            cache = b.add("SLICE", cache, int32([0] * 4), int32([1, op.positions, heads, width]))
        caches.append(b.add("TRANSPOSE", cache, int32([0, 2, 1, 3])))
    scores = b.add("BATCH_MATMUL", query, caches[0], adjoint_rhs=True)
    mask = b.add("SLICE", b.reshaped(op.mask, -1), int32([0]), int32([op.positions]))
    scores = b.add("ADD", b.add("MUL", scores, floats(1 / sqrt(width))), mask)
    # A block of the caches comes into view one step before the position reaches it.
    openings = int32(np.arange(op.positions) // CACHE_BLOCK * CACHE_BLOCK - 1)
    seen = b.add("LESS_EQUAL", openings, position, dtype=DType.BOOL)
    scores = b.add("SELECT_V2", seen, scores, np.array(-inf, np.float32), dtype=DType.FLOAT32)
    mixed = b.add("BATCH_MATMUL", b.add("SOFTMAX", scores, beta=1.0), caches[1])
    return _dense(b, b.reshaped(mixed, *op.x.static_shape), op.outward)


@preparation(FOR_LITERT, effect=Effect.ROUNDING)
def attention(model: Model) -> Model:
    """ATTENTION = its projections, rotations and products, with the caches in resource variables"""
    return expand(model, Attention, _attention_step)
