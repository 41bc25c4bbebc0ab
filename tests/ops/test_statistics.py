"""Checks reductions, pools, norms, resizes, top-k and detection against peers, in every type."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings

from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import DType, Model, Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops import bind
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.runtime.session import Session
from tests.support.cases import examples
from tests.support.cases.statistics import BUILDERS, I16, U8, cases_of
from tests.support.engines import (
    HOST_TARGETS,
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import side_by_side
from tests.support.tools import package

COUNT = settings().max_examples // 4
PAIRS = [(op, dtype) for op, (_, types) in BUILDERS.items() for dtype in types]

#: What LiteRT has no kernel for: whole operators, or some of their types.
_NOT_IN_LITERT = {
    **dict.fromkeys(
        ["All", "MaxPoolWithArgmax", "FusedBatchNormV3", "RMS_NORM", "INSTANCE_NORM"], tuple(DType)
    ),
    **dict.fromkeys(["L2_POOL_2D", "CUMSUM"], QUANTIZED_TYPES),
    # The float one has a test of its own.
    "LOCAL_RESPONSE_NORMALIZATION": tuple(DType),
    **dict.fromkeys(["ARG_MAX", "ARG_MIN"], (I16, DType.INT64)),
    **dict.fromkeys(["LOG_SOFTMAX", "L2_NORMALIZATION"], (I16,)),
    "REDUCE_PROD": (U8,),
    "TFLite_Detection_PostProcess": (I8,),
}
_IN_MICRO = {
    **dict.fromkeys(["MEAN", "SUM", "AVERAGE_POOL_2D", "MAX_POOL_2D", "SOFTMAX"], (I8, I16)),
    **dict.fromkeys(["RESIZE_BILINEAR", "LOG_SOFTMAX", "L2_NORMALIZATION", "REDUCE_MAX"], (I8,)),
    "RESIZE_NEAREST_NEIGHBOR": (I8, I16),
}


def _standard_cases(op, dtype):
    return examples(cases_of(op, dtype, standard=True), COUNT, PAIRS.index((op, dtype)))


@pytest.mark.parametrize("op", BUILDERS)
def test_every_type_runs_natively(op):
    """Once with TFLite's scales and once with free ones, where that is a choice."""
    cases = [
        case
        for dtype in BUILDERS[op][1]
        for standard in ([True, False] if dtype in QUANTIZED_TYPES else [True])
        for case in examples(cases_of(op, dtype, standard), 1, PAIRS.index((op, dtype)))
    ]
    assert_native_agrees(*side_by_side(cases), HOST_TARGETS[:1])


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, t) for op, t in PAIRS if t not in _NOT_IN_LITERT.get(op, ())]
)
def test_agrees_with_litert(op, dtype):
    for case in _standard_cases(op, dtype):
        ours, theirs = interpret(*case), litert_reference(*case)
        if op == "TFLite_Detection_PostProcess":
            # LiteRT leaves what was in memory in the slots that it does not fill.
            for output in theirs[:3]:
                output[0, ~ours[0][0].any(axis=1)] = 0
            assert dtype is F32 or (ours[0] == theirs[0]).all(), "quantized, even boxes are equal"
        assert_agree(ours, theirs, repr(case))


def test_local_response_agrees_with_the_kernel_that_litert_uses_by_default():
    """Its reference kernel leaves the last channel out of each window, unlike TensorFlow."""
    for model, (x,) in _standard_cases("LOCAL_RESPONSE_NORMALIZATION", F32):
        content = serialize(model, Dialect.TFLITE)
        peer = package("ai_edge_litert.interpreter").Interpreter(model_content=content)
        peer.allocate_tensors()
        peer.set_tensor(peer.get_input_details()[0]["index"], x)
        peer.invoke()
        assert_agree(
            interpret(model, [x]), [peer.get_tensor(peer.get_output_details()[0]["index"])]
        )


@pytest.mark.parametrize(("op", "dtype"), [(op, t) for op in _IN_MICRO for t in _IN_MICRO[op]])
def test_equals_tflite_micro(op, dtype):
    for case in _standard_cases(op, dtype):
        assert_agree(interpret(*case), tflite_micro(case.model)(case.inputs), repr(case))


def _real(stored, tensor):
    quantization = tensor.quantization
    return ((stored - quantization.zero_points) * quantization.scales).astype(np.float32)


