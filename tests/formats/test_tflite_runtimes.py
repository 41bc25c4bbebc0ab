"""A saved TFLite file holds only what LiteRT computes correctly, and says what it needs."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
from hypothesis import settings
from typer.testing import CliRunner

import roundel
from roundel.errors import UnsupportedError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.runtimes import LITERT, MICRO
from roundel.formats.source import ModelFile
from roundel.ir import DType, Quantization, Tensor
from roundel.ops import OPERATORS
from roundel.passes.legalization import for_litert, lacking
from roundel.passes.surgery.sparsify import sparsified
from roundel.runtime.host import architecture
from tests.support.engines import assert_agree, interpret, litert_reference, tflite_micro
from tests.support.models import control_flow
from tests.support.models.operator_grid import operator_grid
from tests.support.peer_runs import litert_runner, micro_runner, run_all, verdict
from tests.support.sketch import F32, I8, Sketch
from tests.support.tools import package

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@cache
def saved_grid():
    """Each case that can be saved, with its legalized model. A quick run takes one in seven."""
    stride, saved = 7 if settings().derandomize else 1, []
    for name, case, expected in operator_grid(lambda number: number % stride == 0):
        # The peers' Python interfaces cannot return an empty tensor.
        if all(array.size for array in expected):
            with suppress(UnsupportedError):
                saved.append((name, case, for_litert(case.model), expected))
    return saved


def faults(run, cases, steps, tolerance=lambda name: 1e-4):
    jobs = [(serialize(m, Dialect.TFLITE), case.inputs, len(e)) for _, case, m, e in cases]
    return {
        name: fault
        for (name, _, _, expected), result in zip(cases, run_all(run, jobs), strict=True)
        if (fault := verdict(result, expected, steps(name), tolerance(name)))
    }


def _tolerance(resolver, name):
    """XNNPACK quantizes a hybrid layer's input in a way of its own."""
    is_hybrid = (
        name[1] in ("int8-weights", "int4-weights", "uint8-weights") and name[2] == "float32"
    )
    return 0.02 if resolver == "AUTO" and is_hybrid else 1e-4


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_REF"])
def test_litert_computes_whatever_is_saved(resolver):
    run = litert_runner(package("ai_edge_litert.interpreter"), resolver)
    if resolver == "AUTO":
        # XNNPACK dequantizes with another last bit, which moves a whole quotient down by one.
        cases = [
            c for c in saved_grid() if not (c[0][0].startswith("FLOOR_") and c[0][2][0] == "q")
        ]
    else:
        # The reference kernel ends its window one channel short.
        cases = [c for c in saved_grid() if c[0][0] != "LOCAL_RESPONSE_NORMALIZATION"]
    assert len(cases) > 1000
    tolerance = partial(_tolerance, resolver)
    # LiteRT rounds in other places, and interpolates int16 RSQRT from another table.
    assert faults(run, cases, lambda name: 2 if name[0] == "RSQRT" else 1, tolerance) == {}


def test_tflite_micro_gives_the_same_bits_wherever_it_is_said_to_run():
    if architecture() != "x86_64":
        pytest.skip("tflite-micro has wheels only for x86-64")
    run = micro_runner(package("tflite_micro.python.tflite_micro.runtime"))
    cases = [
        (name, case, model, interpret(model, case.inputs))
        for name, case, model, _ in saved_grid()
        if not lacking(model, MICRO)
    ]
    assert len(cases) > 400
    assert faults(run, cases, lambda name: 0) == {}


def test_a_rewrite_keeps_the_results():
    """Only a quantized operator that LiteRT lacks may go through floats, and so move by a step."""
    changed = [item for item in saved_grid() if item[2].graphs != item[1].model.graphs]
    assert len(changed) > 300
    for name, case, model, expected in changed:
        may_move = any(node.op == "DEQUANTIZE" for node in model.main.nodes)
        # An int16 depthwise layer gets a 64-bit bias, and with it the other rounding.
        may_move |= (name[0], name[2]) == ("DEPTHWISE_CONV_2D", "int16")
        steps = int(may_move and bool(lacking(case.model, LITERT)))
        assert verdict(interpret(model, case.inputs), expected, steps) is None, name


