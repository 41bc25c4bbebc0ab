"""The gradients by which errors are weighed, against differences of the reference's results."""

import numpy as np
import pytest

from roundel import reference
from roundel.ir import DType, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import link
from roundel.passes.engine.build_helpers import int32
from roundel.quantization.weight_only.gradients import gradients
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
    "joined": lambda b, x: b.add("CONCATENATION", x, normal(2, 3, 1), x, axis=2),
    "split": _split,
    **{
        f"dense {kind.name}": lambda b, x, kind=kind: b.add(
            "FULLY_CONNECTED", x, normal(5, 4), normal(5), fused_activation_function=kind
        )
        for kind in (Activation.NONE, Activation.RELU, Activation.TANH)
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_gradient_is_the_slope(case):
    b, x = GraphBuilder(), normal(2, 3, 4, seed=5)
    model = b.model(CASES[case](b, b.add("NEG", b.input(DType.FLOAT32, x.shape))))
    linked = link(model)
    values = dict(reference.trace(linked, [x]))
    (output,) = model.main.outputs
    seed = normal(*output.shape, seed=6)
    found = dict(gradients(model.main, values, {output: seed}))[model.main.nodes[0]]

    for direction in normal(3, *x.shape, seed=7):
        ahead, behind = (reference.run(linked, [x + h * direction])[0] for h in (1e-3, -1e-3))
        slope = ((ahead - behind) * seed).sum() / 2e-3
        assert -(found * direction).sum() == pytest.approx(slope, rel=0.01, abs=0.01)
