"""ONE's own cases for its quantizer, and every real float model in every scheme."""

import json

import numpy as np
import pytest

from roundel.compiler.pipeline import without_kernels
from roundel.formats.source import ModelFile
from roundel.ir import DType
from roundel.ops.core.linking import link
from roundel.passes.legalization import for_litert
from roundel.quantization.calibration.ranges import recorded_ranges, with_recorded_ranges
from roundel.quantization.one.fake_quant import fake_quantize
from roundel.quantization.one.requantize import requantize
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.pipeline import quantize
from roundel.quantization.ptq.convert import apply
from roundel.quantization.ptq.weights import quantize_dequantize_weights
from roundel.quantization.scheme import Scheme
from roundel.runtime.session import Session
from tests.support.engines import assert_agree, interpret, litert_reference, tflite_micro
from tests.support.quantizing import (
    ALL_SCHEMES,
    FULL,
    error_of,
    named,
    ranges_of,
    real_outputs,
    stored_inputs,
)
from tests.support.recipes import through_circle
from tests.support.rules import assert_rules_hold
from tests.support.stored_outputs import EXPORTED, stored_sets

#: tflite-micro has all the operators of these.
IN_MICRO = """
    ad01_float ad01_hybrid face_detection_sparse face_landmark_fp16 hand_landmark_fp16
    hello_world_float iris_landmark_float kws_hybrid mnist_lstm_float mobilenet_v1_025_224_float
    movie_review_float resnet8_float resnet_large_float vww_float
""".split()  # noqa: SIM905
FLOAT_MODELS = [f"models/{name}.tflite" for name in (*IN_MICRO, "selfie_segmentation_fp16")]
FLOAT_MODELS += [
    f"exported/{name}.{end}" for name in EXPORTED.split() for end in ("circle", "onnx")
]
#: Its output is the class token's, which is a tenth the size of the patches that share its scale.
COARSE = {"vit_like": 0.15}
QUICK = [
    ("models/kws_hybrid.tflite", "int8"),
    ("models/mnist_lstm_float.tflite", "int8"),
    ("models/ad01_float.tflite", "uint8"),
    ("exported/dynamic_seq.circle", "int16"),
]


def recipe(corpus, name):
    (path,) = (corpus / "recipes").glob(f"*/{name}.recipe")
    return path


def assert_as_expected(model, expected):
    """By the corpus's own tolerances, or closer: scales by their ratio, and activations exactly."""
    tensors = named(model)
    for name, facts in expected.items():
        if name == ".json":
            # A nameless bias of zeros, which ONE once gave a TRANSPOSE_CONV that had none.
            assert facts == {"weights": [0]}
            assert len(model.main.nodes[0].operands) == 3
            continue
        tensor, parameters = tensors[name], tensors[name].quantization
        if "min" in facts and "zero_point" in facts:
            # Where a zero point is a tie, the range moves with it.
            moved = (facts["zero_point"] - parameters.zero_points) * parameters.scales
            facts = facts | {end: facts[end] + moved for end in ("min", "max")}
        for fact, wanted in facts.items():
            if fact == "weights":
                most = {DType.FLOAT32: 1e-5, DType.INT64: 5}.get(tensor.dtype, 1)
                got, tolerances = tensor.value, (1e-5 * (tensor.dtype is DType.FLOAT32), most)
            else:
                got, tolerances = {
                    "scale": (parameters.scales, (1e-5, 0)),
                    "zero_point": (parameters.zero_points, (0, tensor.data is not None)),
                    "min": (parameters.minimum, (1e-5, 1e-5)),
                    "max": (parameters.maximum, (1e-5, 1e-5)),
                }[fact]
            np.testing.assert_allclose(got, wanted, *tolerances, err_msg=f"{fact} of {name}")


def stages(corpus, case):
    """Each step reads the file that the one before wrote, as ONE's programs do."""
    model = ModelFile(recipe(corpus, case["recipe"])).model
    options = {"granularity": case["granularity"], "config": case.get("config")}
    if "inputs" not in case:
        scheme = Scheme.of(case["dtype"].replace("int", "w"), save_min_max=True, **options)
        return {"wo_quantization": apply(model, {}, scheme).model}
    scheme = Scheme.of(case["dtype"], save_min_max=True, **options)
    rounded = through_circle(quantize_dequantize_weights(model, scheme))
    samples = [
        [np.float32(x).reshape(t.shape) for x, t in zip(record, rounded.main.inputs, strict=True)]
        for record in case["inputs"]
    ]
    measured = through_circle(
        with_recorded_ranges(rounded, ranges_of(rounded, samples, percentile=1))
    )
    assert recorded_ranges(measured)
    result = through_circle(apply(measured, None, scheme).model)
    return {"fake_quantization": rounded, "record_minmax": measured, "quantization": result}


