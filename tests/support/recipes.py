"""Recipes to models and back in memory, without the operators' checks."""

import io

from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.recipe.grammar import parse_recipe
from roundel.formats.recipe.reader import build_model
from roundel.formats.recipe.writer import write_recipe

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
