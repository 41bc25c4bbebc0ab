"""ONE's own cases for its quantizer."""

import json

import numpy as np

from roundel.formats.source import ModelFile
from roundel.ir import DType
from roundel.quantization.applying import apply
from roundel.quantization.ranges import recorded, with_recorded
from roundel.quantization.scheme import Scheme
from roundel.quantization.weights import quantize_dequantize_weights
from tests.support.quantizing import named, ranges_of
from tests.support.recipes import through_circle


def recipe(corpus, name):
    (path,) = (corpus / "recipes").glob(f"*/{name}.recipe")
    return path


def assert_as_expected(model, expected):
    """By the corpus's own tolerances, but for scales, where 1e-5 would let anything pass."""
    tensors = named(model)
    for name, facts in expected.items():
        tensor, parameters = tensors[name], tensors[name].quantization
        for fact, wanted in facts.items():
            if fact == "weights":
                most = {DType.FLOAT32: 1e-5, DType.INT64: 5}.get(tensor.dtype, 1)
                got, tolerances = tensor.value, (1e-5 * (tensor.dtype is DType.FLOAT32), most)
            else:
                got, tolerances = {
                    "scale": (parameters.scales, (1e-5, 0)),
                    "zero_point": (parameters.zero_points, (0, 0)),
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
    measured = through_circle(with_recorded(rounded, ranges_of(rounded, samples, percentile=1)))
    assert recorded(measured)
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
