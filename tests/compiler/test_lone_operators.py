"""ONNX operators that import as several, which the compiler puts together again."""

import numpy as np
import onnx.parser
import pytest

import roundel
from roundel.compiler.pipeline import run_stages_as_declared
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import assert_imports, onnxruntime_session, write_onnx

CONSTANTS = {"pads": [0, 0, 2, 1, 0, 0, 3, 2], "sizes": [2, 18, 7, 50], "last": [3]}


def steps_of(path):
    stages = run_stages_as_declared(link(roundel.load(path)._ir), TARGETS["avx2"])
    return ["+".join(step.info.operators) for step in stages.lowered.steps]


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)", ["MAX_POOL_2D"]),
        ("y = AveragePool<kernel_shape=[2, 3]>(x)", ["AVERAGE_POOL_2D"]),
        ('y = Resize<mode="linear">(x, , , sizes)', ["RESIZE_BILINEAR"]),
        ("y = SpaceToDepth<blocksize=2>(x)", ["TRANSPOSE"]),
        ("y = DepthToSpace<blocksize=3>(x)", ["TRANSPOSE"]),
        ('y = Pad<mode="edge">(x, pads)', ["GATHER_OF_RUNS"]),
        ('y = Pad<mode="wrap">(x, pads)', ["GATHER_OF_RUNS"]),
        ("y = ReduceMax(x, last)", ["REDUCE_EXTREME"]),
        ("y = ReduceL1(x, last)", ["SUM_OF_TERMS"]),
        ("a = Exp(x) b = Neg(a) c = Sigmoid(a) y = Max(b, c)", ["EXP+NEG+LOGISTIC+MAXIMUM"]),
    ],
)
def test_they_take_one_pass_over_the_image(tmp_path, rng, nodes, steps):
    text = f"g (float[2, 18, 12, 22] x) => (float y) {{ {nodes} }}"
    path = write_onnx(tmp_path / "m.onnx", text, **CONSTANTS)
    assert steps_of(path) == steps
    x = rng.standard_normal((2, 18, 12, 22), np.float32)
    x[1, 2, 3] = -np.inf if "ReduceMax" in nodes else 0
    assert_agree(roundel.Session(path).run(x), onnxruntime_session(path)(x))


def test_an_instance_norm_stores_no_differences(tmp_path, rng):
    text = "g (float[2, 3, 9, 11] x) => (float y) { y = InstanceNormalization(x, gain, bias) }"
    gain, bias = rng.standard_normal((2, 3), np.float32)
    path = write_onnx(tmp_path / "m.onnx", text, gain=gain, bias=bias)
    assert len(steps_of(path)) == 3
    assert_imports(path, [rng.standard_normal((2, 3, 9, 11), np.float32) + 5])


@pytest.mark.parametrize("op", ["Atan", "Asin", "Acos"])
def test_inverse_trigonometry_is_one_accurate_pass(op, tmp_path):
    tiny = np.geomspace(1e-20, 1, 200)
    x = np.float32([0, *tiny, *(1 - tiny), *np.linspace(0, 1, 999), *(1 / tiny), np.inf, np.nan])
    x = np.concatenate([x, -x])
    path = write_onnx(tmp_path / "m.onnx", f"g (float[{x.size}] x) => (float y) {{ y = {op}(x) }}")
    assert len(steps_of(path)) == 1
    with np.errstate(invalid="ignore"):
        exact = getattr(np, f"arc{op[1:]}")(x.astype(np.float64))
    np.testing.assert_allclose(roundel.Session(path).run(x)[0], exact, rtol=5e-7)


def test_a_long_signal_is_interpolated_where_onnxruntime_does(tmp_path, rng):
    text = 'g (float[1, 1, 11335] x) => (float y) { y = Resize<mode="linear">(x, , , sizes) }'
    path = write_onnx(tmp_path / "m.onnx", text, sizes=[1, 1, 14735])
    assert not any("SUM" in step for step in steps_of(path))
    assert_imports(path, [rng.standard_normal((1, 1, 11335), np.float32)])


