"""Checks the rules that remove or simplify operators, and their guards."""

import numpy as np
import pytest

from roundel.ir import DType, Quantization, Symbol, Tensor
from tests.support.optimizing import (
    assert_same_results,
    ints,
    operators,
    optimized,
    parts,
    reasons,
    transposed,
)
from tests.support.sketch import F32, I8, Sketch

N, M = Symbol("n", 2).dim, Symbol("m", 3).dim
ZERO, ONE = np.zeros(4, np.float32), np.ones(4, np.float32)
AROUND = ints([0, 0], [1, 1], [1, 1], [0, 0])


def x(s, *shape, dtype=F32):
    """Computed, so that it can take the name of an output."""
    return s.add("REVERSE_V2", s.operand(shape or (2, 1, 4), dtype), ints(0))


def floats(*numbers):
    return np.array(numbers, np.float32)


def reshaped(s, tensor, *shape):
    return s.add("RESHAPE", tensor, ints(*shape))


def strided(s, begin=(0, 0, 0), end=(2, 1, 9), strides=(1, 1, 1), **masks):
    return s.add("STRIDED_SLICE", x(s), ints(*begin), ints(*end), ints(*strides), **masks)


def split(s, *sizes):
    count = len(sizes)
    return parts(s, "SPLIT_V", [x(s), ints(*sizes), ints(2)], count, num_splits=count)[-1]


def there_and_back(s, middle, last, batch=2):
    return transposed(
        s, reshaped(s, transposed(s, x(s, batch, 3, 4, 5), (0, 3, 1, 2)), *middle), last
    )


def sandwich(s, constant):
    return reshaped(s, s.add("MUL", reshaped(s, x(s, 2, 3, 4), 6, 4), constant), 2, 3, 4)


def means(s, first, second, dtype=F32):
    inner = s.add("MEAN", x(s, 2, 3, 4, 5, dtype=dtype), ints(1), keep_dims=first)
    return s.add("MEAN", inner, ints(2), keep_dims=second)


def pooled(s, value, op="RELU", size=3):
    padded = s.add("PADV2", s.add(op, x(s, 1, 4, 4, 2)), AROUND, floats(value))
    return s.add("MAX_POOL_2D", padded, filter_height=size, filter_width=size, padding=1)


def padded_convolution(s, length, stride, dtype=F32, **options):
    s.dtype = dtype
    padded = s.add("PAD", x(s, 1, length, length, 2, dtype=dtype), AROUND)
    options |= {"stride_h": stride, "stride_w": stride, "padding": 1}
    return s.weighted("CONV_2D", padded, [3, 3, 3, 2], **options)


def cropped(s, begin, size, dtype=F32):
    s.dtype = dtype
    options = {"stride_h": 2, "stride_w": 2, "padding": 1, "before": [ints(1, 8, 8, 3)]}
    spread = s.weighted("TRANSPOSE_CONV", x(s, 1, 3, 3, 2, dtype=dtype), [3, 4, 4, 2], **options)
    return s.add("SLICE", spread, ints(*begin), ints(*size))


def flattened(s, order, depth, dtype=F32):
    s.dtype = dtype
    rows = reshaped(s, transposed(s, x(s, 2, 3, 4, dtype=dtype), order), -1, depth)
    return s.weighted("FULLY_CONNECTED", rows, [5, depth])


def spread(s, other):
    return s.add("SUB", s.add("BROADCAST_TO", x(s), ints(2, 3, 4)), x(s, *other))


def rescaled(s, op, *inputs):
    return s.add(op, x(s, dtype=I8), *inputs, quantization=Quantization.of(0.3, 1))


