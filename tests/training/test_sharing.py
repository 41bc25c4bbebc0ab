"""Trained weights reach every graph that shares them, and every format that they are saved in."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.ir import Graph, Model, Signature, Tensor
from roundel.ops import make_node
from tests.support.sketch import F32, Sketch
from tests.support.training import changed, labelled, perceptron, train, weights_of

X, CLASSES = labelled()
FIRST, SECOND, OTHER = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
ZEROS, ONES, BIAS = np.zeros(4, np.float32), np.ones(4, np.float32), OTHER[0]


def chain(prefix, *layers):
    """Each layer is a matrix with a bias, or a vector to multiply by after a TANH."""
    s = Sketch(0, F32)
    x = s.input(F32, [1, 4])
    for n, layer in enumerate(layers):
        constants = [Tensor.constant(f"{prefix}{n}_{k}", v.copy()) for k, v in enumerate(layer)]
        if len(layer) == 2:
            x = s.add("FULLY_CONNECTED", x, *constants)
        else:
            x = s.add("MUL", s.add("TANH", x), *constants)
    return s.model(x).main


def with_signatures(*graphs):
    signatures = (
        Signature(f"s{n}", n, (("x", graph.inputs[0]),), (("y", graph.outputs[0]),))
        for n, graph in enumerate(graphs)
    )
    return roundel.Model(Model(graphs, signatures=tuple(signatures)))


def test_a_signature_with_equal_layers_gets_the_trained_ones(tmp_path):
    layers = (ONES,), (FIRST, ZEROS), (ONES,), (FIRST, ZEROS), (SECOND, BIAS)
    model = with_signatures(chain("a", *layers), chain("b", *layers))
    result = train(model, X, CLASSES, learning_rate=0.1, epochs=2)
    result.save(tmp_path / "trained.tflite")
    assert all(changed(model, result.model))
    first, second = (
        roundel.Session(tmp_path / "trained.tflite", signature=key, engine="reference").run(X[:1])
        for key in ("s0", "s1")
    )
    np.testing.assert_array_equal(first, second)
    graphs = ir_of(tmp_path / "trained.tflite").graphs
    stored = [[t for t in graph.tensors if t.is_constant] for graph in graphs]
    assert [t.data.ctypes.data for t in stored[0]] == [t.data.ctypes.data for t in stored[1]]
    assert all(t.name.startswith("b") for t in stored[1])


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([(FIRST, ZEROS), (OTHER, ZEROS)], [1, 1, 0, 0]),
        ([(OTHER, BIAS), (ONES,)], [0, 0, 0]),
        ([(SECOND, ZEROS), (BIAS,)], [1, 0, 0]),
        ([(ONES,)], [0]),
    ],
)
def test_constants_that_are_equal_by_chance_stay(layers, expected):
    main = chain("a", (ONES,), (FIRST, ZEROS), (SECOND, BIAS), (ONES,))
    model = with_signatures(main, chain("b", *layers))
    assert changed(model, train(model, X, CLASSES).model) == [1] * 6 + expected


def test_a_called_graph_shares_its_gradient_with_the_caller():
    outer, inner = chain("a", (FIRST, BIAS)), chain("b", (FIRST, BIAS))
    y = Tensor("y", F32, (1, 4))
    call = replace(make_node("CALL", outer.outputs, subgraph=1), outputs=(y,))
    nested = Model((Graph(outer.inputs, (y,), (*outer.nodes, call)), inner))
    s, shared = Sketch(0, F32), outer.nodes[0].inputs[1:]
    x = s.add("FULLY_CONNECTED", s.input(F32, [1, 4]), *shared)
    flat = s.model(s.add("FULLY_CONNECTED", x, *shared))
    found, expected = (
        weights_of(train(roundel.Model(m), X, CLASSES, optimizer="sgd", learning_rate=0.1).model)
        for m in (nested, flat)
    )
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


def test_a_recipe_keeps_the_trained_weights(tmp_path):
    s = Sketch(0, F32)
    model = roundel.Model(s.model(s.weighted("CONV_2D", s.input(F32, [1, 1, 1, 4]), [3, 1, 1, 4])))
    result = train(model, X.reshape(-1, 1, 1, 4), CLASSES)
    result.save(tmp_path / "trained.recipe")
    assert not any(changed(result.model, tmp_path / "trained.recipe"))


def test_a_recipe_without_weights_does_not_replace_its_source(tmp_path):
    perceptron().save(path := tmp_path / "model.recipe", weights=True)
    with pytest.raises(roundel.OptionError, match="would destroy its source"):
        roundel.convert(path, path)
