"""Checks transpose sinking, and NHWC interfaces."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.formats.source import ModelFile
from roundel.ir import DType, Quantization, Signature, Symbol
from roundel.passes.engine.driver import Log
from roundel.passes.pipeline import NHWC_INTERFACE, choose, prepare
from tests.support.engines import assert_agree, assert_native_agrees, interpret
from tests.support.optimizing import (
    assert_same_results,
    ints,
    operators,
    optimized,
    parts,
    transposed,
)
from tests.support.sketch import F32, I8, Sketch
from tests.support.stored_outputs import stored_sets

BATCH = Symbol("batch", 2).dim
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
PROPAGATE = ["propagate_transposes"]


def after(s, outputs, passes=PROPAGATE):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return operators(assert_same_results(*s.case(*outputs), passes))


MARGINS = ints([0, 0], [1, 0], [0, 2], [1, 1])
#: Each takes a tensor of the shape [2, 6, 3, 4].
FOLLOWERS = {
    "unary": lambda s, x: s.add("GELU", x),
    "scalar": lambda s, x: s.add("SUB", s.random(F32, ()), x),
    "row": lambda s, x: s.add("ADD", x, s.random(F32, [4])),
    "channels": lambda s, x: s.add("PRELU", x, s.random(F32, [6, 1, 1])),
    "full": lambda s, x: s.add("MUL", x, s.random(F32, x.shape)),
    "computed channels": lambda s, x: s.add("MUL", x, s.operand([6, 1, 1])),
    "computed plane": lambda s, x: s.add("MUL", x, s.operand([3, 4])),
    "select": lambda s, x: s.add(
        "SELECT_V2",
        s.add("LESS", x, s.random(F32, [3, 1]), dtype=DType.BOOL),
        x,
        s.random(F32, [4]),
        dtype=F32,
    ),
    "quantize": lambda s, x: s.add("QUANTIZE", x, dtype=I8, quantization=Quantization.of(0.1, 3)),
    "concatenation": lambda s, x: s.add("CONCATENATION", x, s.random(F32, x.shape), x, axis=-3),
    "split": lambda s, x: parts(s, "SPLIT", [ints(1), x], 2, num_splits=2)[1],
    "split_v": lambda s, x: parts(s, "SPLIT_V", [x, ints(1, -1), ints(-1)], 2, num_splits=2)[1],
    "pad": lambda s, x: s.add("PADV2", x, MARGINS, s.random(F32, ())),
    "mirror": lambda s, x: s.add("MIRROR_PAD", x, MARGINS),
    "slice": lambda s, x: s.add("SLICE", x, ints(0, 2, 1, 0), ints(-1, 3, 2, 3)),
    "strided": lambda s, x: s.add(
        "STRIDED_SLICE",
        x,
        ints(0, 4, 1, 1),
        ints(2, 0, 2, 3),
        ints(1, -2, 1, 1),
        begin_mask=8,
        end_mask=2,
    ),
    "tile": lambda s, x: s.add("TILE", x, ints(1, 2, 1, 3)),
    "reverse": lambda s, x: s.add("REVERSE_V2", x, ints(-1)),
    "gather": lambda s, x: s.add("GATHER", x, ints(5, 0, 2), axis=1),
    "cumsum": lambda s, x: s.add("CUMSUM", x, ints(2)),
    "sum": lambda s, x: s.add("SUM", x, ints(-1), keep_dims=True),
}
#: These lose axes, and leave the others in the order of the first tensor.
DROPPING = {
    "mean": lambda s, x: s.add("MEAN", x, ints(2, 3)),
    "max": lambda s, x: s.add("REDUCE_MAX", x, ints(1)),
    "arg_max": lambda s, x: s.add("ARG_MAX", x, ints(1), dtype=DType.INT64),
    "unpack": lambda s, x: parts(s, "UNPACK", [x], 6, num=6, axis=1)[2],
    "gather": lambda s, x: s.add("GATHER", x, np.array(4, np.int32), axis=1),
    "shrink": lambda s, x: s.add(
        "STRIDED_SLICE", x, ints(0, 4, 1, 1), ints(2, 5, 3, 3), ints(1, 1, 1, 1), shrink_axis_mask=2
    ),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_transposes_cancel_across(name):
    s = Sketch(dtype=F32)
    x = transposed(s, s.operand([2, 3, 4, 6]), TO_NCHW)
    assert "TRANSPOSE" not in after(s, transposed(s, FOLLOWERS[name](s, x), TO_NHWC))


@pytest.mark.parametrize("name", DROPPING)
def test_a_transpose_ends_in(name):
    s = Sketch(dtype=F32)
    x = transposed(s, s.operand([2, 3, 4, 6]), TO_NCHW)
    assert "TRANSPOSE" not in after(s, DROPPING[name](s, s.add("TANH", x)))


STAYING = {
    "softmax": lambda s, x: s.add("SOFTMAX", x),
    "channel scales": lambda s, x: s.add(
        "QUANTIZE", x, dtype=I8, quantization=Quantization.of(np.arange(1, 7) / 50, 0, 1)
    ),
    "select by rows": lambda s, x: s.add(
        "SELECT", np.array([True, False]), x, s.add("NEG", x), dtype=F32
    ),
    "its own transpose": lambda s, x: s.add(
        "ADD",
        y := s.add("SLICE", x, ints(0, 0, 0, 0), ints(2, 6, 3, 3)),
        transposed(s, y, (0, 1, 3, 2)),
    ),
}


@pytest.mark.parametrize("name", STAYING)
def test_transposes_stay_around(name):
    s = Sketch(dtype=F32)
    y = STAYING[name](s, transposed(s, s.operand([2, 3, 4, 6]), TO_NCHW))
    y = s.add("DEQUANTIZE", y, dtype=F32) if y.dtype is I8 else y
    assert after(s, transposed(s, y, TO_NHWC))["TRANSPOSE"] >= 2


def random_layout_graph(seed):
    """Transposes, elementwise operators, reductions and barriers, in any order and shared."""
    s = Sketch(seed, dtype=F32)
    pick = lambda items: items[s.rng.integers(len(items))]  # noqa: E731
    orders = [pick(list(permutations(range(3)))) for _ in range(2)]
    tensors = [s.operand(pick([(2, 2, 2), (BATCH, 3, 1), (1, 3, 3), (2, 3, 4)])) for _ in "ab"]
    for _ in range(12):
        x = pick(tensors[-3:] + tensors[-1:] * 2 + [pick(tensors)])
        order = pick(orders)
        step = pick(
            ["turn", "turn", "back", "unary", "binary", "constant", "barrier", "mean", "image"]
        )
        if step in ("turn", "back"):
            y = transposed(s, x, order if step == "turn" else np.argsort(order))
        elif step == "image":
            axis, order = int(s.rng.integers(4)), s.rng.permutation(4).tolist()
            image = transposed(s, s.add("EXPAND_DIMS", x, ints(axis)), order)
            image = s.add(pick(["SOFTMAX", "TANH"]), image) if s.rng.integers(2) else image
            y = s.add("SQUEEZE", image, squeeze_dims=(order.index(axis),))
        elif step == "binary":
            y = s.add("SUB", x, pick([t for t in tensors if t.shape == x.shape]))
        elif step == "constant":
            shape = [dim if isinstance(dim, int) else 1 for dim in x.shape]
            y = s.add("MUL", x, s.random(F32, shape[s.rng.integers(3) :]))
        elif step == "mean":
            keeps = bool(s.rng.integers(2))
            mean = s.add("MEAN", x, ints(s.rng.integers(3) * keeps), keep_dims=keeps)
            y = s.add("ADD", x, mean)
        else:
            y = s.add("TANH" if step == "unary" else "SOFTMAX", x)
        tensors.append(y)
    return s.case(*dict.fromkeys([tensors[-1], pick(tensors[2:]), pick(tensors[2:])]))


@settings(max_examples=2 * settings().max_examples)
@given(st.integers(0, 2**32), st.sampled_from([PROPAGATE, ["default", "forward_transpose_op"]]))
def test_propagation_keeps_the_results_and_never_adds_transposes(seed, passes):
    model, inputs = random_layout_graph(seed)
    result = assert_same_results(model, inputs, passes)
    assert operators(result)["TRANSPOSE"] <= operators(model)["TRANSPOSE"]


def convolved(s, x, channels):
    """As an importer from NCHW writes it."""
    x = transposed(s, s.add("PAD", x, ints([0, 0], [0, 0], [1, 1], [1, 1])), TO_NHWC)
    y = s.weighted("CONV_2D", x, [channels, 3, 3, x.shape[3]], padding=1)
    return s.add("RELU", transposed(s, y, TO_NCHW))


def network(batch=1):
    """With a residual connection, squeeze and excitation, and an image among its outputs."""
    s = Sketch(dtype=F32)
    x = convolved(s, s.operand([batch, 3, 5, 6]), 4)
    x = s.add("ADD", x, convolved(s, x, 4))
    gate = convolved(s, s.add("MEAN", x, ints(2, 3), keep_dims=True), 4)
    image = s.add("MUL", x, s.add("LOGISTIC", gate), name="image")
    flat = s.add("RESHAPE", convolved(s, image, 2), ints(-1, 60))
    return s.case(image, s.weighted("FULLY_CONNECTED", flat, [7, 60]))


@pytest.mark.parametrize("batch", [1, BATCH])
def test_a_network_keeps_only_the_transposes_of_its_interface(batch):
    found = operators(assert_same_results(*network(batch)))
    assert (found["TRANSPOSE"], found["RESHAPE"], found["PAD"]) == (2, 1, 0)


@pytest.mark.parametrize("batch", [1, BATCH])
def test_an_nhwc_interface_keeps_names_and_signatures(batch):
    model, (x,) = network(batch)
    ports = (
        tuple(zip("ab", side, strict=False)) for side in (model.main.inputs, model.main.outputs)
    )
    model = replace(model, signatures=(Signature("go", 0, *ports),))
    result = optimized(model, NHWC_INTERFACE)
    assert "TRANSPOSE" not in operators(result)
    (signature,) = result.signatures
    assert [t for _, t in (*signature.inputs, *signature.outputs)] == [
        *result.main.inputs,
        *result.main.outputs,
    ]
    assert (result.main.inputs[0].name, result.main.outputs[0].name) == ("input0", "image")
    image, scores = interpret(model, [x])
    assert_agree(interpret(result, [x.transpose(TO_NHWC)]), [image.transpose(TO_NHWC), scores])


def test_transposes_cancel_around_images_of_any_size():
    s = Sketch(dtype=F32)
    x = s.operand([BATCH, 3, Symbol("height", 6).dim, Symbol("width", 6).dim])
    for _ in range(2):
        x = s.add("ADD", convolved(s, x, 4), convolved(s, x, 4))
    model = s.model(s.add("MEAN", x, ints(2, 3)))
    result, other = optimized(model), [s.random(F32, [1, 3, 4, 7])]
    assert operators(result)["TRANSPOSE"] == 1
    assert_agree(interpret(result, other), interpret(model, other))
    assert_native_agrees(model, other, ["host"])


def test_outputs_that_are_inputs_or_constants_become_nhwc():
    s = Sketch(dtype=F32)
    x, constant = s.operand([1, 2, 3, 4]), s.operand([2, 3, 4, 5], constant=True)
    model, inputs = s.case(x, constant, x)
    expected = [value.transpose(TO_NHWC) for value in (*inputs, constant.value, *inputs)]
    assert_agree(interpret(optimized(model, NHWC_INTERFACE[1:]), inputs), expected)
    assert_agree(interpret(optimized(model, NHWC_INTERFACE), expected[:1]), expected)


def test_a_dynamic_batch_becomes_one():
    model, (x,) = network(BATCH)
    result = optimized(model, ["dynamic_batch_to_single_batch"])
    assert [t.shape for t in result.main.outputs] == [(1, 4, 5, 6), (1, 7)]
    assert_agree(interpret(result, [x[:1]]), interpret(model, [x[:1]]))
    assert prepare(result, choose(["dynamic_batch_to_single_batch"]), Log()) is result


@pytest.mark.parametrize("length", [5, Symbol("length", 5).dim])
def test_transposes_cancel_around_convolutions_in_one_dimension(length):
    def layer(x):
        image = transposed(s, s.add("EXPAND_DIMS", x, ints(2)), TO_NHWC)
        image = transposed(s, s.weighted("CONV_2D", image, [4, 1, 3, 4]), TO_NCHW)
        return s.add("MUL", s.add("SQUEEZE", image, squeeze_dims=(2,)), s.random(F32, [4, 1]))

    s = Sketch(dtype=F32)
    x = layer(s.operand([BATCH, 4, length]))
    found = after(s, s.add("MEAN", layer(s.add("ADD", x, layer(x))), ints(2)), None)
    assert (found["TRANSPOSE"], found["MUL"]) == (1, 0)


def test_transposes_cancel_after_a_transposed_convolution_of_any_batch():
    s = Sketch(dtype=F32)
    x = s.operand([BATCH, 3, 3, 2])
    batch = s.add("GATHER", s.add("SHAPE", x, dtype=DType.INT32), ints(0))
    options = {
        "stride_h": 2,
        "stride_w": 2,
        "before": [s.add("CONCATENATION", batch, ints(6, 6, 4))],
    }
    y = s.weighted("TRANSPOSE_CONV", x, [4, 2, 2, 2], **options)
    y = transposed(s, s.add("TANH", transposed(s, y, TO_NCHW)), TO_NHWC)
    assert "TRANSPOSE" not in after(s, y)
    assert_native_agrees(s.model(y), [s.random(F32, [3, 3, 3, 2])], ["host"])


def test_a_model_without_images_keeps_its_interface():
    s = Sketch(dtype=F32)
    model = s.model(s.add("TANH", s.operand([2, 3])))
    assert prepare(model, choose(NHWC_INTERFACE), Log()) is model


def test_conversion_wraps_what_is_not_nhwc_yet():
    s = Sketch(dtype=F32)
    wrapped = s.add("MUL", s.add("RELU", s.operand([2, 3, 4, 5])), s.random(F32, [3, 1, 1]))
    left = s.add("RELU", s.weighted("CONV_2D", s.operand([1, 4, 4, 3]), [2, 1, 1, 3]))
    result = assert_same_results(*s.case(wrapped, left), ["convert_nchw_to_nhwc"])
    assert operators(result)["TRANSPOSE"] == 2
    assert [n.outputs[0].shape for n in result.main.nodes if n.op == "MUL"] == [(2, 4, 5, 3)]
    assert "TRANSPOSE" not in after(s, [wrapped, left], ["convert_nchw_to_nhwc", "default"])


def test_a_transpose_is_forwarded():
    s = Sketch(dtype=F32)
    a, b = (transposed(s, s.operand([2, 3, 4]), (2, 0, 1)) for _ in "ab")
    y = s.add("ADD", s.add("ABS", a), b)
    result = assert_same_results(*s.case(y), ["forward_transpose_op"])
    assert [node.op for node in result.main.nodes] == ["ABS", "ADD", "TRANSPOSE"]


def test_a_transpose_does_not_move_to_where_there_is_more_to_move():
    s = Sketch(dtype=F32)
    x = transposed(s, s.add("SOFTMAX", s.operand([2, 3])), (1, 0))
    result = assert_same_results(*s.case(s.add("TILE", x, ints(3, 3))), PROPAGATE)
    assert [node.op for node in result.main.nodes] == ["SOFTMAX", "TRANSPOSE", "TILE"]


def test_compressed_weights_are_transposed_as_they_are():
    s = Sketch(dtype=F32)
    weights = transposed(s, s.add("DEQUANTIZE", s.random(DType.FLOAT16, [5, 3]), dtype=F32), (1, 0))
    y = s.add("FULLY_CONNECTED", s.operand([2, 5]), weights, None)
    assert after(s, y, None) == {"DEQUANTIZE": 1, "FULLY_CONNECTED": 1}


def test_an_integer_network_keeps_its_bits(corpus):
    path = corpus / "models" / "mobilenet_v2_int8.tflite"
    model = ModelFile(path).model
    result = optimized(model, ["default", *NHWC_INTERFACE])
    assert "TRANSPOSE" not in operators(result)
    assert operators(result)["PAD"] < operators(model)["PAD"]
    ((x,), (expected,)), *_ = stored_sets(path)
    np.testing.assert_array_equal(interpret(result, [x.transpose(TO_NHWC)])[0], expected)
