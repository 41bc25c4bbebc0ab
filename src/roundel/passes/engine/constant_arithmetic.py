"""Combines constants, and declines where float32 would not keep the result."""

import numpy as np

from roundel.ir import Array
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.weighted import WeightedSum
from roundel.passes.engine.affine import rewritable_constant
from roundel.passes.engine.build_helpers import floats
from roundel.passes.engine.editor import Editor, decline, require

#: Shifts that cancel by more than this factor are not merged: a model may add and subtract a large
#: number on purpose, to round a value.
_MAX_CANCELLATION = 256


def scaled(values: Array, scale: Array) -> Array:
    product = values * scale
    lost = values.any() and scale.any() and np.abs(product).max() < np.finfo(np.float32).tiny
    require(not lost, "a constant would underflow")
    return floats(product)


def shifted(first: Array, second: Array) -> Array:
    total = floats(first + second)
    before, after = (float(np.abs(values).max(initial=0)) for values in (first, total))
    require(before <= _MAX_CANCELLATION * after, "the shifts cancel")
    return total


def bias_of(g: Editor, layer: WeightedSum) -> Array:
    _, weights, bias = layer.operands
    channels = weights.shape[layer.channel_axis]
    if not isinstance(channels, int):
        decline("the channel count is dynamic")
    return np.zeros(channels, np.float32) if bias is None else g.constant(bias).reshape(-1)


def weights_of(g: Editor, layer: WeightedSum) -> Array:
    shuffled = isinstance(layer, FullyConnected) and layer.has_shuffled_weights
    require(not shuffled, "the weights are shuffled")
    return rewritable_constant(g, layer.operands[1])
