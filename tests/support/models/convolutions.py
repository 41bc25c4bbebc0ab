"""Layers for which the compiler has faster methods than the plain GEMM."""

from roundel.compiler.pipeline import compile_declared
from roundel.ir import Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.engines import HOST_TARGETS
from tests.support.sketch import F32, I8, Sketch

VECTOR_TARGET = HOST_TARGETS[0]


def kernels_of(model, target=VECTOR_TARGET):
    return {name.split("_")[0] for name in compile_declared(link(model), TARGETS[target]).kernels}


def dense_3x3(size, depth=32, channels=32, batch=1, seed=0, **options):
    """With a residual connection where the shapes allow one."""
    sketch = Sketch(seed, F32)
    x = sketch.add("RELU", sketch.operand([batch, *size, depth]))
    y = sketch.weighted("CONV_2D", x, [channels, 3, 3, depth], **options)
    return sketch.case(sketch.add("ADD", x, y) if x.shape == y.shape else y)


def pruned(size, depth=64, channels=64, density=0.1, batch=1, seed=0):
    sketch = Sketch(seed, F32)
    weights = sketch.random(F32, [channels, 1, 1, depth])
    weights *= sketch.rng.random(weights.shape) < density
    x, bias = sketch.operand([batch, *size, depth]), sketch.random(F32, [channels])
    y = sketch.add("CONV_2D", x, Tensor.constant("weights", weights), bias)
    return sketch.case(sketch.add("MUL", y, sketch.operand(y.shape)))


def expanding(size, dtype=I8):
    sketch = Sketch(3, dtype)
    x = sketch.weighted("CONV_2D", sketch.operand([1, *size, 8]), [96, 1, 1, 8])
    x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 96])
    return sketch.case(sketch.weighted("CONV_2D", x, [8, 1, 1, 96]))
