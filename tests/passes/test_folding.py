"""Checks what constant folding folds, and what it leaves compact."""

import numpy as np
import pytest

from roundel.ir import DType, Quantization, Symbol, Tensor
from roundel.ops.core.linking import link
from roundel.passes.simplify import simplify
from tests.support.engines import assert_agree, interpret
from tests.support.optimizing import assert_same_results, operators, optimized, reasons
from tests.support.sketch import F32, Sketch

BATCH = Symbol("batch", 2).dim


def ints(*numbers):
    return np.array(numbers, np.int32)


def after(s, outputs, passes=None):
    return operators(assert_same_results(*s.case(outputs), passes))


def sparse_to_dense(s):
    ones = np.ones(1, np.float32)
    return s.add(
        "SPARSE_TO_DENSE", ints([3, 4]), ints(100, 100), ones, np.array(ones[0] * 2), dtype=F32
    )


#: Each result is larger than what it is made from.
GROWING = {
    "fold_cast": lambda s: s.add("CAST", s.random(DType.FLOAT16, (100, 100)), dtype=F32),
    "fold_dequantize": lambda s: s.add("DEQUANTIZE", s.random(DType.FLOAT16, (4, 4)), dtype=F32),
    "fold_constants": lambda s: s.add("FILL", ints(100, 100), s.random(F32, ()), dtype=F32),
    "fold_mul": lambda s: s.add("MUL", s.random(F32, (100, 1)), s.random(F32, (100,))),
    "fold_gather": lambda s: s.add("GATHER", s.random(F32, (2, 100)), ints(*[0, 1] * 50)),
    "fold_sparse_to_dense": sparse_to_dense,
    "fold_fully_connected": lambda s: s.add(
        "FULLY_CONNECTED", s.random(F32, (100, 2)), s.random(F32, (100, 2)), None
    ),
    "fold_dwconv": lambda s: s.add(
        "DEPTHWISE_CONV_2D", s.random(F32, (1, 10, 10, 1)), s.random(F32, (1, 1, 1, 100)), None
    ),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_larger_result_is_folded_only_if_asked_for_by_name(name):
    s = Sketch(dtype=F32)
    constant = GROWING[name](s)
    y = s.add("MAXIMUM", s.operand(constant.shape), constant)
    assert after(s, y, [name]) == {"MAXIMUM": 1}
    assert after(s, y).total() == 2


@pytest.mark.parametrize(("rows", "is_folded"), [(150, True), (300, False)])
def test_a_constant_may_swell_on_its_way_to_a_smaller_one(rows, is_folded):
    """As a table of positions does, when it is resized."""
    s = Sketch(dtype=F32)
    taps = s.add("GATHER", s.random(F32, (200, 400)), np.int32(np.arange(4 * rows) % 200))
    taps = s.add("RESHAPE", taps, ints(rows, 4, 400))
    table = s.add("SUM", s.add("MUL", taps, s.random(F32, (rows, 4, 1))), ints(1))
    y = s.add("MAXIMUM", s.operand((rows, 400)), table)
    assert (after(s, y) == {"MAXIMUM": 1}) == is_folded
    assert len(simplify(link(s.model(y))).graph.nodes) == (1 if is_folded else 5)


@pytest.mark.parametrize("name", ["default", "fold_reshape", "fold_squeeze", "fold_add_v2"])
def test_a_chain_of_constants_folds(name):
    s = Sketch(dtype=F32)
    c = s.add("SQUEEZE", s.add("RESHAPE", s.random(F32, (100, 100)), ints(50, 1, 200)))
    c = s.add("AddV2", c, s.random(F32, (200,)))
    assert after(s, s.add("MAXIMUM", s.operand((50, 200)), c), [name]) == {"MAXIMUM": 1}


def test_a_weight_that_others_need_is_not_stored_twice():
    s = Sketch(dtype=F32)
    weights = s.operand((100, 100), constant=True)
    y = s.add("MAXIMUM", s.operand((100, 100)), weights)
    y = s.add("MINIMUM", y, s.add("NEG", weights))
    assert after(s, y)["NEG"] == 1


def test_a_node_that_fails_is_left_alone():
    s = Sketch(dtype=F32)
    model = s.model(s.add("ADD", s.operand((1,)), s.add("GATHER", s.random(F32, (3,)), ints(7))))
    assert operators(optimized(model))["GATHER"] == 1
    assert any("fails when it runs" in reason for reason in reasons(model, "fold_gather"))


def test_a_table_is_dequantized_through_a_gather():
    s = Sketch()
    table = Tensor.constant("table", s.random(DType.INT8, (5, 4)), Quantization.of(0.1, 3))
    y = s.add("DEQUANTIZE", s.add("GATHER", table, s.given(ints(4, 0))), dtype=F32)
    assert after(s, y, ["fold_dequantize"]) == {"GATHER": 1}
    assert after(s, y) == {"GATHER": 1, "DEQUANTIZE": 1}


@pytest.mark.parametrize("batch", [2, BATCH])
def test_a_computed_shape_becomes_a_constant(batch):
    s = Sketch(dtype=F32)
    x = s.operand((batch, 3, 4))
    for rest in (ints(-1), ints(2, 6)):
        first = s.add("GATHER", s.add("SHAPE", x, dtype=DType.INT32), ints(0))
        x = s.add("TANH", s.add("RESHAPE", x, s.add("CONCATENATION", first, rest)))
    result = assert_same_results(*s.case(x), ["fold_shape", "fold_constants"])
    assert operators(result) == {"RESHAPE": 2, "TANH": 2}
    other = [s.random(F32, (2 if batch == 2 else 5, 3, 4))]
    assert_agree(interpret(result, other), interpret(s.model(x), other))


@pytest.mark.parametrize(("axis", "left"), [(1, 0), (0, 1)])
def test_only_static_dimensions_fold(axis, left):
    s = Sketch(dtype=F32)
    x = s.operand((BATCH, 3))
    length = s.add("GATHER", s.add("SHAPE", x, dtype=DType.INT32), ints(axis))
    y = s.add(
        "MAXIMUM", s.add("RANK", x, dtype=DType.INT32), s.add("MUL", length, s.given(ints(3)))
    )
    found = after(s, y, ["fold_shape"])
    assert (found["SHAPE"], found["RANK"]) == (left, 0)


def test_a_broadcast_constant_is_expanded():
    s = Sketch(dtype=F32)
    y = s.add("DIV", s.random(F32, (3, 1)), s.operand((2, 3, 4)))
    (node,) = assert_same_results(*s.case(y), ["expand_broadcast_const"]).main.nodes
    assert node.inputs[0].shape == (2, 3, 4)
