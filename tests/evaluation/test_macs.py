"""Counting the multiply-accumulates of loops and branches."""

import numpy as np
import pytest

import roundel
from roundel.analysis.macs import count_macs, total
from roundel.ir import Symbol
from tests.support.engines import interpret
from tests.support.models.control_flow import choice, dense, repeated_dense
from tests.support.models.onnx_models import write_onnx
from tests.support.sketch import F32, Sketch


def macs(model, *shapes):
    shapes = shapes or [tensor.shape for tensor in model.main.inputs]
    return total(count_macs(model, shapes).by_kind.values())


@pytest.mark.parametrize(
    ("comparison", "start", "limit", "step", "trips"),
    [
        ("LESS", 0, 25, 1, 25),
        ("LESS", 2, 9, 3, 3),
        ("LESS_EQUAL", 0, 6, 2, 4),
        ("GREATER", 5, 0, -1, 5),
        ("GREATER_EQUAL", 5, 0, -2, 3),
        ("LESS", 7, 3, 1, 0),
    ],
)
def test_a_counted_loop_costs_its_body_for_each_trip(comparison, start, limit, step, trips):
    model = repeated_dense(limit, start, step, comparison)
    assert macs(model) == trips * 16
    # Each trip doubles the values, so the model itself tells how many there were.
    assert interpret(model, [np.ones((1, 4), "f")])[1][0, 0] == 2**trips


def test_a_loop_that_the_data_ends_is_unknown():
    assert macs(repeated_dense(25, start=None)) is None
    assert macs(repeated_dense(25, comparison="NOT_EQUAL")) is None
    assert macs(repeated_dense(25, step=0)) is None


def test_branches_count_only_if_they_cost_the_same():
    x = np.ones((1, 4), np.float32)
    assert macs(choice(x, dense, dense)) == 16
    assert macs(choice(x, dense, lambda s, x: s.add("ABS", x))) is None


def test_an_onnx_lstm_counts_in_terms_of_its_length(tmp_path):
    text = "g (float[T, 1, 3] x) => (float[T, 1, 1, 5] y) { y = LSTM <hidden_size = 5> (x, w, r) }"
    weights = {"w": np.ones((1, 20, 3), "f"), "r": np.ones((1, 20, 5), "f")}
    model = roundel.load(write_onnx(tmp_path / "lstm.onnx", text, **weights))._ir
    assert macs(model, (40, 1, 3)) == 40 * 20 * (3 + 5)
    assert macs(model, (Symbol("T").dim, 1, 3)) == Symbol("T").dim * 160


def test_a_node_with_a_fused_tanh_keeps_its_count():
    s = Sketch(dtype=F32)
    weights = np.ones((4, 4), np.float32)
    y = s.add("FULLY_CONNECTED", s.operand([1, 4]), weights, None, fused_activation_function=4)
    assert count_macs(s.case(y).model, [(1, 4)]).by_node[y] == 16