#: For each pass: graphs, and the operators that they end with.
EFFECTS = {
    "remove_unnecessary_add": [
        (lambda s: s.add("SUB", x(s), ZERO), ""),
        (lambda s: s.add("ADD", ZERO, s.operand([N, 4])), "RESHAPE"),
    ],
    "remove_unnecessary_mul": [(lambda s: s.add("MUL", ONE, x(s)), "")],
    "remove_unnecessary_div": [(lambda s: s.add("DIV", x(s), ONE), "")],
    "remove_unnecessary_cast": [(lambda s: s.add("CAST", x(s)), "")],
    "remove_unnecessary_slice": [
        (lambda s: s.add("SLICE", x(s, N, 3), ints(0, 0), ints(-1, 3)), "")
    ],
    "remove_unnecessary_strided_slice": [(strided, "")],
    "substitute_strided_slice_to_reshape": [(lambda s: strided(s, shrink_axis_mask=2), "RESHAPE")],
    "remove_unnecessary_split": [(lambda s: split(s, -1), "")],
    "substitute_splitv_to_split": [(lambda s: split(s, 2, -1), "SPLIT")],
    "remove_unnecessary_copy": [
        (lambda s: s.add("CONCATENATION", x(s)), ""),
        (lambda s: s.add("PAD", x(s), np.zeros((3, 2), np.int32)), ""),
        (lambda s: s.add("TILE", x(s), ints(1, 1, 1)), ""),
        (lambda s: s.add("BROADCAST_TO", x(s), ints(1, 2, 1, 4)), "RESHAPE"),
        (lambda s: spread(s, (3, 1)), "SUB"),
    ],
    "remove_redundant_reshape": [
        (lambda s: s.add("EXPAND_DIMS", s.add("SQUEEZE", x(s)), ints(0)), "RESHAPE"),
        (lambda s: s.add("SQUEEZE", reshaped(s, x(s, 1, 1), 1)), "RESHAPE"),
        (lambda s: reshaped(s, reshaped(s, x(s, N, 4), -1), -1, 2, 2), "RESHAPE"),
    ],
    "remove_unnecessary_reshape": [
        (lambda s: reshaped(s, x(s), 2, -1, 4), ""),
        (lambda s: sandwich(s, s.random(F32, [1, 4])), "MUL"),
        (lambda s: sandwich(s, s.random(F32, [6, 4])), "MUL"),
    ],
    "forward_reshape_to_unaryop": [
        (lambda s: s.add("DIV", reshaped(s, x(s, 8), 2, 4), floats([3])), "DIV RESHAPE"),
        (lambda s: s.add("MEAN", reshaped(s, x(s), 2, 4), ints(-1)), "MEAN RESHAPE"),
    ],
    "substitute_squeeze_to_reshape": [(lambda s: s.add("SQUEEZE", x(s)), "RESHAPE")],
    "substitute_expand_dims_to_reshape": [
        (lambda s: s.add("EXPAND_DIMS", x(s, N), ints(1)), "RESHAPE")
    ],
    "substitute_pack_to_reshape": [(lambda s: s.add("PACK", x(s), values_count=1), "RESHAPE")],
    "substitute_transpose_to_reshape": [(lambda s: transposed(s, x(s), (0, 2, 1)), "RESHAPE")],
    "remove_redundant_transpose": [
        (lambda s: transposed(s, transposed(s, x(s, 2, 3, 4), (1, 2, 0)), (2, 0, 1)), ""),
        (lambda s: transposed(s, transposed(s, x(s, 2, 3, 4), (1, 2, 0)), (0, 2, 1)), "TRANSPOSE"),
    ],
    "remove_unnecessary_transpose": [
        (lambda s: there_and_back(s, (-1, 5, 12), (0, 2, 1), N), "RESHAPE"),
        (lambda s: there_and_back(s, (2, 5, 2, 6), (0, 2, 3, 1)), "RESHAPE"),
    ],
    "substitute_gather_to_slice": [
        (lambda s: s.add("GATHER", x(s, N, 4), ints(1, 2), axis=1), "SLICE"),
        (lambda s: s.add("GATHER", x(s), ints(0, 1)), ""),
    ],
    "fuse_mean_with_mean": [
        (lambda s: means(s, False, False), "MEAN"),
        (lambda s: means(s, True, True), "MEAN"),
        (lambda s: means(s, False, True), "MEAN RESHAPE"),
    ],
    "fuse_transpose_with_mean": [
        (lambda s: s.add("MEAN", transposed(s, x(s, 2, 3, 4), (2, 0, 1)), ints(0)), "MEAN"),
        (
            lambda s: s.add("MEAN", transposed(s, x(s, 2, 3, 4), (2, 0, 1)), ints(1)),
            "MEAN TRANSPOSE",
        ),
    ],
    "substitute_padv2_to_pad": [
        (lambda s: pooled(s, -5), "RELU PAD MAX_POOL_2D"),
        (lambda s: s.add("PADV2", x(s, 1, 2, 2, 1), AROUND, floats(0)), "PAD"),
    ],
    "fuse_pad": [
        (lambda s: padded_convolution(s, 5, 2), "CONV_2D"),
        (lambda s: padded_convolution(s, N, 1), "CONV_2D"),
        (lambda s: padded_convolution(s, 4, 1, I8), "CONV_2D"),
        (lambda s: pooled(s, -np.inf, "NEG"), "NEG MAX_POOL_2D"),
    ],
    "fuse_slice_with_tconv": [
        (lambda s: cropped(s, (0, 1, 1, 0), (1, 6, 6, 3)), "TRANSPOSE_CONV"),
        (lambda s: cropped(s, (0, 0, 0, 1), (1, 5, 7, 2), I8), "TRANSPOSE_CONV"),
    ],
    "fuse_batch_matmul": [
        (
            lambda s: s.add("BATCH_MATMUL", transposed(s, x(s, 2, 3), (1, 0)), x(s, 2, 4)),
            "BATCH_MATMUL",
        )
    ],
    "propagate_transposes": [
        (lambda s: flattened(s, (0, 2, 1), 12), "RESHAPE FULLY_CONNECTED"),
        (lambda s: flattened(s, (0, 2, 1), 24, I8), "RESHAPE FULLY_CONNECTED"),
        (
            lambda s: s.add("SHAPE", transposed(s, x(s, N, M), (1, 0)), dtype=DType.INT32),
            "SHAPE GATHER",
        ),
    ],
    "common_subexpression_elimination": [
        (
            lambda s: s.add("MUL", *(s.add("NEG", s.add("SUB", y, ONE)) for y in [x(s)] * 2)),
            "SUB NEG MUL",
        )
    ],
}
#: For each pass: graphs that it must leave alone, and a part of the reason.
GUARDS = {
    "remove_unnecessary_add": [
        (lambda s: s.add("SUB", ZERO, x(s)), "no operand"),
        (lambda s: s.add("ADD", x(s, N), ZERO[:2]), "no operand"),
        (
            lambda s: rescaled(s, "ADD", Tensor.constant("c", np.int8([0]), Quantization.of(1, 5))),
            "rounded",
        ),
    ],
    "remove_unnecessary_div": [(lambda s: s.add("DIV", ONE, x(s)), "no operand")],
    "remove_unnecessary_cast": [(lambda s: s.add("CAST", x(s), dtype=DType.INT32), "type")],
    "remove_unnecessary_slice": [
        (lambda s: s.add("SLICE", x(s, N), ints(0), ints(2)), "drops"),
        (lambda s: s.add("SLICE", x(s, 2), s.given(ints(0)), ints(2)), "start"),
    ],
    "remove_unnecessary_strided_slice": [
        (lambda s: strided(s, strides=(1, 1, -1), begin_mask=4, end_mask=4), "stride"),
        (lambda s: strided(s, begin=(0, 0, 1)), "drops"),
    ],
    "substitute_splitv_to_split": [(lambda s: split(s, 1, -1), "differ")],
    "remove_unnecessary_copy": [
        (lambda s: s.add("CONCATENATION", x(s), fused_activation_function=1), "activation"),
        (lambda s: rescaled(s, "CONCATENATION"), "scales"),
        (lambda s: spread(s, (4,)), "needlessly"),
    ],
    "remove_redundant_reshape": [(lambda s: reshaped(s, rescaled(s, "SQUEEZE"), 8), "more than")],
    "remove_unnecessary_reshape": [(lambda s: sandwich(s, s.random(F32, [6, 1])), "other axes")],
    "forward_reshape_to_unaryop": [
        (lambda s: s.add("SOFTMAX", reshaped(s, x(s), 8)), "elementwise"),
        (lambda s: s.add("MEAN", reshaped(s, x(s), 4, 2), ints(-1)), "rows"),
        (lambda s: s.add("MEAN", reshaped(s, x(s), 2, 4), ints(0)), "last axis"),
    ],
    "substitute_expand_dims_to_reshape": [
        (lambda s: s.add("EXPAND_DIMS", x(s, N, M), ints(1)), "dynamic")
    ],
    "substitute_transpose_to_reshape": [
        (lambda s: transposed(s, x(s, Symbol("one").dim, 3), (1, 0)), "places")
    ],
    "remove_unnecessary_transpose": [
        (lambda s: there_and_back(s, (2, 5, 4, 3), (0, 3, 2, 1)), "places"),
        (lambda s: there_and_back(s, (2, 12, 5), (0, 2, 1)), "across"),
    ],
    "substitute_gather_to_slice": [(lambda s: s.add("GATHER", x(s), ints(1, 0)), "no range")],
    "fuse_mean_with_mean": [(lambda s: means(s, True, True, I8), "rounded")],
    "substitute_padv2_to_pad": [
        (lambda s: pooled(s, 1), "positive"),
        (lambda s: pooled(s, -5, "NEG"), "negative"),
        (lambda s: pooled(s, -5, size=1), "only padding"),
    ],
    "fuse_pad": [
        (lambda s: padded_convolution(s, 4, 2), "other amounts"),
        (lambda s: padded_convolution(s, 4, 1, weights_type=I8), "each run"),
        (lambda s: pooled(s, 0, "NEG"), "effect"),
    ],
    "fuse_slice_with_tconv": [(lambda s: cropped(s, (0, 2, 2, 0), (1, 6, 6, 3)), "crops")],
    "propagate_transposes": [(lambda s: flattened(s, (1, 0, 2), 12), "row")],
}


