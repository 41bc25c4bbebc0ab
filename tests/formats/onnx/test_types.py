"""float64, bfloat16, uint64, the bitwise operators and Det."""

import numpy as np
import pytest

import roundel
from roundel.formats.arrays import write_arrays
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import assert_imports, write_onnx
from tests.support.tools import package


def results(path, *inputs):
    """Runs both engines, which must give the same bits."""
    native, reference = (
        roundel.Session(path, engine=e).run(*inputs) for e in ("native", "reference")
    )
    assert [y.tobytes() for y in native] == [y.tobytes() for y in reference]
    return native


def test_float64_is_computed_in_float32_between_declared_types(tmp_path):
    text = """g (double[n] x, int64[n] i) => (double[n] y) {
        angles = Mul(table, large)  sines = Sin(angles)  found = Gather(sines, i)
        y = Add(x, found) }"""
    table, x, i = np.arange(4) / 3, np.linspace(-1, 1, 19), np.arange(19) % 4
    path = write_onnx(tmp_path / "m.onnx", text, table=table, large=1e9)
    assert_agree(results(path, x, i), [x + np.sin(table * 1e9)[i]], tolerance=1e-6)
    assert_imports(path, [x, i])
    assert roundel.export(
        roundel.load(path).with_input_shapes([[19], [19]]), tmp_path / "c", data=[[x, i]]
    )["exact"]


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("d = Cast<to=11>(i)  h = Add(d, d)  j = Cast<to=7>(h)  y = Cast<to=11>(j)", "few digits"),
        ("y = Mul(x, huge)", "outside the range"),
        ("y = Log(x)", "logarithm"),
    ],
)
def test_float64_is_refused_where_float32_would_not_do(nodes, problem, tmp_path):
    text = f"g (double[2] x, int64[2] i) => (double[2] y) {{ {nodes} }}"
    with pytest.raises(roundel.UnsupportedError, match=problem):
        roundel.load(write_onnx(tmp_path / "m.onnx", text, huge=1e100))


def test_bfloat16_rounds_at_casts_and_outputs(tmp_path):
    bfloat16 = package("ml_dtypes").bfloat16
    text = """g (bfloat16[7] x, float[7] f) => (bfloat16[7] y, float[7] z, bfloat16[7] same) {
        y = Mul(x, w)  b = Cast<to=16>(f)  z = Cast<to=1>(b)  same = Identity(w) }"""
    f = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -0.3, 3.4e38, -np.inf, np.nan, 1e-40])
    x, w = f.astype(bfloat16), np.linspace(0.1, 0.9, 7).astype(bfloat16)
    path = write_onnx(tmp_path / "m.onnx", text, w=w)
    y, z, same = results(path, x, f)
    assert y.dtype == same.dtype == bfloat16
    np.testing.assert_array_equal(np.float32([y, z, same]), np.float32([x * w, x, w]))
    write_arrays(tmp_path / "y.npz", [("same", same)])
    assert_agree([np.load(tmp_path / "y.npz")["same"]], [np.float32(w)])
    assert roundel.export(path, tmp_path / "c", verify=True)["exact"]
    assert roundel.diff(path, path, roundel.Data.random(1)).outputs[0].identical


@pytest.mark.parametrize("declared", ["double", "bfloat16"])
def test_passes_and_the_quantizer_stop_at_the_casts_of_the_interface(declared, tmp_path):
    text = f"""g ({declared}[2, 3] x) => ({declared}[3, 2] y) {{
        t = Transpose(x)  y = Relu(t) }}"""
    model = roundel.optimize(write_onnx(tmp_path / "m.onnx", text))
    x = np.arange(-2, 4).reshape(2, 3).astype(model.inputs[0].dtype.numpy)
    for version in model, roundel.quantize(model, [[x]]):
        (y,) = roundel.Session(version, engine="reference").run(x)
        assert y.dtype == x.dtype
        np.testing.assert_allclose(np.float32(y), np.float32(x).T.clip(0), atol=0.03)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_bitwise_operators(dtype, tmp_path, rng):
    text = f"""g ({dtype}[n] a, {dtype}[n] b) => (p, q, r, s, left, right) {{
        p = BitwiseAnd(a, b)  q = BitwiseOr(a, b)  r = BitwiseXor(a, b)  s = BitwiseNot(a)
        left = BitShift<direction="LEFT">(a, b)  right = BitShift<direction="RIGHT">(a, b) }}"""
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 90), dtype, endpoint=True)
    b[:70] = np.arange(-2, 68).astype(dtype)
    path = write_onnx(tmp_path / "m.onnx", text)
    assert_agree(results(path, a, b), [a & b, a | b, a ^ b, ~a, a << b, a >> b])
    if dtype == "int8":
        model = roundel.load(path).with_input_shapes([[90], [90]])
        assert roundel.export(model, tmp_path / "c", data=[[a, b]])["exact"]


def test_litert_has_xor_and_the_right_shift_but_no_and(tmp_path):
    text = """g (uint8[3] a, uint8[3] b) => (uint8[3] y) {
        c = BitwiseXor(a, b)  y = BitShift<direction="RIGHT">(c, two) }"""
    assert_imports(
        write_onnx(tmp_path / "m.onnx", text, two=np.uint8(2)),
        np.uint8([[1, 200, 77], [9, 3, 255]]),
    )
    text = "g (int32[3] a) => (int32[3] y) { y = BitwiseAnd(a, a) }"
    with pytest.raises(roundel.UnsupportedError, match="RoundelBitwiseAnd"):
        roundel.load(write_onnx(tmp_path / "m.onnx", text)).save(tmp_path / "m.tflite")


def test_uint64_uses_all_its_bits(tmp_path):
    text = """g (uint64[n, 1] a, uint64[n] b) => (p, q, r, s, t) {
        p = Mul(a, b)  q = Div(a, b)  r = Mod(a, b)  s = Less(a, b)  t = Max(a, b) }"""
    b = np.array([1, 2, 7, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 2, 2**64 - 1], np.uint64)
    a = b[:, None]
    expected = [a * b, a // b, a % b, a < b, np.maximum(a, b)]
    assert_agree(results(write_onnx(tmp_path / "m.onnx", text), a, b), expected)


def test_determinants_of_any_size(tmp_path, rng):
    session = roundel.Session(
        write_onnx(tmp_path / "m.onnx", "g (float[3, n, n] x) => (y) { y = Det(x) }")
    )
    for size in (1, 2, 6):
        x = rng.normal(size=(3, size, size)).astype(np.float32)
        x[0, :, 0], x[1] = 0, np.eye(size)[::-1]
        assert_agree(session.run(x), [np.linalg.det(x)])
