"""Decomposes the operators that carry state from step to step: LSTM, GRU and ATTENTION.

The gates' arithmetic comes from the operators' own decompositions. This module adds what a saved
model needs around it: unrolled steps or a WHILE loop, and resource variables for the state.
"""

from dataclasses import replace
from math import inf, sqrt

import numpy as np

from roundel.ir import Array, DType, Model, Tensor
from roundel.ops import make_node
from roundel.ops.core.declaration import require_static
from roundel.ops.core.value import Value
from roundel.ops.nn.attention import CACHE_BLOCK, Attention
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.ops.recurrent.lstm_layer import Gate, LstmLayer
from roundel.ops.recurrent.projection import Projection
from roundel.ops.recurrent.rnn import Gru, GruLayer
from roundel.passes.engine.build_helpers import floats, int32
from roundel.passes.engine.decompose import Expansion, expand, initial_value
from roundel.passes.engine.editor import decline, require
from roundel.passes.engine.registry import FOR_LITERT, Effect, preparation

#: A longer sequence is not unrolled, since it would become too many nodes.
_MAX_UNROLLED_STEPS = 2048


def _dense(b: Expansion, x: Tensor, product: Projection, gate: int = 0) -> Tensor:
    bias = product.biases[gate] if product.biases else None
    bias = b.reshaped(bias, -1) if bias and bias.rank != 1 else bias
    return b.add("FULLY_CONNECTED", x, product.weights[gate], bias, keep_num_dims=True)


def _lstm_step(
    b: Expansion, layer: LstmLayer, x: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    """Keeps a product for each gate, so that the weights need not be concatenated."""

    def sums_of(gate: Gate) -> Value:
        number = layer.gates.index(gate)
        from_input = b.value(_dense(b, x, layer.input_projections[0], number))
        return from_input + b.value(_dense(b, hidden, layer.recurrent, number))

    new_hidden, new_cell = layer.decompose_gates(sums_of, b.value(cell))
    return new_hidden.tensor, new_cell.tensor


def _unrolled_lstm(op: SequenceLstm, b: Expansion) -> Tensor:
    (layer,), steps = op.layers, require_static(op.steps)
    assert isinstance(layer, LstmLayer)
    require(all(t.dtype is DType.FLOAT32 for t in op.node.operands), "it is not float32")
    require(0 < steps <= _MAX_UNROLLED_STEPS, "the sequence is empty or very long")
    for state, _ in layer.states:
        if state.is_variable:
            b.require_unshared(state)
    hidden, cell = (
        b.reshaped(initial_value(state) if state.is_variable else state, -1, width)
        for state, width in layer.states
    )
    outputs = []
    for x in b.value(op.x).unstack(op.time_axis):
        hidden, cell = _lstm_step(b, layer, x.tensor, hidden, cell)
        outputs.append(hidden)
    return b.add("PACK", *outputs, values_count=steps, axis=op.time_axis)


@preparation("unroll_unidirseqlstm", effect=Effect.RESULTS)
def unroll_lstm(model: Model) -> Model:
    """A float UNIDIRECTIONAL_SEQUENCE_LSTM becomes its steps, and starts afresh on each run"""
    return expand(model, SequenceLstm, _unrolled_lstm)


def _gru_step(b: Expansion, input_sums: Tensor, hidden: Tensor, recurrent: Projection) -> Tensor:
    operands = map(b.value, (input_sums, _dense(b, hidden, recurrent), hidden))
    return GruLayer.decompose_gates(*operands).tensor


def _gru_loop(op: Gru, b: Expansion) -> Tensor:
    (layer,) = op.layers
    start = b.read_state(op.hidden) if op.hidden.is_variable else op.hidden
    input_sums = _dense(b, op.x, layer.input_projections[0])
    steps = b.add("GATHER", b.value(input_sums).runtime_shape().tensor, int32(0))
    carried = [
        Tensor.constant(b.fresh_name("time"), int32(0)),
        steps,
        input_sums,
        b.reshaped(start, -1, layer.recurrent.depth),
    ]
    if op.return_sequences:
        # Any third of the sums has the shape of the output, and each step overwrites its row.
        carried.append(b.value(input_sums).split(3, 2)[0].tensor)
    # A subgraph sees only its own inputs and constants.
    computed = [t for t in (*layer.recurrent.weights, *layer.recurrent.biases) if t.data is None]
    carried += computed

    def declare_inputs(graph: Expansion) -> list[Tensor]:
        return [
            graph.input(t.dtype, t.shape, t.quantization, graph.fresh_name("in")) for t in carried
        ]

    test, body = b.subgraph(), b.subgraph()
    condition = test.finish(test.add("LESS", *declare_inputs(test)[:2], dtype=DType.BOOL))
    time, _, sums, hidden, *_ = values = declare_inputs(body)
    in_body = dict(zip(carried, values, strict=True))
    weights, biases = (
        tuple(
            in_body.get(t) or Tensor.constant(t.name, _constant_value(t), t.quantization)
            for t in tensors
        )
        for tensors in (layer.recurrent.weights, layer.recurrent.biases)
    )
    recurrent = replace(layer.recurrent, weights=weights, biases=biases)
    values[0] = body.add("ADD", time, int32(1))
    values[3] = _gru_step(body, body.add("GATHER", sums, time), hidden, recurrent)
    if op.return_sequences:
        row = body.add("EXPAND_DIMS", values[3], int32(0))
        corner = body.add("MUL", time, int32([1, 0, 0]))
        values[4] = body.add("DYNAMIC_UPDATE_SLICE", values[4], row, corner)
    results = [Tensor(b.fresh_name("loop"), t.dtype, t.shape, t.quantization) for t in carried]
    graphs = {"cond_subgraph_index": condition, "body_subgraph_index": body.finish(*values)}
    b.add_unchecked(make_node("WHILE", carried, *results, **graphs))
    b.write_state(op.hidden, results[3])
    return results[4] if op.return_sequences else b.add("EXPAND_DIMS", results[3], int32(0))


def _constant_value(tensor: Tensor) -> Array:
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
    if position.dtype is not DType.INT32:
        position = b.add("CAST", position, dtype=DType.INT32)
    query = b.reshaped(_dense(b, x, op.q_proj), 1, heads, -1, width)
    key, value = (b.reshaped(_dense(b, x, op.kv_proj, n), 1, 1, heads, width) for n in range(2))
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
    first_visible_at = int32(np.arange(op.positions) // CACHE_BLOCK * CACHE_BLOCK - 1)
    visible = b.add("LESS_EQUAL", first_visible_at, position, dtype=DType.BOOL)
    scores = b.add("SELECT_V2", visible, scores, np.array(-inf, np.float32), dtype=DType.FLOAT32)
    weighted = b.add("BATCH_MATMUL", b.add("SOFTMAX", scores, beta=1.0), caches[1])
    return _dense(b, b.reshaped(weighted, *op.x.static_shape), op.o_proj)


@preparation(FOR_LITERT, effect=Effect.ROUNDING)
def attention(model: Model) -> Model:
    """ATTENTION = its projections, rotations and products, with the caches in resource variables"""
    return expand(model, Attention, _attention_step)
