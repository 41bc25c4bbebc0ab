"""The reference against the engines that define its arithmetic, and against worked examples."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from roundel.ir import DType, Quantization
from roundel.ops.numerics.fixed_point import Multiplier
from tests.support.cases import FAMILIES, elementwise, linear, movement, reduction
from tests.support.cases.linear import with_a_bias
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.sketch import F32, I8, Sketch

many = settings(max_examples=2 * settings().max_examples)


def _micro_runs(model):
    """Whether the node is one that tflite-micro takes. It aborts the process on some others."""
    (node,) = model.main.nodes
    output = node.outputs[0]
    if node.op in ("ADD", "SUB"):
        return 2 * max(tensor.scale for tensor in node.inputs) < 2**19 * output.scale
    if node.op == "SOFTMAX":
        return node.inputs[0].scale * node.options.fields["beta"] < 15
    if node.op == "BATCH_MATMUL":
        return output.rank <= 4
    return True


@pytest.mark.parametrize(
    "family",
    [
        linear.convolutions,
        linear.depthwise_convolutions,
        linear.dense_layers,
        linear.matrix_products,
        linear.transposed_convolutions,
        reduction.pools,
        elementwise.binaries,
        elementwise.rectifiers,
        elementwise.conversions,
        reduction.reductions,
        reduction.softmaxes,
        movement.pads,
    ],
)
@many
@given(data=st.data())
def test_int8_equals_tflite_micro(family, data):
    model, inputs = data.draw(family(I8))
    assume(_micro_runs(model))
    assert_agree(interpret(model, inputs), tflite_micro(with_a_bias(model))(inputs))


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D"])
def test_scales_are_multiplied_in_double_precision(op):
    """Their product in float32 would take this sum of 11,746 to 27."""
    sketch, ones = Sketch(), [1, 1] * (op == "CONV_2D")
    scales = map(Quantization.of, (0.01810283959, 0.01208450459, 0.09344664216))
    x, w = (
        sketch.given(np.int8(v).reshape(1, *ones, 2), next(scales)) for v in ([92, 62], [127, 1])
    )
    options = {"adjoint_rhs": True} if op == "BATCH_MATMUL" else {}
    model, inputs = sketch.case(sketch.add(op, x, w, quantization=next(scales), **options))
    assert interpret(model, inputs)[0].item() == 28
    assert tflite_micro(model)(inputs)[0].item() == 28


_IN_FLOAT = "convolutions depthwise_convolutions dense_layers matrix_products pools binaries"
_IN_FLOAT += " rectifiers conversions reductions softmaxes transposed_convolutions"


@pytest.mark.parametrize(
    "family",
    [
        *(f"{name}-float32" for name in _IN_FLOAT.split()),
        "reductions-bool",
    ],
)
@many
@given(data=st.data())
def test_other_types_agree_with_litert(family, data):
    model, inputs = data.draw(FAMILIES[family])
    assert_agree(interpret(model, inputs), litert_reference(with_a_bias(model), inputs))


@pytest.mark.parametrize(
    ("factor", "sums", "expected"),
    [
        (0.5, [-3, -1, 1, 3], [-1, 0, 1, 2]),  # One rounding, with ties upward.
        (0.25, [-6, -2, 1, 2, 5], [-2, -1, 1, 1, 2]),  # 1.25 goes to 1.5 first, and then to 2.
        (3.0, [-5, 7], [-15, 21]),
        (2.0**-40, [2**31 - 1], [0]),
    ],
)
def test_multiplier_rounds_twice(factor, sums, expected):
    assert Multiplier.of(factor).apply(np.array(sums)).tolist() == expected


def _one(op, *inputs, **options):
    sketch = Sketch()
    shaping = {"FILL": 0, "REDUCE_ANY": 1}.get(op)
    operands = [x if i == shaping else sketch.given(x) for i, x in enumerate(inputs)]
    return assert_native_agrees(*sketch.case(sketch.add(op, *operands, **options)))[0]


def test_gather_with_a_negative_axis_a_scalar_index_and_batch_dims():
    params = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(_one("GATHER", params, np.array([1]), axis=-3), params[1:])
    np.testing.assert_array_equal(_one("GATHER", params, np.array(2), axis=1), params[:, 2])
    batched = _one("GATHER", params, np.array([[3], [0]]), axis=2, batch_dims=1)
    assert batched.tolist() == [[[3], [7], [11]], [[12], [16], [20]]]


def test_gather_nd_takes_elements_slices_or_everything():
    params = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert _one("GATHER_ND", params, np.array([[1, 2], [0, 1]])).tolist() == [5, 1]
    assert _one("GATHER_ND", params, np.array([1])).tolist() == [3, 4, 5]
    assert _one("GATHER_ND", params, np.zeros((1, 0), np.int32)).tolist() == [params.tolist()]


@pytest.mark.parametrize("dtype", [F32, I8, DType.UINT8, DType.INT32])
@pytest.mark.parametrize("dims", [[], [0, 2], [3, 70]])
def test_fill(dtype, dims):
    filled = _one("FILL", np.array(dims, np.int64), np.array(7, dtype.numpy), dtype=dtype)
    np.testing.assert_array_equal(filled, np.full(dims, 7, dtype.numpy), strict=True)


def test_reduce_any_with_repeated_and_no_axes():
    x = np.array([[False, True], [False, False]])
    assert _one("REDUCE_ANY", x, np.array([1, -1])).tolist() == [True, False]
    assert _one("REDUCE_ANY", x, np.array([0]), keep_dims=True).tolist() == [[False, True]]
    assert _one("REDUCE_ANY", x, np.array([], np.int32)).tolist() == x.tolist()


def test_quantize_rounds_ties_away_from_zero_and_saturates():
    x = np.array([0.5, -0.5, 0.49999997, 2.5, 1e30, -np.inf, np.nan], np.float32)
    stored = _one("QUANTIZE", x, dtype=I8, quantization=Quantization.of(1, 10))
    assert stored.tolist() == [11, 9, 10, 13, 127, -128, 10]
