"""ONNX's operators for detection, warping and scattering, at sizes that are known only in a run."""

import re
from typing import NamedTuple

import numpy as np
import pytest

import roundel
from roundel import reference
from roundel.firmware.bounded import with_padded_nms
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree, next_target
from tests.support.finite_differences import check_by_differences
from tests.support.models.onnx_models import onnxruntime_session, run_litert, write_onnx

TYPES = {"float32": "float", "int64": "int64", "int32": "int32"}
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape, scale=1.0):
    return rng.normal(0, scale, shape).astype(np.float32)


def boxes(*shape, size=10.0):
    starts = rng.uniform(-0.2 * size, size, (*shape, 2))
    return np.float32(np.concatenate([starts, starts + rng.uniform(0, size, starts.shape)], -1))


def f32(number):
    return np.array(number, np.float32)


class Case(NamedTuple):
    #: A node whose inputs are x0, x1 and so on, or constants.
    node: str
    #: Makes the inputs from a size. The axes that change with it are dynamic.
    inputs: object
    constants: dict = {}  # noqa: RUF012
    outputs: int = 1
    opset: int = 20

    def write(self, folder, sizes=(3, 4)):
        ports = []
        for number, (a, b) in enumerate(zip(*map(self.inputs, sizes), strict=True)):
            pairs = enumerate(zip(a.shape, b.shape, strict=True))
            dims = ", ".join(str(m) if m == n else f"x{number}_{axis}" for axis, (m, n) in pairs)
            ports.append(f"{TYPES[a.dtype.name]}{f'[{dims}]' if dims else ''} x{number}")
        names = ", ".join(f"y{n}" for n in range(self.outputs))
        text = f"g ({', '.join(ports)}) => ({names}) {{ {names} = {self.node} }}"
        return write_onnx(folder / "m.onnx", text, self.opset, **self.constants)


def grid_sample(mode, padding, corners, axes=2):
    return Case(
        f'GridSample <mode="{mode}", padding_mode="{padding}", align_corners={corners}> (x0, x1)',
        lambda n: [normal(2, 19, *[n, n + 2, 2][:axes]), normal(2, *[n + 1] * axes, axes)],
    )


def roi_align(options):
    return Case(
        f"RoiAlign <output_height=3, output_width=2, spatial_scale=0.7, {options}> (x0, x1, x2)",
        lambda n: [normal(2, 21, n + 4, n + 3), boxes(n - 1), rng.integers(0, 2, n - 1)],
    )


def scatter(op, reduction):
    shapes = {"ScatterElements": [(2, 9), (2, 9)], "ScatterND": [(9, 1), (9, 5)]}[op]
    axis = ", axis=-1" if op == "ScatterElements" else ""
    return Case(
        f'{op} <reduction="{reduction}"{axis}> (x0, x1, x2)',
        lambda n: [normal(n + 1, 5), rng.integers(-2, 2, shapes[0]), normal(*shapes[1])],
    )


def nms_inputs(n):
    return [boxes(2, 20 * n - 20), normal(2, 3, 20 * n - 20).round(1)]