def _in_float(model, inputs):
    """The one node of a quantized model, on the real values of its operands."""
    graph, twins = model.main, {}
    for tensor in graph.tensors:
        if tensor.is_quantized and tensor.value is not None:
            twins[tensor] = Tensor.constant(tensor.name, _real(tensor.value, tensor))
        elif tensor.is_quantized:
            twins[tensor] = replace(tensor, dtype=F32, quantization=None)
    reals = [_real(x, t).reshape(x.shape) for x, t in zip(inputs, graph.inputs, strict=True)]
    return interpret(Model((graph.rewired(twins),)), reals)


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize(
    "op",
    [
        *("REDUCE_MAX", "REDUCE_MIN", "CUMSUM", "TOPK_V2", "SOFTMAX", "LOG_SOFTMAX"),
        *("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D", "MaxPoolWithArgmax"),
        *("L2_NORMALIZATION", "LOCAL_RESPONSE_NORMALIZATION", "RMS_NORM", "INSTANCE_NORM"),
        "RESIZE_NEAREST_NEIGHBOR",
    ],
)
def test_free_scales_come_within_a_step_of_the_real_result(op, dtype):
    for model, inputs in examples(cases_of(op, dtype, standard=False), COUNT // 2):
        output = model.main.outputs[0]
        if op == "SOFTMAX" and bind(model.main.nodes[0]).has_tflite_scale:
            continue  # ONE's 1/32767 passes for TFLite's 1/32768, and gets its coarser tables.
        steps = _in_float(model, inputs)[0].astype(np.float64) / output.scale + output.zero_point
        error = interpret(model, inputs)[0] - np.clip(steps, *output.dtype.limits)
        assert np.abs(error).max() <= 1, model.main.nodes[0]


def _cases_in_float(seed):
    """One for each operator that takes floats."""
    strategies = [cases_of(op, F32) for op, dtype in PAIRS if dtype is F32]
    return [case for n, s in enumerate(strategies) for case in examples(s, 1, seed + n)]


def test_nan_and_infinity_pass_as_in_the_reference(rng):
    cases = _cases_in_float(seed=100)
    spoiled = {id(case.inputs[0]) for case in cases}
    model, inputs = side_by_side(cases)
    native, reference = Session(model), Session(model, engine="reference")
    for specials in ([np.nan], [np.inf], [-np.inf], [np.inf, -np.inf, np.nan]):
        arrays = [x.copy() for x in inputs]
        for array, original in zip(arrays, inputs, strict=True):
            if id(original) in spoiled:
                array.flat[rng.integers(array.size, size=len(specials))] = specials
        assert_agree(native.run(*arrays), reference.run(*arrays), specials)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_lengths_that_vary_need_one_compile(dtype, compiles):
    sketch = Sketch(dtype=dtype)
    batch, sequence = (Symbol(name, 2).dim for name in ("batch", "sequence"))
    x = sketch.operand([batch, sequence, 20])
    by_sequence = sketch.add("TRANSPOSE", x, np.array([0, 2, 1]))
    gamma, one = sketch.operand([20], constant=True), np.array(1, np.int32)
    outputs = [
        sketch.add("RMS_NORM", x, gamma, epsilon=1e-3),
        sketch.add("INSTANCE_NORM", by_sequence, gamma, gamma, epsilon=1e-3),
        sketch.add("LOCAL_RESPONSE_NORMALIZATION", x, radius=2),
        *(sketch.add(op, by_sequence) for op in ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")),
        *(sketch.add(op, x, one) for op in ("REDUCE_MAX", "CUMSUM")),
        sketch.add("ARG_MAX", x, np.array(2), dtype=DType.INT64),
    ]
    if dtype is F32:
        outputs += [sketch.add(op, t, one) for op in ("MEAN", "SUM") for t in (x, by_sequence)]
    model = sketch.model(*outputs)
    session = Session(model)
    for shape in ([2, 2, 20], [1, 37, 20], [3, 0, 20], [0, 5, 20]):
        values = sketch.random(dtype, shape)
        assert_agree(session.run(values), interpret(model, [values]), shape)
    assert len(compiles) == 1


@pytest.mark.parametrize("dtype", [F32, I8])
def test_between_convolutions_with_operators_fused_after(dtype):
    """There images have borders and may have their sign bits flipped."""
    sketch = Sketch(dtype=dtype)
    x = sketch.weighted("CONV_2D", sketch.operand([2, 5, 6, 3]), [20, 1, 1, 3])
    gamma, size = sketch.operand([20], constant=True), np.array([7, 9], np.int32)
    window = {"filter_height": 2, "filter_width": 3}
    middles = [
        *(sketch.add(op, x, size) for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
        sketch.add("L2_POOL_2D", x, **window),
        sketch.add("REDUCE_MIN", x, np.array([1]), keep_dims=True),
        sketch.add("INSTANCE_NORM", x, gamma, gamma, epsilon=1e-3),
        sketch.add("RMS_NORM", x, gamma, epsilon=1e-3),
    ]
    fused = [sketch.binary("ADD", t, sketch.operand([20], constant=True)) for t in middles]
    outputs = [sketch.weighted("CONV_2D", t, [4, 3, 3, 20]) for t in (x, *fused)]
    flat = sketch.weighted("CONV_2D", x, [20, 1, 1, 20])
    for op, *operands in (
        ["LOCAL_RESPONSE_NORMALIZATION"],
        ["LOG_SOFTMAX"],
        ["CUMSUM", size[:1] - 5],
    ):
        outputs.append(sketch.weighted("CONV_2D", sketch.add(op, flat, *operands), [4, 1, 1, 20]))
    outputs.append(sketch.weighted("CONV_2D", flat, [4, 1, 1, 20]))
    outputs.append(sketch.add("ARG_MAX", flat, np.array(3), dtype=DType.INT64))
    target = "byte-dot" if "byte-dot" in TARGETS else "host"
    assert_native_agrees(*sketch.case(*outputs), [target])


@pytest.mark.parametrize("target", HOST_TARGETS[:2])
def test_a_quantized_detector_gives_the_same_bits_in_both_engines(target):
    ((model, inputs),) = examples(cases_of("TFLite_Detection_PostProcess", U8), 1, 3)
    boxes = interpret(model, inputs)[0]
    assert np.count_nonzero(boxes) > 8
    np.testing.assert_array_equal(Session(model, target=target).run(*inputs)[0], boxes)
