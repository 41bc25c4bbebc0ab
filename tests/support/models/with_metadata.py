"""Small models for tests of data, and TFLite metadata to describe them with."""

from dataclasses import replace

import flatbuffers
import numpy as np

import roundel
from roundel.compiler.program import Port
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.builder import GraphBuilder


def colour_classifier():
    """A model that scores the means of red, green and blue, through trainable weights."""
    g = GraphBuilder()
    x = g.input(DType.FLOAT32, (1, 4, 4, 3), name="image")
    means = g.add("MEAN", x, Tensor.constant("axes", np.int32([1, 2])))
    weights = Tensor.constant("weights", np.eye(3, dtype=np.float32))
    return g.model(g.add("FULLY_CONNECTED", means, weights, None))


def difference(first="input_ids", second="attention_mask", *, swapped=False):
    g = GraphBuilder()
    order = (second, first) if swapped else (first, second)
    inputs = {name: g.input(DType.FLOAT32, (1, 2), name=name) for name in order}
    return g.model(g.add("SUB", inputs[first], inputs[second]))


def saved(model, path):
    roundel.Model(model).save(path)
    return path


def described(model, mean=None, deviation=None, labels=None, sample_rate=None):
    """The model, with metadata for its one input and its one output."""
    builder = flatbuffers.Builder()

    def table(offsets, numbers=()):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, number in dict(numbers).items():
            builder.PrependUint32Slot(field, number, 0)
        return builder.EndObject()

    def vector(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    given, output = {}, {}
    if mean is not None:
        floats = [builder.CreateNumpyVector(np.float32(each)) for each in (mean, deviation)]
        given[4] = vector(table({1: table(dict(enumerate(floats)))}, {0: 1}))
    if sample_rate:
        given[3] = table({1: table({}, {0: sample_rate})}, {0: 4})
    if labels:
        output[6] = vector(table({0: builder.CreateString("labels.txt")}, {2: 2}))
        model = replace(model, attachments=(("labels.txt", "\n".join(labels).encode()),))
    subgraph = table({2: vector(table(given)), 3: vector(table(output))})
    builder.Finish(table({3: vector(subgraph)}), b"M001")
    return replace(model, metadata=(("TFLITE_METADATA", bytes(builder.Output())),))


BATCH, LENGTH = Symbol("batch").dim, Symbol("length").dim


def port(*shape, dtype="float32", scale=None, zero_point=0, name="input"):
    return Port(name, DType(dtype), shape, scale, zero_point)
