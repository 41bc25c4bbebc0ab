"""Small recurrent networks, in the forms that PyTorch's and Keras's exporters write."""

import numpy as np

from roundel.ir import Model, Tensor
from roundel.ops import make_node
from tests.support.models.control_flow import BOOL, I32, like, subgraph
from tests.support.models.onnx_models import write_onnx
from tests.support.sketch import F32, Sketch

FEATURES, UNITS = 6, 16


def weights(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.4, 0.4, shape).astype(np.float32)


def onnx_layer(path, op, directions=1, units=UNITS, steps="t", batch=1):
    """A layer over a sequence, by default of any length."""
    rows = units * (4 if op == "LSTM" else 3)
    options = f'hidden_size = {units}, direction = "{("forward", "bidirectional")[directions - 1]}"'
    options += ", linear_before_reset = 1" if op == "GRU" else ""
    return write_onnx(
        path,
        f"g (float[{steps}, {batch}, {FEATURES}] x) => (float[?, ?, ?, {units}] y) "
        f"{{ y = {op} <{options}> (x, w, r, b) }}",
        w=weights(directions, rows, FEATURES),
        r=weights(directions, rows, units, seed=1) * (UNITS / units) ** 0.5,
        b=weights(directions, 2 * rows, seed=2),
    )


def _gates(s, x, count):
    parts = [Tensor(s.fresh_name(f"gate{n}"), F32, ()) for n in range(count)]
    return s.add_all("SPLIT", [np.array(1, np.int32), x], parts, num_splits=count)


def lstm_step(s, x, hidden, cell, forget_bias=0.0):
    bias = weights(4, UNITS, seed=2)
    bias[1] += forget_bias
    from_input = s.add("FULLY_CONNECTED", x, weights(4 * UNITS, FEATURES), bias.reshape(-1))
    from_state = s.add("FULLY_CONNECTED", hidden, weights(4 * UNITS, UNITS, seed=1), None)
    opened, forget, candidate, output = _gates(s, s.add("ADD", from_input, from_state), 4)
    kept = s.add("MUL", s.add("LOGISTIC", forget), cell)
    cell = s.add("ADD", kept, s.add("MUL", s.add("LOGISTIC", opened), s.add("TANH", candidate)))
    return s.add("MUL", s.add("LOGISTIC", output), s.add("TANH", cell)), cell


def lstm_cell(forget_bias=0.0):
    """One step, which takes and gives the hidden state and the cell state."""
    s = Sketch(dtype=F32)
    inputs = [s.input(F32, [1, width]) for width in (FEATURES, UNITS, UNITS)]
    return s.model(*lstm_step(s, *inputs, forget_bias))


def unrolled_lstm(steps):
    s = Sketch(dtype=F32)
    rows = [Tensor(f"x{n}", F32, ()) for n in range(steps)]
    rows = s.add_all("UNPACK", [s.input(F32, [steps, 1, FEATURES])], rows, num=steps, axis=0)
    state = [s.input(F32, [1, UNITS]) for _ in range(2)]
    for x in rows:
        state = lstm_step(s, x, *state)
    return s.model(state[0])


def with_row(s, stack, row, index, following):
    """Sets a row as TensorFlow's converter does, by two slices and a concatenation."""

    def vector(first, others):
        parts = s.add("RESHAPE", first, np.int32([1])), np.int32([others, others])
        return s.add("CONCATENATION", *parts, axis=0)

    rest = [None, *stack.shape[1:]]
    before = s.add("SLICE", stack, np.int32([0, 0, 0]), vector(index, -1), shape=rest)
    after = s.add("SLICE", stack, vector(following, 0), np.int32([-1, -1, -1]), shape=rest)
    row = s.add("RESHAPE", row, np.int32([1, *stack.shape[1:]]))
    # The converter declares a shape that cannot be inferred.
    s.nodes.append(make_node("CONCATENATION", [before, row, after], *like(stack), axis=0))
    return s.nodes[-1].outputs[0]


def keras_lstm(steps, stride=1):
    """A WHILE with both products in its body, which returns the whole sequence."""

    def body(s, index, stack, hidden, cell, x):
        following = s.add("ADD", index, np.array(stride, np.int32))
        hidden, cell = lstm_step(s, s.add("GATHER", x, index), hidden, cell)
        return following, with_row(s, stack, hidden, index, following), hidden, cell, x

    def test(s, index, *_):
        return [s.add("LESS", index, np.array(steps, np.int32), dtype=BOOL)]

    s = Sketch(dtype=F32)
    shapes = (steps, 1, UNITS), (1, UNITS), (1, UNITS)
    zeros = [Tensor.constant(f"zeros{n}", np.zeros(z, np.float32)) for n, z in enumerate(shapes)]
    start = Tensor.constant("start", np.zeros((), I32.numpy))
    values = [start, *zeros, s.input(F32, [steps, 1, FEATURES])]
    results = s.add_all(
        "WHILE", values, like(*values), cond_subgraph_index=1, body_subgraph_index=2
    )
    graphs = subgraph("test", values, test), subgraph("body", values, body)
    return Model((s.graph(results[1]), *graphs))
