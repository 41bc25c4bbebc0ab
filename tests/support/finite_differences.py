"""Builds a graph's backward pass, and judges it by finite differences."""

from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.autodiff.reverse_mode import gradients
from roundel.ir import DType, Graph
from roundel.ir.analysis import remove_dead_nodes
from roundel.ops.core.builder import GraphBuilder
from roundel.training.unrolling import unrolled

_STEP = 2**-8


def gradient_graph(graph):
    """Takes the inputs and a gradient for each output. Gives one for each float input."""
    sources = [tensor for tensor in graph.inputs if tensor.dtype is DType.FLOAT32]
    plain, tape = unrolled(graph, graph.inputs, sources), GraphBuilder("step", require_shapes=True)
    tape.nodes += plain.nodes
    given = [replace(tensor, data=None) for tensor in plain.outputs]
    seeds = dict(zip(plain.outputs, map(tape.value, given), strict=True))
    found = dict(gradients(tape, seeds, sources))
    results = tuple((found.get(t) or tape.zeros(t.shape)).tensor for t in sources)
    return remove_dead_nodes(Graph((*graph.inputs, *given), results, tuple(tape.nodes)))


def _flat(arrays):
    return np.concatenate([array.reshape(-1) for array in arrays]).astype(np.float64)


def check_by_differences(graph, values, rng):
    """Along a random direction for each input, at the outputs that meet no kink on the way."""
    backward, outputs = gradient_graph(graph), reference.run(graph, values)
    plain = unrolled(graph, graph.inputs, graph.inputs)
    middle = _flat(outputs)
    np.testing.assert_allclose(_flat(reference.run(plain, values)), middle, 1e-4, 1e-4)
    floats = [n for n, value in enumerate(values) if value.dtype == np.float32]
    directions = {n: rng.uniform(-1, 1, values[n].shape) for n in floats}
    smooth, slopes = np.ones(middle.shape, bool), {}
    for n, direction in directions.items():
        low, high = (
            _flat(reference.run(graph, [*values[:n], np.float32(moved), *values[n + 1 :]]))
            for moved in (values[n] - _STEP * direction, values[n] + _STEP * direction)
        )
        slopes[n] = (high - low) / (2 * _STEP)
        smooth &= np.abs(high + low - 2 * middle) / _STEP < 0.02 * np.abs(slopes[n]) + 0.002
    weights = rng.normal(size=middle.shape) * smooth
    parts = np.split(weights, np.cumsum([output.size for output in outputs])[:-1])
    given = [np.float32(part).reshape(y.shape) for part, y in zip(parts, outputs, strict=True)]
    found = reference.run(backward, [*values, *given])
    rounding = np.linalg.norm(weights * (np.abs(middle) + 1)) * 2**-22 / _STEP
    for n, gradient in zip(floats, found, strict=True):
        terms = weights * slopes[n]
        error = abs(np.sum(gradient * directions[n]) - terms.sum())
        assert error <= 0.005 * np.linalg.norm(terms) + rounding, f"input {n} of {graph.nodes[-1]}"
    return smooth.mean()