def test_ones_expected_scales_zero_points_and_weights(corpus):
    paths = sorted((corpus / "quantization").glob("*.json"))
    assert len(paths) == 41
    failures = []
    for path in paths:
        case = json.loads(path.read_text())
        models = stages(corpus, case)
        for stage, expected in case["expected"].items():
            try:
                assert_as_expected(models[stage], expected)
            except AssertionError as error:
                failures.append(f"{path.name}, {stage}: {error}")
    assert not failures, "\n".join(failures)


def after_steps(model, case, folder, inputs):
    if case["steps"] == ["requantize"]:
        return requantize(model)
    if case["steps"] == ["fake_quantize"]:
        return fake_quantize(model)
    scheme = Scheme.of(
        case["dtype"],
        granularity=case["granularity"],
        input_type=case.get("input_dtype"),
        output_type=case.get("output_dtype"),
        config=folder / case["config"] if "config" in case else None,
    )
    if "quantize_dequantize_weights" in case["steps"]:
        model = quantize_dequantize_weights(model, scheme)
    return apply(model, ranges_of(model, [inputs]), scheme).model


def test_ones_rules_hold_and_the_results_run(corpus, rng):
    cases = json.loads((corpus / "recipes" / "quantize.json").read_text())
    assert len(cases) == 51
    for number, (name, case) in enumerate(cases.items()):
        path = recipe(corpus, name)
        model = ModelFile(path).model
        inputs = [rng.uniform(-1, 1, t.shape).astype(np.float32) for t in model.main.inputs]
        result = after_steps(model, case, path.parent, inputs)
        assert_rules_hold(path.with_suffix(".rule"), result)
        outputs = interpret(result, stored := stored_inputs(result, inputs))
        expected = real_outputs(model, interpret(model, stored_inputs(model, inputs)))
        if case["steps"] == ["requantize"]:
            # Ties round away from a stored zero, which has moved.
            step = model.main.outputs[0].scale
            np.testing.assert_allclose(real_outputs(result, outputs), expected, 0, 1.01 * step)
        else:
            assert error_of(real_outputs(result, outputs), expected) < 0.01, name
        if ALL_SCHEMES or number % 6 == 0:
            assert_agree(Session(result).run(*stored), outputs, name)


@pytest.mark.parametrize(
    ("name", "to"), [(n, to) for n in FLOAT_MODELS for to in FULL] if ALL_SCHEMES else QUICK
)
def test_a_real_model_quantizes_and_the_engines_agree(corpus, name, to):
    model, sets = ModelFile(corpus / name).model, stored_sets(corpus / name)
    result = quantize(model, [inputs for inputs, _ in sets], Scheme.of(to), QuantizeOptions())
    model, (inputs, expected) = through_circle(result.model), sets[-1]
    stored = stored_inputs(model, inputs)
    outputs = interpret(model, stored)
    assert not any(without_kernels(link(model)))
    native = Session(model).run(*stored)
    if result.left_float:
        # The engines' floats differ in the last bits, which can move a later rounding by a step.
        assert error_of(real_outputs(model, native), real_outputs(model, outputs)) < 0.01
    else:
        assert_agree(native, outputs)
    # Further outputs, such as the chance that a photo without hands has one, are below a step.
    judged = slice(None if to == "int16" else 1)
    error = error_of(real_outputs(model, outputs)[judged], expected[judged])
    most = 0.01 if to == "int16" else COARSE.get((corpus / name).stem, 0.1)
    assert error < most
    if to == "int8":
        theirs = litert_reference(for_litert(model), stored, "AUTO")
        assert error_of(real_outputs(model, theirs)[judged], expected[judged]) < most
        if (corpus / name).stem in IN_MICRO:
            assert_agree(tflite_micro(model)(stored), outputs)
