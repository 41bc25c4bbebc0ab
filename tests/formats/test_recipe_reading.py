"""A recipe builds the model that ONE would build, or is refused with the place and the cause."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers

import roundel
from roundel.formats.source import ModelFile
from roundel.ir import DType
from tests.support.engines import assert_agree, litert_reference
from tests.support.recipes import DENSE, built, written

X = np.float32([[1, 1, 1], [-2, 0, 0]])
Y = np.float32([[6, 0], [0, 3]])
RANDOM = re.sub("filler {.*}", 'filler { tag: "gaussian" arg: "0" arg: "1" }', DENSE)


@pytest.fixture
def stored(tmp_path):
    def store(text):
        (tmp_path / "m.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "m.txt"

    return store


def constant(dtype, count, tag, *args, more=""):
    listed = " ".join(f'arg: "{arg}"' for arg in args)
    filler = f'filler {{ tag: "{tag}" {listed} }}'
    text = f'operand {{ name: "c" type: {dtype} shape {{ dim: {count} }} {filler} {more} }}'
    return built(text).main.tensors[0]


def operation(text):
    return built(f'operand {{ name: "x" }} operation {{ {text} }}').main.nodes[0]


@pytest.mark.parametrize(
    "text",
    [
        DENSE,
        "\ufeff" + DENSE,
        DENSE.replace("\n", "\r\n"),
        DENSE.replace("\n", "\r"),
        "\n\n\t" + DENSE.replace("\n", " \n\n"),
        "#\n" * 40_000 + DENSE,
        ("# café\n" + DENSE).encode("latin-1"),
        DENSE.replace("FullyConnected", "FULLY_CONNECTED").replace("explicit", "Explicit"),
    ],
    ids=["clean", "bom", "crlf", "cr", "blanks", "comments", "latin-1", "case"],
)
def test_a_recipe_runs_however_it_was_saved(stored, text):
    assert_agree(roundel.Session(stored(text)).run(X), [Y])


@pytest.mark.parametrize(
    ("dtype", "count", "filler", "expected"),
    [
        ("INT32", 4, ["explicit", "1.9", " -2e3", "+3x"], np.int32([1, -2, 3, 0])),
        ("INT64", 1, ["explicit", 2**63 - 1, "extra"], np.int64([2**63 - 1])),
        ("UINT8", 2, ["explicit", 257, -1], np.uint8([1, 255])),
        ("INT8", 2, ["constant", 200, 5], np.int8([-56, -56])),
        ("FLOAT32", 4, ["explicit", ".5f", "1e", "0x1p3", "-inf"], np.float32([0.5, 1, 8, "-inf"])),
        ("FLOAT16", 2, ["explicit", "0.1", "1e9"], np.float16([0.1, "inf"])),
        ("BOOL", 4, ["explicit", "T", "false", "1"], np.bool_([1, 0, 1, 0])),
        ("INT4", 3, ["explicit", -8, 7, -1], np.uint8([0x78, 0x0F])),
        ("UINT4", 3, ["constant", 9], np.uint8([0x99, 0x09])),
        ("STRING", 2, ["explicit", "ab"], np.int32([2, 16, 18, 18]).tobytes() + b"ab"),
        ("INT16", 2, ["gaussian", "-2.9", "0"], np.int16([-2, -2])),
        ("UINT8", 1, ["gaussian", "1000", "1"], np.uint8([255])),
        ("INT32", 1, ["gaussian", "1e20", "1"], np.int32([2**31 - 1])),
        ("BFLOAT16", 1, ["base64", "gD", "8="], b"\x80\x3f"),
        ("FLOAT32", 0, ["gaussian", "0", "1"], b""),
    ],
)
def test_fillers(dtype, count, filler, expected):
    tensor = constant(dtype, count, *filler)
    assert tensor.data.tobytes() == bytes(expected)
    assert not tensor.data.flags.writeable


def test_random_values_have_the_asked_distribution_and_never_change():
    values = constant("FLOAT32", 200_000, "gaussian", "3", "0.5").value
    assert (values.mean(), values.std()) == pytest.approx((3, 0.5), abs=0.01)
    assert np.unique(values).size > 190_000
    # Stored recipes must build the same model in every release.
    assert constant("INT32", 3, "gaussian", "0", "1000").value.tolist() == [920, -1509, 1939]


def test_the_seed_decides_the_values_and_the_cached_code(stored):
    path = stored(RANDOM)
    first, again, other = (roundel.Session(roundel.load(path, seed=s)).run(X) for s in (0, 0, 1))
    assert_agree(first, again)
    assert_agree(first, roundel.Session(path).run(X))
    assert not np.array_equal(first, other)
    with pytest.raises(roundel.OptionError, match="seed is -1"):
        roundel.load(path, seed=-1)


def test_an_operand_keeps_its_values_when_another_is_added():
    twin = 'operand { name: "v" shape { dim: [2, 3] } filler { tag: "gaussian" arg: ["0", "1"] } }'
    v, _, w, _ = built(twin + RANDOM).main.tensors
    assert np.array_equal(w.value, built(RANDOM).main.tensors[1].value)
    assert not np.array_equal(v.value, w.value)


def test_a_sparse_constant_is_what_litert_densifies():
    model = built("""
        operand { name: "s" shape { dim: [3, 3] } make_sparse: true
                  filler { tag: "explicit" arg: ["0", "5", "6", "0", "0", "0", "7"] } }
        operand { name: "d" shape { dim: [3, 3] } }
        operation { type: "Densify" input: "s" output: "d" } output: "d"
    """)
    assert model.main.tensors[0].data.view(np.float32).tolist() == [5, 6, 7]
    for version in (model, built(written(model))):
        assert_agree(litert_reference(version, []), [np.float32([[0, 5, 6], [0] * 3, [7, 0, 0]])])


def test_graphs_signatures_and_versions():
    model = built("""
        operand { name: "a" } operand { name: "b" type: MXFP4 mx_quant { axis: -1 } }
        operation { type: "Abs" input: "a" output: "b" }
        graph { operand { name: "a" } operation { type: "Abs" version: 3 } }
        signature_def { inputs { name: "i" tensor: "a" } outputs { name: "o" tensor_index: 1 } }
    """)
    a, b = model.main.tensors
    assert [(g.name, g.nodes[0].version) for g in model.graphs] == [("main", 3), ("sub_1", 3)]
    assert model.signatures[0][1:] == (0, (("i", a),), (("o", b),))
    assert (b.dtype, b.quantization.details) == (DType.MXFP4, ("MXQuantization", {"axis": -1}))


def test_options_have_the_recipes_names_and_defaults():
    conv = operation('type: "Conv2D" conv2d_options { activation: RELU6 }').options.fields
    assert (conv["padding"], conv["stride_h"], conv["fused_activation_function"]) == (1, 1, 3)
    assert operation('type: "Reshape"').options is None
    assert operation('type: "Mul" add_options { activation: NONE }').options.table == "MulOptions"
    for name in ("adj_y", "adjoint_rhs"):
        node = operation(f'type: "BatchMatMul" batch_matmul_options {{ {name}: true }}')
        assert (node.options.fields["adjoint_lhs"], node.options.fields["adjoint_rhs"]) == (0, 1)


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [
        ("AddV2", "", {"T": 0}),
        ("Erf", "", {"T": 0}),
        ("All", "all_options { keep_dims: true }", {"Tidx": 2, "keep_dims": True}),
        ("BatchMatMulV2", "batch_matmul_options { adj_x: 1 }", {"adj_x": 1, "adj_y": 0, "T": 0}),
        ("BroadcastTo", "", {"T": 0, "Tidx": 2}),
        (
            "MatMul",
            "matmul_options { transpose_b: 1 }",
            {"transpose_a": 0, "transpose_b": 1, "T": 0},
        ),
        ("MatrixBandPart", "", {"T": 0, "Tindex": 4}),
        (
            "MaxPoolWithArgmax",
            "max_pool_with_argmax_options { filter_width: 2 filter_height: 3 stride_w: 400 }",
            {"ksize": [1, 2, 3, 1], "strides": [1, 400, 1, 1], "Targmax": 4, "padding": "VALID"}
            | {"include_batch_in_index": False, "T": 0},
        ),
    ],
)
def test_custom_operators_get_flexbuffers_options(code, options, expected):
    text = f'operand {{}} operation {{ type: "Custom" custom_code: "{code}" {options} }}'
    for weights in (False, True):
        assert "custom_options" not in written(built(text), weights=weights)
    for model in (built(text), built(written(built(text)))):
        assert flexbuffers.Loads(model.main.nodes[0].extras["custom_options"].tobytes()) == expected


HUGE = 'operand { shape { dim: [1024, 1024, 1024] } filler { tag: "gaussian" arg: ["0", "1"] } }'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("operation {", "operatoin {", 'line 8, column 1: .* no field named "operatoin"$'),
        ("RELU", "relu", "line 10, column 40: .* no value named relu$"),
        ("[2, 3]", "[2, -3]", "line 4, .*out of range"),
        ('"y"\n', '"y\n', "line 9, .*missing ending quote"),
        ("# y", "\\" * 2000, "not a TFLite"),
        ('"w" type', '"' + "\\" * 2000 + '" type', "line 4 has over 1000 backslashes"),
        ('"FullyConnected"', '"FulyConnected"', "operation 0 .*did you mean 'FullyConnected'"),
        ('input: "w"', 'input: "v"', "operation 0 'FullyConnected': there is no operand 'v'"),
        ('\ninput: "x"', '\ninput: "z"', "`input`: there is no operand 'z'"),
        ("fullyconnected_", "add_", "`add_options` belongs .*; use `fullyconnected_options`"),
        ("explicit", "uniform", "operand 'w': there is no filler 'uniform'"),
        ("explicit", "gaussian", "operand 'w': .* a mean and a standard deviation, but has 4"),
        ("explicit", "base64", "operand 'w': its base64 text is damaged"),
        ("explicit", "shared", "operand 'w': .* an earlier constant"),
        ('"2"', '"two"', "operand 'w': its filler has 'two', which is not a number"),
        ('"2"', '"2,5"', "operand 'w': its filler has '2,5', which is not one number"),
        ('"w" type: FLOAT32', '"w" type: UINT4', "has -1, but uint4 runs from 0 to 15"),
        ('"w" type: FLOAT32', '"w" type: STRING make_sparse: true', "needs a filler of numbers"),
        ('"w" type: FLOAT32', '"w" type: MXINT8', "cannot make mxint8 values"),
        ("[2, 3]", "[2, 3, 1]", "node 0 FULLY_CONNECTED"),
        ("[2, 3]", str([1] * 9), "operand 'w': .* rank 9; the limit is 8"),
        ("[2, 3]", str([1 << 20] * 2), "operand 'w': .* over the limit of 4 GiB"),
        ("# y", HUGE * 3 + "#", "the limit is 8 GiB"),
        ("# y", "signature_def { subgraph_index: 1 } #", "signature '': there is no graph 1"),
        ("# y", 'graph { output: "y" } #', "graph 1: `output`: there is no operand 'y'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(stored, old, new, message):
    assert old in DENSE
    with pytest.raises(roundel.RoundelError, match=f"m.txt.*{message}"):
        roundel.load(stored(DENSE.replace(old, new, 1)))


def test_the_manuals_example_runs(stored):
    manual = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    (example,) = re.findall(r"```protobuf\n(.*?)```", manual, re.S)
    (y,) = roundel.Session(stored(example)).run(np.ones((1, 4), np.float32))
    assert y.shape == (1, 2)


def test_protobuf_loads_only_for_a_recipe_that_must_be_parsed(stored, tmp_path):
    roundel.load(stored(DENSE)).save(tmp_path / "m.circle")
    code = f"""if True:
        import sys, roundel
        from roundel.formats.source import ModelFile
        roundel.load({str(tmp_path / "m.circle")!r}).save({str(tmp_path / "m.tflite")!r})
        print(ModelFile({str(stored(DENSE))!r}).digest, "google.protobuf" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [ModelFile(stored(DENSE)).digest, "False"]