def rows(table):
    return [
        pytest.param(name, *case, id=f"{name}-{number}")
        for name, cases in table.items()
        for number, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("name", "build", "left"), rows(EFFECTS))
def test_a_pass_has_its_effect(name, build, left):
    s = Sketch(dtype=F32)
    result = assert_same_results(*s.case(build(s)), [name])
    assert [node.op for node in result.main.nodes if node.op != "REVERSE_V2"] == left.split()


@pytest.mark.parametrize(("name", "build", "reason"), rows(GUARDS))
def test_a_pass_declines(name, build, reason):
    s = Sketch(dtype=F32)
    model = s.model(build(s))
    assert operators(optimized(model, [name])) == operators(model)
    assert any(reason in given for given in reasons(model, name))


def quantized(s, tensor, scale):
    return s.add("QUANTIZE", tensor, dtype=I8, quantization=Quantization.of(scale))


def rounded(s, tensor, scale):
    return s.add("DEQUANTIZE", quantized(s, tensor, scale), dtype=F32)


def guarded(s, length):
    i = s.add("FLOOR_MOD", s.add("ADD", s.given(ints(1)), ints(length)), ints(length))
    return s.add("GATHER", x(s), i)


@pytest.mark.parametrize(
    ("name", "build", "left"),
    [
        ("remove_fakequant", lambda s: s.add("FAKE_QUANT", x(s), min=-1.0, max=1.0), ""),
        ("remove_quantdequant", lambda s: rounded(s, x(s), 0.5), ""),
        (
            "remove_redundant_quantize",
            lambda s: quantized(s, quantized(s, x(s), 1), 0.5),
            "QUANTIZE",
        ),
        (
            "remove_qdq_for_mpo",
            lambda s: rounded(s, rounded(s, x(s), 1), 0.5),
            "QUANTIZE DEQUANTIZE",
        ),
        ("remove_gather_guard", lambda s: guarded(s, 2), "GATHER"),
        ("remove_gather_guard", lambda s: guarded(s, 1), "ADD FLOOR_MOD GATHER"),
    ],
)
def test_what_changes_results_is_removed_only_if_asked(name, build, left):
    s = Sketch(dtype=F32)
    model, inputs = s.case(build(s))
    nodes = [node for node in optimized(model, [name]).main.nodes if node.op != "REVERSE_V2"]
    assert [node.op for node in nodes] == left.split()
    assert all(node.outputs[0].scale == 0.5 for node in nodes if node.op == "QUANTIZE")
    assert operators(assert_same_results(model, inputs)) == operators(model)


