"""Builds the demo's network as it is before training."""

from math import prod

import numpy as np

from roundel.ir import DType, Model, Symbol, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding

#: Two unpadded convolutions, then a dense layer over their flattened output.
_WEIGHT_SHAPES = ((16, 3, 3, 1), (32, 3, 3, 16), (10, 4 * 4 * 32))


def untrained(seed: int = 0) -> Model:
    """Returns the network with random weights (He initialization)."""
    generator, graph = np.random.default_rng(seed), GraphBuilder()
    x = graph.input(DType.FLOAT32, [Symbol("batch").dim, 8, 8, 1], name="image")
    for number, shape in enumerate(_WEIGHT_SHAPES):
        initial = generator.normal(0, (2 / prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        weights = Tensor.constant(f"weights{number}", initial)
        bias = Tensor.constant(f"bias{number}", np.zeros(shape[0], np.float32))
        if weights.rank == 2:
            rows = graph.add("RESHAPE", x, np.array([-1, shape[1]], np.int32), name="rows")
            x = graph.add("FULLY_CONNECTED", rows, weights, bias, name="logits")
        else:
            x = graph.add(
                "CONV_2D",
                x,
                weights,
                bias,
                name=f"features{number}",
                padding=Padding.VALID,
                fused_activation_function=Activation.RELU,
            )
    scores = graph.add("SOFTMAX", x, name="digit")
    return graph.model(scores, description="Roundel's demo: handwritten digits")
