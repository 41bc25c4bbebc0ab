"""Checks the storing of a constant without its zeros."""

import numpy as np
import pytest

from roundel.errors import OptionError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import Tensor
from roundel.passes.surgery.sparsify import sparsified
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.optimizing import assert_same_results, operators
from tests.support.sketch import F32, Sketch


def densified():
    s = Sketch(dtype=F32)
    weights = np.zeros((4, 6), np.float32)
    weights[0, 1], weights[0, 5], weights[3, 2] = 1, 2, 3
    dense = s.add("DENSIFY", Tensor.constant("weights", weights))
    return s.case(s.add("ADD", s.operand([4, 6], F32), dense))


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, [1, 2, 3]),
        ({"formats": "ss", "traversal_order": (1, 0)}, [1, 3, 2]),
        ({"formats": "sd"}, [0, 1, 0, 0, 0, 2, 0, 0, 3, 0, 0, 0]),
        ({"block_size": (2,)}, [0, 1, 0, 2, 3, 0]),
        ({"block_size": (2, 2), "block_map": (0, 1)}, [0, 1, 0, 0, 0, 2, 0, 0, 0, 0, 3, 0]),
    ],
)
def test_a_sparse_constant_means_the_same(options, stored):
    model, inputs = densified()
    result, expected = sparsified(model, "weights", **options), interpret(model, inputs)
    assert result.main.nodes[0].inputs[0].data.view(np.float32).tolist() == stored
    assert_agree(interpret(result, inputs), expected)
    assert_agree(litert_reference(serialize(result, Dialect.TFLITE), inputs), expected)


def test_a_sparse_constant_stays_sparse_unless_asked():
    model, inputs = densified()
    model = sparsified(model, "weights")
    assert "DENSIFY" in operators(assert_same_results(model, inputs))
    assert "DENSIFY" not in operators(assert_same_results(model, inputs, ["fold_densify"]))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("other", {}, "no tensor"),
        ("input0", {}, "no dense constant"),
        ("weights", {"formats": "s"}, "format"),
        ("weights", {"block_size": (4,)}, "does not divide"),
        ("weights", {"block_size": (2,), "block_map": (2,)}, "block map"),
        ("weights", {"traversal_order": (0, 0)}, "traversal order"),
    ],
)
def test_what_cannot_be_sparse_is_refused(name, options, cause):
    with pytest.raises(OptionError, match=cause):
        sparsified(densified().model, name, **options)
