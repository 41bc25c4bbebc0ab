"""PyTorch's quantization-aware exports become integer models."""

import numpy as np
import pytest

import roundel
from tests.support.models.onnx_models import onnxruntime_session, run_litert, write_onnx

LAYER = """g (float[n, 4, {sizes}] x) => (float[n, 6, {outputs}] y) {{
    q = QuantizeLinear(x, sx, zx)  c = Clip(q, , top)  d = DequantizeLinear(c, sx, zx)
    qw = QuantizeLinear<axis=0>(w, sw, zw)  dw = DequantizeLinear<axis=0>(qw, sw, zw)
    a = Conv<group={groups}, pads=[{pads}]>(d, dw)  b = Div(a, factor)  e = Add(b, bias)
    f = BatchNormalization(e, gamma, beta, mean, variance)  r = Relu(f)
    q2 = QuantizeLinear(r, sy, zy)  c2 = Clip(q2, , top)  d2 = DequantizeLinear(c2, sy, zy)
    m = MaxPool<kernel_shape=[{window}], pads=[{pads}]>(d2)
    q3 = QuantizeLinear(m, sy, zy)  y = DequantizeLinear(q3, sy, zy) }}"""


@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 2), (3, 1), (3, 2)])
def test_a_convolution_absorbs_its_batch_norm(rank, groups, tmp_path, rng):
    def listed(entry, count=rank):
        return ",".join([entry] * count)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    lists = {"sizes": listed("5"), "pads": listed("1", 2 * rank), "window": listed("3")}
    by_channel = (6, *[1] * rank)
    constants = {
        "sx": np.float32(0.03),
        "zx": np.uint8(64),
        "sy": np.float32(0.02),
        "zy": np.uint8(0),
        "w": normal(6, 4 // groups, *[3] * rank) / 9,
        "top": np.uint8(127),
        "sw": np.linspace(0.004, 0.006, 6, dtype=np.float32),
        "zw": np.zeros(6, np.int8),
        "factor": abs(normal(*by_channel)) + 0.5,
        "bias": normal(*by_channel),
        "gamma": np.float32([1, -2, 0.5, 3, -1, 1]),
        "beta": normal(6),
        "mean": normal(6),
        "variance": abs(normal(6)) + 0.5,
    }
    text = LAYER.format(groups=groups, outputs=listed("5"), **lists)
    path, x = write_onnx(tmp_path / "m.onnx", text, **constants), normal(2, 4, *[5] * rank)
    model = roundel.load(path)
    *inner, _ = model._ir.main.nodes
    assert {node.outputs[0].dtype for node in inner} <= {"int8", "uint8", "int32"}
    (got,) = roundel.Session(
        model, engine="native" if rank == 3 == groups + 2 else "reference"
    ).run(x)
    assert np.abs(got - onnxruntime_session(path)(x)[0]).max() <= 0.02 * 1.01


@pytest.mark.parametrize("pool", ["GlobalAveragePool", "AveragePool<kernel_shape=[3,3]>"])
def test_a_pool_with_no_quantizer_after_it_stays_integer(pool, tmp_path, rng):
    text = f"""g (float[n, 8, 3, 3] x) => (float[n, 5] y) {{
        q = QuantizeLinear(x, sx, z)  d = DequantizeLinear(q, sx, z)  p = {pool}(d)  f = Flatten(p)
        dw = DequantizeLinear(w, sw)  g = Gemm<transB=1>(f, dw, bias)
        q2 = QuantizeLinear(g, sy, z)  y = DequantizeLinear(q2, sy, z) }}"""
    scales = dict(zip(("sx", "sw", "sy"), np.float32([0.05, 0.01, 0.02]), strict=True))
    w, bias = rng.integers(-127, 128, (5, 8), np.int8), rng.standard_normal(5, np.float32)
    path = write_onnx(tmp_path / "m.onnx", text, w=w, bias=bias, z=np.uint8(120), **scales)
    model, x = roundel.load(path), rng.standard_normal((9, 8, 3, 3), np.float32)
    assert all(node.outputs[0].dtype != "float32" for node in model._ir.main.nodes[:-1])
    model.save(tmp_path / "m.tflite")
    (expected,) = onnxruntime_session(path)(x)
    reference = roundel.Session(model, engine="reference")
    for (got,) in (reference.run(x), run_litert(tmp_path / "m.tflite", [x])):
        assert np.abs(got - expected).max() <= 0.02 * 1.01
