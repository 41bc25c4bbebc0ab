"""Converts RNN, GRU and LSTM to a WHILE, since LiteRT's layers keep state between runs.

One product covers the inputs of all steps. A step is then a product with the state, a SPLIT into
gates and elementwise operators, which the compiler fuses into one map.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import fill, reshape_exactly
from roundel.formats.onnx.control.subgraphs import Iteration, repeat, unroll
from roundel.formats.onnx.converters.matrices import dense
from roundel.formats.onnx.registry import CONVERTERS, OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.ops.composite.padding import strided_slice
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value, int32s, stack, where

Function = Callable[[Value], Value]
#: Computes x @ weights.T + bias, as `dense` does.
Product = Callable[[Value, Value, Value | None], Value]

_MAX_UNROLLED_STEPS = 2048

#: The parameters that each activation takes, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


class Cell(NamedTuple):
    """One direction of a layer."""

    node: OnnxNode
    weights: Value
    bias: Value | None
    peepholes: Value | None
    functions: Sequence[Function]
    product: Product

    @property
    def units(self) -> int:
        return static_dim(self.weights.shape[1])

    def recurrence(self, hidden: Value, first: int, count: int) -> Value:
        """Returns the product of the state with the weights of some consecutive gates."""
        rows = {0: slice(first * self.units, (first + count) * self.units)}
        bias = self.bias and strided_slice(self.bias, rows)
        return self.product(hidden, strided_slice(self.weights, rows), bias)

    def activated(self, function: int, x: Value) -> Value:
        bound = self.node.get("clip")
        return self.functions[function](x if bound is None else x.clip(-bound, bound))


def _rnn(cell: Cell, x: Value, hidden: Value) -> list[Value]:
    return [cell.activated(0, x + cell.recurrence(hidden, 0, 1))]


def _gru(cell: Cell, x: Value, hidden: Value) -> list[Value]:
    count = 3 if cell.node.get("linear_before_reset") else 2
    new, old = x.split(3, 1), cell.recurrence(hidden, 0, count).split(count, 1)
    update, reset = (cell.activated(0, new[gate] + old[gate]) for gate in (0, 1))
    gated_hidden = reset * old[2] if count == 3 else cell.recurrence(reset * hidden, 2, 1)
    return [(1 - update) * cell.activated(1, new[2] + gated_hidden) + update * hidden]


def _lstm(cell: Cell, x: Value, hidden: Value, cell_state: Value) -> list[Value]:
    sums = (x + cell.recurrence(hidden, 0, 4)).split(4, 1)
    peepholes = cell.peepholes.split(3, 0) if cell.peepholes else None

    def gate(number: int, seen: Value) -> Value:
        total = sums[number] + seen * peepholes[number] if peepholes else sums[number]
        return cell.activated(0, total)

    input_gate = gate(0, cell_state)
    forget_gate = 1 - input_gate if cell.node["input_forget"] else gate(2, cell_state)
    cell_state = forget_gate * cell_state + input_gate * cell.activated(1, sums[3])
    return [gate(1, cell_state) * cell.functions[2](cell_state), cell_state]


_STEPS: dict[str, Callable[..., list[Value]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def _activated(node: OnnxNode, x: Value) -> Value:
    if node.op == "Affine":
        return x * float(node["alpha"]) + float(node["beta"])
    if node.op == "ScaledTanh":
        return (x * float(node["beta"])).apply("TANH") * float(node["alpha"])
    result = CONVERTERS[node.op].convert(node, x)
    assert isinstance(result, Value)
    return result


def _functions(node: OnnxNode, directions: int) -> Iterator[Function]:
    """Yields the activation functions. Those that take parameters consume them in order."""
    given = {name: iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    canonical_names = {name.lower(): name for name in _PARAMETERS}
    for name in node.get("activations") or _DEFAULT_ACTIVATIONS[node.op] * directions:
        if (op := canonical_names.get(name.lower())) is None:
            raise UnsupportedError(f"with the activation {name!r:.40}")
        parameters = {key: next(given[key], value) for key, value in _PARAMETERS[op].items()}
        yield partial(_activated, OnnxNode(node.builder, op, node.opset, parameters))


@converts(*_STEPS)
def layer(
    node: OnnxNode,
    x: Value,
    weights: Value,
    recurrent: Value,
    *optional: Value | None,
    products: Sequence[tuple[Product, Product]] = ((dense, dense),) * 2,
) -> list[Value]:
    """For each direction, `products` has that of the input and that of the state."""
    bias, lengths, hidden, cell_state, peepholes = (*optional, *[None] * 5)[:5]
    for value in (x, weights, recurrent):
        expect_rank(value.tensor, 3)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    expect(weights.shape[0] == len(backwards), f"tensor {weights.tensor} is not {direction}")
    batch_axis = 0 if node.get("layout") else 1
    x = x.moveaxis(batch_axis, 1)
    functions, per_direction = (
        list(_functions(node, len(backwards))),
        len(_DEFAULT_ACTIVATIONS[node.op]),
    )
    results = []
    for side, is_backwards in enumerate(backwards):
        recurrent_weights = recurrent.take(side)
        halves = bias and bias.take(side).reshape([2, recurrent_weights.shape[0]])
        cell = Cell(
            node,
            recurrent_weights,
            halves and halves.take(1),
            peepholes and peepholes.take(side),
            functions[side * per_direction :],
            products[side][1],
        )
        state = [
            first.take(side, 1 - batch_axis)
            if first
            else fill(x.coerce(0), [x.shape[1], cell.units])
            for first in ((hidden, cell_state) if node.op == "LSTM" else (hidden,))
        ]
        ordered = _reversed(x, lengths) if is_backwards else x
        projected = products[side][0](ordered, weights.take(side), halves and halves.take(0))
        outputs, state = _scan(cell, projected, state, lengths)
        results.append([_reversed(outputs, lengths) if is_backwards else outputs, *state])
    sequence, *finals = zip(*results, strict=True)
    joined = stack(sequence, 1).moveaxis(2, 2 * batch_axis)
    return [joined, *(stack(final, 1 - batch_axis) for final in finals)]


def _reversed(x: Value, lengths: Value | None) -> Value:
    if lengths:
        return x.apply("REVERSE_SEQUENCE", lengths, seq_dim=0, batch_dim=1)
    return x.apply("REVERSE_V2", int32s([0]))


def _scan(
    cell: Cell, x: Value, state: Sequence[Value], lengths: Value | None
) -> tuple[Value, list[Value]]:
    """Runs a cell over time. Past the end of its sequence, an entry keeps its state and gives 0."""

    def iterate(index: Value, before: Sequence[Value]) -> Iteration:
        after = _STEPS[cell.node.op](cell, x.take(index), *before)
        after = [new.reshape(old.shape) for new, old in zip(after, before, strict=True)]
        if column is None:
            return Iteration(after, after[:1])
        is_live = index < column
        next_state = [where(is_live, new, old) for new, old in zip(after, before, strict=True)]
        return Iteration(next_state, [where(is_live, after[0], 0)])

    state = [reshape_exactly(value, [x.shape[1], cell.units]) for value in state]
    count = x.builder.dim_value(x.shape[0])
    column = lengths and reshape_exactly(lengths, [x.shape[1], 1])
    if x.shape[0] != 1 and cell.node.op not in cell.node.builder.unrolled:
        final, (outputs,) = repeat(iterate, state, count)
        return outputs, final
    if not isinstance(x.shape[0], int) or not 0 < x.shape[0] <= _MAX_UNROLLED_STEPS:
        raise UnsupportedError(f"unrolled, unless it has 1 to {_MAX_UNROLLED_STEPS} fixed steps")
    final, (outputs,) = unroll(cell.node.builder, iterate, state, x.shape[0])
    return outputs, final
