"""Each operator between a QDQ pair is within a step of onnxruntime, however the scales differ."""

import numpy as np
import pytest

import roundel
from tests.support.models.onnx_models import onnxruntime_session, operators, run_litert, write_onnx

LINEAR = 'Resize<mode="linear", coordinate_transformation_mode="{}">(a, , {})'
#: These stay integer at every scale that is tried.
INTEGER = {
    "pad": "r = Pad(a, margins, large)",
    "relu6": "r = Clip(a, zero, six)",
    "relu6 of a sum": "s = Add(a, b)  r = Clip(s, zero, six)",
    "average pool": "r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
    "max pool": "r = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)",
    "global pool": "r = GlobalAveragePool(a)",
    "doubling": "r = " + LINEAR.format("half_pixel", "twice"),
    "product": "r = Mul(a, b)",
    "concatenation": "r = Concat<axis=1>(a, b)",
    "hard swish": "r = HardSwish(a)",
    "sigmoid": "r = Sigmoid(a)",
    "tanh": "r = Tanh(a)",
}
OTHERS = {
    "pool of a pad": "p = Pad(a, margins, large)  r = AveragePool<kernel_shape=[2,2]>(p)",
    "tripling": "r = " + LINEAR.format("half_pixel", "thrice"),
    "aligned corners": "r = " + LINEAR.format("align_corners", "twice"),
    "softmax": "r = Softmax(a)",
}
CONSTANTS = {
    "margins": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    "twice": np.float32([1, 1, 2, 2]),
    "thrice": np.float32([1, 1, 3, 3]),
    "large": np.float32(20),
    "zero": np.float32(0),
    "six": np.float32(6),
    "a_scale": np.float32(0.07),
    "b_scale": np.float32(0.04),
}


@pytest.mark.parametrize("name", [*INTEGER, *OTHERS])
@pytest.mark.parametrize(
    ("dtype", "share_of_range"), [(np.int8, 1.3), (np.uint8, 1.0), (np.int8, 0.1), (np.uint8, 0.2)]
)
def test_unlike_scales_are_within_a_step(name, dtype, share_of_range, tmp_path, rng):
    limits, kind = np.iinfo(dtype), dtype.__name__
    inputs = rng.integers(limits.min, limits.max, (2, 1, 3, 7, 50), dtype, endpoint=True)
    constants = CONSTANTS | {"a_zero": dtype(limits.min + 100), "b_zero": dtype(limits.min + 150)}
    head = f"g ({kind}[1,3,7,50] x, {kind}[1,3,7,50] u)"
    body = f"""a = DequantizeLinear(x, a_scale, a_zero)  b = DequantizeLinear(u, b_scale, b_zero)
        {(INTEGER | OTHERS)[name]}"""
    text = f"{head} => (float[?,?,?,?] r) {{ {body} }}"
    (real,) = onnxruntime_session(write_onnx(tmp_path / "real.onnx", text, **constants))(*inputs)
    scale = np.float32(np.ptp(real) / 255 * share_of_range)
    zero = dtype(np.clip(limits.min + 128 - np.median(real) / scale, limits.min, limits.max))
    text = f"{head} => ({kind}[?,?,?,?] y) {{ {body}  y = QuantizeLinear(r, y_scale, y_zero) }}"
    path = write_onnx(tmp_path / "m.onnx", text, **constants, y_scale=scale, y_zero=zero)

    model = roundel.load(path)
    assert name in OTHERS or "DEQUANTIZE" not in operators(model)
    model.save(saved := path.with_suffix(".tflite"))
    (expected,) = onnxruntime_session(path)(*inputs)
    ours = roundel.Session(model, engine="native" if share_of_range == 0.1 else "reference")
    for (got,) in (ours.run(*inputs), run_litert(saved, inputs)):
        assert np.abs(got.astype(int) - expected).max() <= 1