def test_declarations_name_only_real_types():
    """A misspelt type would silently count as one that the runtime lacks."""
    dtypes = set(map(str, DType))
    known = dtypes | {"qint8", "quint8", "qint16", "8", "u8", "16", "numbers", "any"}
    for name, declaration in OPERATORS.items():
        assert declaration.tflite_versions.keys() <= dtypes, name
        for support in filter(None, (declaration.litert, declaration.tflite_micro)):
            assert set(support.types.split()) <= known, name
            assert {*support.indices.split(), *support.output_indices.split()} <= dtypes, name


def saved(model, folder):
    (model if isinstance(model, roundel.Model) else roundel.Model(model)).save(folder / "m.tflite")
    return (folder / "m.tflite").read_bytes()


@pytest.mark.parametrize("op", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_int64_division_is_exact_for_any_values(op, tmp_path):
    rng = np.random.default_rng(0)
    edges = [
        sign * (2**n + d) for n in (0, 1, 24, 31, 53, 62) for d in (-1, 0, 1) for sign in (1, -1)
    ]
    edges = np.array([*edges, 2**63 - 1, -(2**63), 1 - 2**63], np.int64)
    a, b = (
        np.concatenate(
            [x.ravel(), rng.integers(-(2**63), 2**63, 20000) >> rng.integers(0, 63, 20000)]
        )
        for x in np.meshgrid(edges, edges)
    )
    # Exact multiples and their neighbours are where an estimate would be off by one.
    a = np.concatenate([a, *((a >> 1) - np.fmod(a >> 1, b | 1) + d for d in (-1, 0, 1))])
    b = np.concatenate([b, *[b | 1] * 3])
    defined = (b != 0) & ((a != -(2**63)) | (b != -1))
    sketch = Sketch()
    model, inputs = sketch.case(sketch.add(op, sketch.given(a[defined]), sketch.given(b[defined])))
    content = saved(model, tmp_path)
    for kernels in ("AUTO", "BUILTIN_REF"):
        assert_agree(litert_reference(content, inputs, kernels), interpret(model, inputs))


def small_network(groups=1):
    sketch = Sketch(dtype=F32)
    y = sketch.weighted("CONV_2D", sketch.operand([1, 6, 6, 16]), (16, 3, 3, 16 // groups))
    y = sketch.weighted("FULLY_CONNECTED", sketch.add("RELU_0_TO_1", y), (8, 64))
    return roundel.Model(sketch.model(y)), sketch.values


def samples():
    return np.random.default_rng(0).normal(size=(8, 1, 6, 6, 16)).astype(np.float32)


def versions(path):
    return {node.op: node.version for node in ModelFile(path).model.main.nodes}


@pytest.mark.parametrize("suffix", ["tflite", "circle", "recipe"])
@pytest.mark.parametrize(
    ("to", "groups", "convolution", "dense"),
    [("w8", 1, 5, 12), ("w4", 1, 8, 12), ("int8", 1, 3, 4), ("int8", 2, 6, 4)],
)
def test_versions_follow_the_types(to, groups, convolution, dense, suffix, tmp_path):
    model, _ = small_network(groups)
    roundel.quantize(model, samples(), to=to).save(path := tmp_path / f"m.{suffix}", weights=True)
    assert (versions(path)["CONV_2D"], versions(path)["FULLY_CONNECTED"]) == (convolution, dense)


def test_a_stated_version_lasts_until_the_node_changes(tmp_path):
    sketch = Sketch(dtype=F32)
    model = sketch.model(sketch.weighted("FULLY_CONNECTED", sketch.operand([1, 16]), (8, 16)))
    graph = replace(model.main, nodes=(replace(model.main.nodes[0], version=9),))
    roundel.Model(replace(model, graphs=(graph,))).save(path := tmp_path / "first.tflite")
    roundel.load(path).save(again := tmp_path / "again.tflite")
    assert versions(again) == {"FULLY_CONNECTED": 9}
    roundel.quantize(path, np.float32(np.eye(16)[:, None])).save(again)
    assert versions(again) == {"FULLY_CONNECTED": 4}


def test_an_understated_hybrid_layer_is_put_right(tmp_path):
    schema = package("ai_edge_litert.schema_py_generated")
    content = bytearray(saved(roundel.quantize(small_network()[0], to="w8"), tmp_path))
    parsed = schema.Model.GetRootAs(content)
    for code in map(parsed.OperatorCodes, range(parsed.OperatorCodesLength())):
        if offset := code._tab.Offset(8):
            content[code._tab.Pos + offset] = 1
    (old := tmp_path / "old.tflite").write_bytes(content)
    assert versions(old)["FULLY_CONNECTED"] == 1
    roundel.load(old).save(new := tmp_path / "new.tflite")
    assert versions(new)["FULLY_CONNECTED"] == 12


def test_w16_runs_in_litert_and_stays_small(tmp_path):
    model, inputs = small_network()
    narrow = roundel.quantize(model, to="w16")
    content = saved(narrow, tmp_path)
    assert len(content) < 0.65 * len(saved(model, tmp_path))
    assert_agree(litert_reference(content, inputs, "AUTO"), interpret(narrow._ir, inputs))


def test_what_litert_cannot_compute_is_refused_by_name(tmp_path):
    model = roundel.quantize(small_network()[0], samples(), to="int16")
    with pytest.raises(UnsupportedError, match=r"CONV_2D on int16 with per-channel int16 weights"):
        saved(model, tmp_path)
    assert not list(tmp_path.iterdir())


def _joined(sketch, x):
    return sketch.add("CONCATENATION", *[x] * 23, axis=1)


def _sliced(sketch, x):
    bounds = [[0, 0, 3], [0, 0, 0], [1, 1, -2]]
    return sketch.add("STRIDED_SLICE", x, *np.int32(bounds), ellipsis_mask=1, new_axis_mask=2)


NOT_IN_MICRO = {
    **{
        op: lambda s, x, op=op: s.add(op, x, quantization=Quantization.of(0.0071, -20))
        for op in ("RELU_0_TO_1", "RELU_N1_TO_1", "GELU", "EXP")
    },
    "TILE": lambda s, x: s.add("TILE", x, np.int32([2, 3])),
    "SELECT": lambda s, x: s.add(
        "SELECT",
        s.given(np.arange(4) < 2),
        x,
        s.add("RELU", x),
        dtype=I8,
        quantization=x.quantization,
    ),
    **{
        op: lambda s, x, op=op: s.add(
            op, s.add("CAST", x, dtype=DType.INT32), np.int32([[7], [-7], [3], [-1]])
        )
        for op in ("FLOOR_DIV", "FLOOR_MOD")
    },
    "CONCATENATION": _joined,
    "STRIDED_SLICE": _sliced,
}


@pytest.mark.parametrize("name", NOT_IN_MICRO)
def test_an_int8_file_avoids_what_tflite_micro_lacks(name, tmp_path):
    sketch = Sketch()
    x = sketch.given(np.arange(-128, 128).astype(np.int8).reshape(4, 64), Quantization.of(0.02, 7))
    model, inputs = sketch.case(NOT_IN_MICRO[name](sketch, x))
    assert [node.op for node, _ in lacking(model, MICRO)] == [name]
    assert_agree(tflite_micro(saved(model, tmp_path))(inputs), interpret(model, inputs))


def test_a_loop_that_swaps_and_repeats_its_values(tmp_path):
    arrays = [np.float32([n, n + 1]) for n in (1, 10, 100, 1000)]

    def turn(sketch, a, b, c, _):
        total = sketch.add("ADD", a, c)
        return [b, a, total, total]

    model, inputs = control_flow.counted(3, arrays, turn), [np.int32(0), *arrays]
    expected = roundel.Session(roundel.Model(model), engine="reference").run(*inputs)
    assert_agree(litert_reference(saved(model, tmp_path), inputs, "AUTO"), expected)


def test_inspect_names_what_each_runtime_lacks(tmp_path):
    from roundel.cli.main import app

    sketch = Sketch()
    x = sketch.input(DType.INT64, [4])
    roundel.Model(sketch.model(sketch.add("DIV", x, x))).save(path := tmp_path / "m.circle")
    text = CliRunner().invoke(app, ["inspect", str(path)]).output
    assert "LiteRT lacks DIV on int64 (node 0)" in text
    assert "tflite-micro lacks DIV on int64 (node 0)" in text
    runtimes = json.loads(CliRunner().invoke(app, ["inspect", str(path), "--json"]).output)[
        "runtimes"
    ]
    assert runtimes["litert"] == {
        "name": "LiteRT",
        "runs": False,
        "unsupported": ["DIV on int64 (node 0)"],
        "unsupported_when_saved": [],
    }
    assert runtimes["tflite-micro"]["unsupported_when_saved"]


def test_int64_division_of_a_length_that_depends_on_data(tmp_path):
    sketch = Sketch()
    places = sketch.add("WHERE", sketch.given(np.arange(50) % 3 == 0), dtype=DType.INT64)
    model, inputs = sketch.case(sketch.add("DIV", places, np.array(-7, np.int64)))
    (quotients,) = litert_reference(saved(model, tmp_path), inputs, "AUTO")
    assert quotients.ravel().tolist() == [-(n // 7) for n in range(0, 50, 3)]


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_REF"])
def test_litert_reads_sparse_weights_in_any_form(resolver):
    blocks = [{"block_size": [n], "block_map": [1]} for n in (2, 4, 16)]
    forms = [{}, {"formats": "ss"}, {"traversal_order": [1, 0]}, {"block_size": [2, 2]}, *blocks]
    layers = [("FULLY_CONNECTED", [2, 32], (8, 32), form) for form in forms]
    layers.append(("CONV_2D", [1, 4, 4, 8], (8, 3, 3, 8), {}))
    cases = []
    for (op, shape, filters, form), (dtype, weights), per_channel in product(
        layers, [(F32, F32), (I8, I8), (F32, I8), (DType.INT16, I8)], [False, True]
    ):
        sketch = Sketch(dtype=dtype)
        x = sketch.operand(shape)
        case = sketch.case(
            sketch.weighted(op, x, filters, weights_type=weights, per_channel=per_channel)
        )
        stored = case.model.main.nodes[0].inputs[1]
        values = (
            stored.value * (np.arange(filters[-1]) // 16 == 0) * (sketch.rng.random(filters) < 0.7)
        )
        thinned = Tensor.constant("thinned", values.astype(weights.numpy), stored.quantization)
        model = sparsified(case.model.rewired({stored: thinned}), "thinned", **form)
        name = op, f"{weights}-weights", str(dtype), str(form), per_channel
        cases.append((name, case, for_litert(model), interpret(model, case.inputs)))
    run = litert_runner(package("ai_edge_litert.interpreter"), resolver)
    assert faults(run, cases, lambda _: 1, partial(_tolerance, resolver)) == {}


@pytest.mark.filterwarnings("ignore:nothing writes")
def test_an_output_that_nothing_writes_is_zeros(tmp_path):
    sketch = Sketch(dtype=F32)
    model, inputs = sketch.case(sketch.add("ABS", sketch.operand([2])), Tensor("blank", F32, (3,)))
    assert litert_reference(saved(model, tmp_path), inputs)[1].tolist() == [0, 0, 0]


def test_ranks_are_checked_though_the_output_shape_comes_at_run_time():
    sketch = Sketch(dtype=F32)
    paddings = sketch.given(np.ones((7, 2), np.int32))
    with pytest.raises(UnsupportedError, match="LiteRT lacks PAD of rank 7"):
        for_litert(sketch.model(sketch.add("PAD", sketch.operand([1] * 7), paddings)))