def test_equal_outputs_are_computed_once_and_keep_their_names():
    s = Sketch(dtype=F32)
    y = x(s)
    outputs = [quantized(s, y, scale) for scale in (0.1, 0.1, 0.2)]
    outputs += [s.add("LEAKY_RELU", y, alpha=alpha) for alpha in (0.1, 0.2)]
    found = operators(assert_same_results(*s.case(*outputs)))
    assert (found["QUANTIZE"], found["LEAKY_RELU"]) == (2, 2)


@pytest.mark.parametrize(("length", "passes"), [(4, ["remove_duplicate_const"]), (5000, None)])
def test_equal_constants_become_one(length, passes):
    s = Sketch(dtype=F32)
    y, constant = s.operand([length]), s.random(F32, [length])
    other = np.concatenate([constant[:-1], floats(7)])
    for op, value in (("MAXIMUM", constant), ("SQUARED_DIFFERENCE", other), ("MINIMUM", constant)):
        y = s.add(op, y, value.copy())
    result = assert_same_results(*s.case(y), passes)
    assert sum(tensor.data is not None for tensor in result.main.tensors) == 2


@pytest.mark.parametrize(("start", "length", "slices"), [(1, 6, 0), (0, 5, 1)])
def test_unasked_a_transposed_convolution_keeps_a_shape_that_litert_takes(start, length, slices):
    s = Sketch(dtype=F32)
    case = s.case(cropped(s, (0, start, start, 0), (1, length, length, 3)))
    assert operators(assert_same_results(*case))["SLICE"] == slices


def test_what_follows_a_convolution_in_one_dimension_fuses_into_it():
    s = Sketch(dtype=F32)
    y = reshaped(s, s.weighted("CONV_2D", s.operand([N, 1, 6, 2]), [4, 1, 3, 2]), -1, 6, 4)
    y = s.add("MUL", transposed(s, y, (0, 2, 1)), s.random(F32, [4, 1]))
    y = s.add("RELU", s.add("ADD", y, s.random(F32, [4, 1])))
    assert operators(assert_same_results(*s.case(y))) == {
        "CONV_2D": 1,
        "RESHAPE": 1,
        "TRANSPOSE": 1,
    }