NMS = {"most": np.array([40]), "overlap": f32([0.4]), "least": f32([-0.8])}
CASES = {
    "linear": grid_sample("linear", "zeros", 0),
    "reflected": grid_sample("linear", "reflection", 0),
    "nearest": grid_sample("nearest", "reflection", 1),
    "cubic": grid_sample("cubic", "zeros", 1),
    "volume": grid_sample("linear", "border", 1, axes=3),
    "affine": Case("AffineGrid (x0, x1)", lambda n: [normal(2, 2, 3), np.array([2, 1, n, 5])]),
    "deform": Case(
        "DeformConv <group=2, offset_group=2, pads=[1, 0, 1, 2], strides=[1, 2], dilations=[1, 2]>"
        "(x0, w, x1, b, x2)",
        lambda n: [normal(2, 8, n, 2 * n), normal(2, 24, n, n, scale=2), normal(2, 12, n, n)],
        {"w": normal(6, 4, 3, 2), "b": normal(6)},
        opset=22,
    ),
    "roi": roi_align("sampling_ratio=0"),
    "roi_max": roi_align('mode="max", coordinate_transformation_mode="output_half_pixel"'),
    "roi_pool": Case(
        "MaxRoiPool <pooled_shape=[2, 3], spatial_scale=0.7> (x0, x1)",
        lambda n: [normal(2, 21, n + 4, n + 3), np.c_[f32(np.arange(n) % 2), boxes(n)]],
    ),
    "nms": Case("NonMaxSuppression (x0, x1, most, overlap, least)", nms_inputs, NMS),
    "nms_centres": Case(
        "NonMaxSuppression <center_point_box=1> (x0, x1, x2, overlap)",
        lambda n: [*map(abs, nms_inputs(n)), np.array([5 * n])],
        NMS,
    ),
    "col2im": Case(
        "Col2Im <strides=[1, 2], pads=[1, 0, 1, 1], dilations=[1, 2]> (x0, x1, block)",
        lambda n: [normal(2, 18, n * 3), np.array([n, 6])],
        {"block": np.array([3, 2])},
    ),
    "frames": Case(
        "Col2Im <strides=[1, 4]> (x0, x1, block)",
        lambda n: [normal(1, 18, n), np.array([1, 4 * n + 16])],
        {"block": np.array([1, 18])},
    ),
    "unpool": Case(
        "MaxUnpool <kernel_shape=[2, 2], strides=[2, 2]> (x0, x1)",
        lambda n: [normal(1, 2, n, 3), rng.permutation(24 * n)[: 6 * n].reshape(1, 2, n, 3)],
    ),
    "unique": Case("Unique (x0)", lambda n: [normal(n, 9).round() + 0], outputs=4),
    "unique_rows": Case(
        "Unique <axis=1, sorted=0> (x0)", lambda n: [rng.integers(0, 2, (3, 5 * n))], outputs=4
    ),
    "replace": scatter("ScatterElements", "none"),
    "product": scatter("ScatterElements", "mul"),
    "sum": scatter("ScatterND", "add"),
    "least": scatter("ScatterND", "min"),
    "cache": Case(
        'TensorScatter <mode="circular"> (x0, x1, x2)',
        lambda n: [normal(2, 3, n + 2, 4), normal(2, 3, n, 4), np.array([1, n])],
        opset=24,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_program_matches_onnxruntime_at_every_size(name, tmp_path, compiles):
    path = CASES[name].write(tmp_path)
    model, judge = roundel.load(path), onnxruntime_session(path)
    model.save(tmp_path / "m.circle")
    native = roundel.Session(model, target=next_target("vision")[0])
    reloaded = roundel.Session(tmp_path / "m.circle", engine="reference")
    for size in (3, 7, 2):
        inputs = CASES[name].inputs(size)
        for session in (native, reloaded):
            assert_agree(session.run(*inputs), judge(*inputs), f"{session.engine} at {size}")
    assert len(compiles) == 1


@pytest.mark.parametrize("name", ["linear", "deform", "sum", "col2im", "unpool"])
def test_litert_runs_the_decomposition(name, tmp_path):
    path, inputs = CASES[name].write(tmp_path), CASES[name].inputs(3)
    roundel.load(path).save(tmp_path / "m.tflite")
    assert_agree(run_litert(tmp_path / "m.tflite", inputs), onnxruntime_session(path)(*inputs))


@pytest.mark.parametrize(("name", "code"), [("nms", "RoundelNms"), ("least", "ScatterSlices")])
def test_tflite_refuses_the_rest_by_name(name, code, tmp_path):
    with pytest.raises(roundel.UnsupportedError, match=code):
        roundel.load(CASES[name].write(tmp_path)).save(tmp_path / "m.tflite")


@pytest.mark.parametrize("name", ["linear", "roi", "roi_pool", "product"])
def test_exported_c_matches(name, tmp_path):
    path, inputs = CASES[name].write(tmp_path, (3, 3)), CASES[name].inputs(3)
    assert roundel.export(path, tmp_path / "c", data=[inputs])["exact"]


@pytest.mark.parametrize("name", ["reflected", "deform", "roi"])
def test_quantizing_keeps_coordinates_in_float_and_the_bits_alike(name, tmp_path):
    path, inputs = CASES[name].write(tmp_path, (9, 9)), CASES[name].inputs(9)
    quantized = roundel.quantize(path, [inputs])
    (native,), (interpreted,) = (
        roundel.Session(quantized, engine=engine, float_io=True).run(*inputs)
        for engine in ("native", "reference")
    )
    assert_agree([native], onnxruntime_session(path)(*inputs), tolerance=0.03)
    assert_agree([native], [interpreted], tolerance=0 if name == "deform" else 1e-5)


@pytest.mark.parametrize("name", ["sum", "reflected", "col2im"])
def test_gradients_pass_through_the_decomposition(name, tmp_path):
    case = CASES[name]
    if name == "col2im":
        constants = {**case.constants, "x1": np.array([3, 6])}
        case = case._replace(inputs=lambda n: CASES[name].inputs(n)[:1], constants=constants)
    graph = link(roundel.load(case.write(tmp_path, (3, 3)))._ir)
    assert check_by_differences(graph, case.inputs(3), rng)


def detector(folder, last):
    text = f"""g (float[1, 30, 4] boxes, float[1, 3, 30] scores) => (y) {{
        chosen = NonMaxSuppression (boxes, scores, five, overlap, least)
        numbers = Gather <axis=1> (chosen, two)
        flat = Squeeze (boxes, zero)
        found = Gather (flat, numbers)
        y = {last} }}"""
    constants = {"five": np.array([5]), "two": np.array(2), "zero": np.array([0]), **NMS}
    return write_onnx(folder / "m.onnx", text, **constants)


def test_c_has_room_for_the_most_boxes_and_gives_their_count(tmp_path):
    path, inputs = detector(tmp_path, "Mul (found, overlap)"), [boxes(1, 30), normal(1, 3, 30) - 2]
    report = roundel.export(path, tmp_path / "c", data=[inputs])
    assert report["exact"]
    assert any("chosen_count" in note for note in report["notes"])
    graph, _ = with_padded_nms(link(roundel.load(path)._ir), [x.shape for x in inputs])
    (padded, count), (expected,) = reference.run(graph, inputs), onnxruntime_session(path)(*inputs)
    assert len(padded) == 15 > count > 0
    assert_agree([padded[:count]], [expected])


@pytest.mark.parametrize("last", ["ReduceMean (found, zero)", "Softmax <axis=0> (found)"])
def test_c_is_refused_if_the_padding_would_change_a_result(last, tmp_path):
    with pytest.raises(roundel.UnsupportedError, match=r"RoundelNms.* depends on the data"):
        roundel.export(detector(tmp_path, last), tmp_path / "c")


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_regions_may_be_none_but_not_wild(engine, tmp_path):
    session = roundel.Session(CASES["roi"].write(tmp_path), engine=engine)
    assert session.run(*CASES["roi"].inputs(1))[0].shape == (0, 21, 3, 2)
    x, regions, images = CASES["roi"].inputs(3)
    with pytest.raises(roundel.InputError, match="holds index 2"):
        session.run(x, regions, np.full_like(images, 2))
    regions[1, 2] = 1e30
    with pytest.raises(roundel.InputError, match=r"box 1 .* far larger than the image"):
        session.run(x, regions, images)


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_points_outside_read_zeros_whatever_the_border_holds(engine, tmp_path):
    session = roundel.Session(CASES["linear"].write(tmp_path), engine=engine)
    x, grid = CASES["linear"].inputs(3)
    far = rng.choice(f32([-1e30, -3, 3, np.inf]), grid.shape)
    assert not session.run(np.full_like(x, np.inf), far)[0].any()


def test_a_long_product_stays_zero(tmp_path):
    case = Case("CumProd (x0, axis)", lambda n: [normal(n)], {"axis": np.array(0)}, opset=26)
    x = f32([2, 3, 0, *[1e30] * 5000])
    assert roundel.Session(case.write(tmp_path)).run(x)[0].tolist() == [2, 6, *[0] * 5001]


def test_classes_that_are_filtered_alike_share_their_kernels(tmp_path, compiles):
    """Each class has a length of its own, and the concatenation sums them all."""
    classes = range(10)
    nodes = "".join(
        f"s{n} = Gather (x, c{n}) m{n} = Greater (s{n}, least) p{n} = NonZero (m{n}) "
        f"t{n} = Transpose (p{n}) v{n} = GatherND (s{n}, t{n}) "
        for n in classes
    )
    joined = ", ".join(f"v{n}" for n in classes)
    text = f"g (float[10, 30] x) => (y) {{ {nodes} y = Concat <axis=0> ({joined}) }}"
    constants = {f"c{n}": np.array(n) for n in classes}
    path = write_onnx(tmp_path / "m.onnx", text, least=f32(1), **constants)
    session = roundel.Session(path)
    for x in (normal(10, 30), normal(10, 30, scale=0.5), normal(10, 30, scale=0.1)):
        assert_agree(session.run(x), [x[x > 1]])
    (source,) = compiles
    assert len(re.findall(r"define .*@Gather_", source)) <= 2
