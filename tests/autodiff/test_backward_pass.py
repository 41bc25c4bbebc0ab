"""Gradients of activations, against finite differences of the reference's results."""

import numpy as np
import pytest

from roundel import reference
from roundel.autodiff.backward_pass import BackwardPass
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import link
from roundel.passes.engine.build_helpers import int32
from tests.support.quantizing import normal

ANGLES = np.tile(normal(3, 2), 2)


def _split(b, x):
    halves = [Tensor(name, DType.FLOAT32, ()) for name in "ab"]
    return b.add("MUL", *b.add_all("SPLIT", [int32(2), x], halves, num_splits=2))


def _centred(b, x):
    return b.add("SUB", x, b.add("MEAN", x, int32([-1]), keep_dims=True))


CASES = {
    "broadcast": lambda b, x: b.add("ADD", b.add("SUM", x, int32([0, 1])), x),
    "centred": _centred,
    "quotient": lambda b, x: b.add("DIV", x, b.add("EXP", x)),
    "silu": lambda b, x: b.add("MUL", x, b.add("LOGISTIC", x)),
    "gelu": lambda b, x: b.add("GELU", x),
    "power": lambda b, x: b.add("POW", x, np.float32([2])),
    "softmax": lambda b, x: b.add("SOFTMAX", x, beta=0.7),
    "norm": lambda b, x: b.add("RMS_NORM", x, normal(4), epsilon=0.1),
    "rope": lambda b, x: b.add("ROPE", x, np.sin(ANGLES), np.cos(ANGLES)),
    "scores": lambda b, x: b.add("BATCH_MATMUL", x, b.add("SIN", x), adjoint_rhs=True),
    "gram": lambda b, x: b.add("BATCH_MATMUL", x, b.add("SIN", x), adjoint_lhs=True),
    "select": lambda b, x: b.add("SELECT_V2", normal(4) > 0, x, b.add("NEG", x), dtype=x.dtype),
    "turned": lambda b, x: b.add("RESHAPE", b.add("TRANSPOSE", x, int32([2, 0, 1])), int32([-1])),
    "repeated": lambda b, x: b.add("GATHER", x, int32([2, 2, 0]), axis=1),
    "joined": lambda b, x: b.add("CONCATENATION", x, b.add("SIN", x), x, axis=2),
    "mirrored": lambda b, x: b.add("MIRROR_PAD", x, int32([[0, 0], [1, 1], [2, 0]])),
    "split": _split,
    **{
        f"dense {kind.name}": lambda b, x, kind=kind: b.add(
            "FULLY_CONNECTED", x, normal(5, 4), normal(5), fused_activation_function=kind
        )
        for kind in (Activation.NONE, Activation.RELU, Activation.TANH)
    },
}


def _backward(model, x):
    """Returns the first node's gradient, the seed that gave it, and what blocked any path."""
    values = dict(reference.trace(link(model), [x]))
    values = {tensor: values[tensor] for tensor in model.main.tensors if tensor in values}
    (output,), first = model.main.outputs, model.main.nodes[0]
    seed = normal(*values[output].shape, seed=6)
    backward = BackwardPass(model, [first], list(values), [output])
    found, blocked = backward.run(values, {output: seed})
    return found.get(first.outputs[0]), seed, blocked


@pytest.mark.parametrize("batch", [2, Symbol("batch").dim], ids=["static", "symbolic"])
@pytest.mark.parametrize("case", CASES)
def test_a_gradient_is_the_slope(case, batch):
    b, x = GraphBuilder(), normal(2, 3, 4, seed=5)
    model = b.model(CASES[case](b, b.add("NEG", b.input(DType.FLOAT32, [batch, 3, 4]))))
    linked = link(model)
    found, seed, blocked = _backward(model, x)

    assert not blocked
    for direction in normal(3, *x.shape, seed=7):
        ahead, behind = (reference.run(linked, [x + h * direction])[0] for h in (1e-3, -1e-3))
        slope = ((ahead - behind) * seed).sum() / 2e-3
        assert -(found * direction).sum() == pytest.approx(slope, rel=0.01, abs=0.01)


@pytest.mark.parametrize("kind", [Activation.RELU, Activation.TANH])
def test_a_layers_gradient_is_taken_before_its_activation(kind):
    b, x, weights = GraphBuilder(), normal(3, 4, seed=5), normal(5, 4)
    source = b.input(DType.FLOAT32, x.shape)
    model = b.model(b.add("FULLY_CONNECTED", source, weights, None, fused_activation_function=kind))
    found, seed, _ = _backward(model, x)

    linear = x @ weights.T
    slope = linear > 0 if kind is Activation.RELU else 1 - np.tanh(linear) ** 2
    np.testing.assert_allclose(found, seed * slope, atol=1e-5)


def test_a_blocked_path_is_reported_and_the_others_go_on():
    b, x = GraphBuilder(), normal(4, 4, seed=5)
    negated = b.add("NEG", b.input(DType.FLOAT32, x.shape))
    diagonal = b.add("MATRIX_DIAG", b.add("SUM", negated, int32([0])))
    found, seed, (message,) = _backward(b.model(b.add("ADD", negated, diagonal)), x)

    assert "MATRIX_DIAG" in message
    assert "has no derivative" in message
    np.testing.assert_array_equal(found, seed)
