"""Small models and data to train on."""

from functools import partial

import flatbuffers
import numpy as np

import roundel
from roundel.api.model import ir_of
from roundel.ops.core.value import int32s
from tests.support.sketch import F32, Sketch

#: Most of what training does around a step is the same for both engines, and this compiles nothing.
train = partial(roundel.train, engine="reference")


def dense(s, x, units, name, activation=0):
    return s.weighted(
        "FULLY_CONNECTED", x, [units, x.shape[-1]], name=name, fused_activation_function=activation
    )


def perceptron(ending="SOFTMAX", rows=1, between=None):
    """A model from 4 features to 3 results."""
    s = Sketch(0, F32)
    x = dense(s, s.input(F32, [rows, 4], name="features"), 5, "hidden", 1)
    x = dense(s, between(s, x) if between else x, 3, "head")
    return roundel.Model(s.model(s.add(ending, x) if ending else x))


def convolutional():
    """A model of operators that onert trains too, with a batch of 1 written into a RESHAPE."""
    s = Sketch(1, F32)
    x = s.weighted("CONV_2D", s.input(F32, [1, 8, 8, 2]), [6, 3, 3, 2], fused_activation_function=1)
    x = s.add("ADD", s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 6]), x)
    x = s.add("MAX_POOL_2D", x, filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    x = s.weighted("CONV_2D", x, [4, 3, 3, 6], stride_h=2, stride_w=2, fused_activation_function=3)
    x = dense(s, s.add("RESHAPE", x, int32s([1, 16])), 3, "head")
    return roundel.Model(s.model(s.add("SOFTMAX", x)))


def labelled(count=10, shape=(4,), seed=0):
    """Samples whose class is which of their first three values is greatest."""
    x = np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
    return x, x.reshape(count, -1)[:, :3].argmax(1)


def weights_of(model):
    """The float constants, in the order that nodes read them."""
    read = (t for graph in ir_of(model).graphs for node in graph.nodes for t in node.operands)
    return [t.value for t in read if t.dtype is F32 and t.value is not None]


def changed(before, after):
    pairs = zip(weights_of(before), weights_of(after), strict=True)
    return [not np.array_equal(*pair) for pair in pairs]


def training_metadata():
    """Adam at 0.25, mean squared error summed, 3 epochs of batches of 5, and only node 1."""
    builder = flatbuffers.Builder()
    positions = builder.CreateNumpyVector(int32s([1]))
    builder.StartObject(4)
    for field, value in enumerate([0.25, 0.5, 0.75, 0.125]):
        builder.PrependFloat32Slot(field, value, 0)
    adam = builder.EndObject()
    builder.StartObject(11)
    for field, byte in {1: 1, 2: 2, 4: 2, 9: 1}.items():
        builder.PrependUint8Slot(field, byte, 0)
    builder.PrependUOffsetTRelativeSlot(3, adam, 0)
    builder.PrependInt32Slot(7, 3, 0)
    builder.PrependInt32Slot(8, 5, 0)
    builder.PrependUOffsetTRelativeSlot(10, positions, 0)
    builder.Finish(builder.EndObject(), b"CTR0")
    return bytes(builder.Output())
