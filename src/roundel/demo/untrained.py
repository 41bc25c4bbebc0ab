"""The demo's network before training."""

from math import prod

import numpy as np

from roundel.ir import DType, Model, Symbol, Tensor
from roundel.ops.activation import Activation
from roundel.ops.builder import GraphBuilder
from roundel.ops.shapes import Padding

#: The filters of each unpadded convolution. The last covers all that is left of the image.
_FILTER_SHAPES = ((16, 3, 3, 1), (32, 3, 3, 16), (10, 4, 4, 32))


def untrained(seed: int = 0) -> Model:
    """With random filters, at the scale that keeps the activations' variance through a RELU."""
    generator, graph = np.random.default_rng(seed), GraphBuilder()
    x = graph.input(DType.FLOAT32, [Symbol("batch").dim, 8, 8, 1], name="image")
    for number, shape in enumerate(_FILTER_SHAPES):
        filters = generator.normal(0, (2 / prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        is_last = shape == _FILTER_SHAPES[-1]
        x = graph.add(
            "CONV_2D",
            x,
            Tensor.constant(f"filters{number}", filters),
            Tensor.constant(f"bias{number}", np.zeros(shape[0], np.float32)),
            name=f"layer{number}",
            padding=Padding.VALID,
            fused_activation_function=Activation.NONE if is_last else Activation.RELU,
        )
    logits = graph.add("RESHAPE", x, np.array([-1, 10], np.int32), name="logits")
    scores = graph.add("SOFTMAX", logits, name="digit")
    return graph.model(scores, description="Roundel's demo: handwritten digits")
