"""Recipes to models and back in memory, without the operators' checks."""

import io

import numpy as np

from roundel.analysis.bench import random_inputs
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.recipe.grammar import parse_recipe
from roundel.formats.recipe.reader import build_model
from roundel.formats.recipe.writer import write_recipe
from tests.support.stored_outputs import is_hybrid

DENSE = """\
# y = relu(x @ w.T)
operand { name: "x" type: FLOAT32 shape { dim: 1 dim: 3 } shape_signature { dim: [-1, 3] } }
operand {
  name: "w" type: FLOAT32 shape: { dim: [2, 3] }
  filler { tag: "explicit" arg: ["1", "2", "3"], arg: "-1.5f"; }
}
operand { name: "y" type: FLOAT32 shape { dim: 1 dim: 2 } }
operation {
  type: "FullyConnected" input: "x" input: "w" input: "" output: "y"
  fullyconnected_options { activation: RELU }
}
input: "x" output: "y"
"""


def built(text, seed=0):
    return build_model(parse_recipe(text.encode()), seed)


def written(model, *, weights=False):
    file = io.BytesIO()
    write_recipe(file, model, weights=weights)
    return file.getvalue().decode()


def as_circle(model):
    return serialize(model, Dialect.CIRCLE)


def through_circle(model):
    return read_model(as_circle(model), Dialect.CIRCLE)


def assert_lossless(model):
    assert as_circle(built(written(model, weights=True))) == as_circle(model)


_NEED_POSITIVE = {"SQRT", "RSQRT", "LOG", "POW", "NON_MAX_SUPPRESSION_V5"}
#: Their activations are 4-bit or MX types, which no engine runs: they are for reading and writing.
CANNOT_RUN = {
    "CircleBatchMatMul_I4_000",
    "CircleBatchMatMul_MXINT8_000",
    "CircleBatchMatMul_U4_000",
    "FullyConnected_I4_000",
    "FullyConnected_I4_001",
}


def inputs_for(model, ports):
    operators = {node.op for graph in model.graphs for node in graph.nodes}
    rng, arrays = np.random.default_rng(0), random_inputs(ports)
    for number, array in enumerate(arrays):
        if array.dtype.kind == "f" and operators.isdisjoint(_NEED_POSITIVE):
            arrays[number] = np.asarray(rng.normal(0, 2, array.shape), array.dtype)
        elif array.dtype.kind in "iu" and ports[number].scale is None:
            plain = rng.integers(1, 100, array.shape) if array.itemsize < 4 else 1
            arrays[number] = np.full(array.shape, plain, array.dtype)
        elif array.itemsize == 1 and is_hybrid(model):
            # TFLite's weights stop at -127, and LiteRT's kernels rely on that.
            array[array.view(np.int8) == -128] = 0
    return arrays