@pytest.mark.parametrize(
    ("ports", "attributes", "shape", "angles"),
    [
        (("b, 2, t, d", "m, h"), "interleaved=1", (1, 2, 3, 8), 4),
        (("b, t, c", "9, 4"), "num_heads=2", (1, 3, 16), 4),
        (("b, 2, t, d", "9, 2"), "rotary_embedding_dim=4", (1, 2, 3, 8), 2),
    ],
)
def test_rotary_embedding_of_symbolic_heads(ports, attributes, shape, angles, tmp_path, rng):
    x, table = ports
    text = f"""<ir_version: 10, opset_import: ["": 23]>
        g (float[{x}] x, float[{table}] c, float[{table}] s, int64[b, t] p) => (float y) {{
          y = RotaryEmbedding<{attributes}>(x, c, s, p) }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    arrays = (rng.standard_normal(each, np.float32) for each in (shape, (9, angles), (9, angles)))
    inputs = [*arrays, np.array([[0, 4, 2]])]
    assert_agree(roundel.Session(path).run(*inputs), onnxruntime_session(path)(*inputs))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", ["float", "uint8"])
def test_a_large_image_of_few_channels_becomes_planes(kind, threads, tmp_path, rng):
    text = f"g ({kind}[301, 299, 3] x) => ({kind} y) {{ y = Transpose<perm=[2, 0, 1]>(x) }}"
    x = rng.integers(0, 256, (301, 299, 3)).astype(np.uint8 if kind == "uint8" else np.float32)
    (y,) = roundel.Session(write_onnx(tmp_path / "m.onnx", text), threads).run(x)
    np.testing.assert_array_equal(y, x.transpose(2, 0, 1), strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_gathered_elements_wrap_and_are_checked(tmp_path, rng, axis):
    text = (
        f"g (float[7, 7] x, int64[6, 5] i) => (float y) {{ y = GatherElements<axis={axis}>(x, i) }}"
    )
    path = write_onnx(tmp_path / "m.onnx", text)
    assert steps_of(path) == ["GATHER_BY_COORDINATES"]
    x, indices = rng.standard_normal((7, 7), np.float32), rng.integers(-7, 7, (6, 5))
    session = roundel.Session(path)
    assert_agree(session.run(x, indices), onnxruntime_session(path)(x, indices))
    for wrong in 7, -8:
        indices[5, 4] = wrong
        with pytest.raises(roundel.InputError, match=f"index {wrong}"):
            session.run(x, indices)


@pytest.mark.parametrize(
    ("filters", "groups", "layers"),
    [((4, 3, 3, 3), 2, ["TRANSPOSE_CONV"] * 2), ((4, 1, 4, 6), 4, ["DEPTHWISE_CONV_2D"])],
)
def test_grouped_transposed_convolutions_multiply_no_zeros(tmp_path, rng, filters, groups, layers):
    text = f"""g (float[1, 4, 5, 6] x) => (float y) {{
        y = ConvTranspose<group={groups}, strides=[2, 3], pads=[1, 1, 0, 2]>(x, w, b) }}"""
    shapes = (1, 4, 5, 6), filters, groups * filters[1]
    x, w, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    path = write_onnx(tmp_path / "m.onnx", text, w=w, b=b)
    assert_imports(path, [x])
    steps = steps_of(path)
    assert [step.rpartition("+")[2] for step in steps if "CONV" in step] == layers
    assert "PAD" not in steps


def test_a_branch_computes_into_the_result_of_its_if(tmp_path, rng):
    text = """g (float[9, 9] x, bool c) => (float[9, 9] y) {
        e = Exp(x)
        r = If<then_branch=t () => (float[9, 9] a) { a = Abs(e) },
               else_branch=f () => (float[9, 9] b) { b = Transpose(e) }>(c)
        y = Softmax(r) }"""
    path, x = write_onnx(tmp_path / "m.onnx", text), rng.standard_normal((9, 9), np.float32)
    session, judge = roundel.Session(path), onnxruntime_session(path)
    for condition in map(np.array, (True, False)):
        assert_agree(session.run(x, condition), judge(x, condition))


def test_large_outputs_whose_size_depends_on_data_stay_the_callers(tmp_path):
    text = "g (int64 start, int64 stop) => (int64[n] y) { y = Range(start, stop, one) }"
    session = roundel.Session(write_onnx(tmp_path / "m.onnx", text, one=1))
    bounds = [(0, 300_000), (5, 300_000), (9, 80_000), (1, 4), (7, 900_000), (8, 900_000)]
    outputs = [session.run(*map(np.array, ends))[0] for ends in bounds]
    for ends, output in zip(bounds, outputs, strict=True):
        np.testing.assert_array_equal(output, np.arange(*ends), strict=True)
