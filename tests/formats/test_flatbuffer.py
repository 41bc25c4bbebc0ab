"""Reading and writing lose nothing, and no file gets past the reader unchecked."""

import re
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle

import roundel
from roundel.analysis.summary import summarize
from roundel.formats.documents import parse_json
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.flatbuffer.schema import build_object
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.ini import parse_ini
from roundel.formats.source import ModelFile
from roundel.ir import DType, Graph, Model, Node, Signature, Tensor
from roundel.ir.fingerprint import fingerprint
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.models.networks import exotic_model, small_classifier
from tests.support.recipes import DENSE
from tests.support.sketch import F32, Sketch
from tests.support.tools import package

MODEL, INPUTS = small_classifier()


def repacked(change, model=MODEL, dialect=Dialect.CIRCLE):
    """The model's file after `change` has edited the schema's own objects."""
    stored = circle.Model.ModelT.InitFromPackedBuf(serialize(model, dialect), 0)
    change(stored)
    builder = flatbuffers.Builder()
    builder.Finish(stored.Pack(builder), dialect.value)
    return bytes(builder.Output())


@pytest.fixture
def load(tmp_path):
    def load_content(content):
        (tmp_path / "model.bin").write_bytes(content)
        return roundel.load(tmp_path / "model.bin")

    return load_content


@pytest.mark.parametrize("suffix", [".circle", ".tflite", ".TFLite"])
def test_saving_and_loading_loses_nothing(tmp_path, suffix):
    roundel.Model(exotic_model()).save(tmp_path / f"a{suffix}")
    model = ModelFile(tmp_path / f"a{suffix}").model
    custom, window = model.main.nodes
    x, absent, nibbles, sparse, state = custom.inputs
    assert (model.description, model.attachments) == ("described", exotic_model().attachments)
    assert model.metadata == exotic_model().metadata
    assert model.signatures == (Signature("serve", 0, (("in", x),), (("out", window.outputs[0]),)),)
    assert (model.main.debug_metadata_index, model.main.tensors[0].name) == (4, "unused")
    assert (custom.custom_code, custom.version, absent) == ("Mine", 3, None)
    assert custom.extras["custom_options"].tolist() == [1, 2, 3]
    assert window.options == ("ReduceWindowOptions", {"reduce_function": 5})
    assert (x.name, x.quantization.maximum, x.extras) == ("x é\n", [2], {"has_rank": True})
    assert (nibbles.dtype, nibbles.quantization.details.fields["block_size"]) == (DType.UINT4, 32)
    axis = sparse.extras["sparsity"].fields["dim_metadata"][0]
    assert axis.fields["array_segments"].fields["values"].tolist() == [0, 1]
    assert state.is_variable
    assert_agree(interpret(Model(model.graphs[1:]), INPUTS), interpret(MODEL, INPUTS))

    roundel.load(tmp_path / f"a{suffix}").save(tmp_path / f"b{suffix}")
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_tflite_numbers_its_own_way_what_circle_added():
    schema = package("ai_edge_litert.schema_py_generated")
    graph = schema.ModelT.InitFromPackedBuf(serialize(exotic_model(), Dialect.TFLITE), 0).subgraphs[
        0
    ]
    (nibbles,) = (tensor for tensor in graph.tensors if tensor.name == b"n")
    assert graph.debugMetadataIndex == 4
    assert nibbles.type == schema.TensorType.UINT4
    assert nibbles.quantization.details.blockSize == 32


def test_litert_runs_a_saved_model():
    model, inputs = small_classifier(F32)
    assert_agree(litert_reference(model, inputs), interpret(model, inputs))


def test_constants_are_aligned_read_only_views_and_stay_shared():
    sketch = Sketch(dtype=F32)
    weights = sketch.operand([1001], constant=True)
    first = sketch.add("ADD", sketch.operand([1001]), weights)
    content = serialize(sketch.model(sketch.add("MUL", first, replace(weights))), Dialect.CIRCLE)
    assert len(content) < 2 * weights.data.size
    start = np.frombuffer(content, np.uint8).ctypes.data
    for node in read_model(content, Dialect.CIRCLE).main.nodes:
        assert (node.inputs[1].data.ctypes.data - start) % 16 == 0
        assert not node.inputs[1].value.flags.writeable


@pytest.mark.parametrize(
    ("narrow", "wide", "name"),
    [(-2, 0, "INSTANCE_NORM"), (3, 0, "CONV_2D"), (0, 3, "CONV_2D"), (127, 150, "GELU")],
)
def test_either_field_may_hold_the_operator_code(narrow, wide, name):
    def change(stored):
        stored.operatorCodes[0].deprecatedBuiltinCode = narrow
        stored.operatorCodes[0].builtinCode = wide

    assert read_model(repacked(change), Dialect.CIRCLE).main.nodes[0].op == name


def test_data_may_follow_the_flatbuffer(load):
    moved = []

    def change(stored):
        moved.append(stored.buffers[1].data.tobytes())
        stored.buffers[1] = build_object("Buffer", offset=50_000, size=len(moved[0]))

    content = repacked(change).ljust(50_000, b"\0") + moved[0]
    assert_agree(roundel.Session(load(content)).run(*INPUTS), interpret(MODEL, INPUTS))
    with pytest.raises(roundel.FileError, match="truncated or damaged: it has data up to byte"):
        load(content[:-1])


def test_tflite_refuses_what_only_circle_has_and_keeps_the_old_file(tmp_path):
    x, y = Tensor("x", F32, (1, 2, 2, 1)), Tensor("y", DType.GGML_Q4_0, (32,))
    model = roundel.Model(Model((Graph((x,), (y,), (Node("RUN_MODEL", (x,), (y,)),)),)))
    (tmp_path / "m.tflite").write_text("old")
    with pytest.raises(
        roundel.UnsupportedError, match=r"no RUN_MODEL, ggml_q4_0 tensors; .*\.circle"
    ):
        model.save(tmp_path / "m.tflite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(*_, **__):
        yield b"half"
        raise KeyboardInterrupt

    monkeypatch.setattr("roundel.formats.saving.file_pieces", interrupted)
    (tmp_path / "m.circle").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        roundel.Model(MODEL).save(tmp_path / "m.circle")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m.onnx", "end it in .circle, .tflite or .recipe"),
        ("no/m.circle", "cannot write .*No such file"),
    ],
)
def test_a_bad_destination_is_named(tmp_path, name, message):
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.Model(MODEL).save(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n\x1a\n....", "it starts with b'.x89PNG"),
        (b"version https://git-lfs", "version"),
    ],
)
def test_a_foreign_file_is_named(load, content, message):
    with pytest.raises(
        roundel.FileError, match=f"model.bin is not a TFLite or Circle model: .*{message}"
    ):
        load(content)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(roundel.FileError, match=f"cannot read {tmp_path}/absent.tflite"):
        roundel.load(tmp_path / "absent.tflite")
    with pytest.raises(roundel.FileError, match=f"{tmp_path}: .* has no metadata/MANIFEST"):
        roundel.load(tmp_path)


def test_every_truncation_is_refused_unless_only_padding_went():
    sketch = Sketch()
    model = sketch.model(sketch.weighted("FULLY_CONNECTED", sketch.operand([1, 5]), [3, 5]))
    content = serialize(replace(model, description="last"), Dialect.TFLITE)
    whole = fingerprint(read_model(content, Dialect.TFLITE).main)
    for length in range(8, len(content)):
        if content[length:].strip(b"\0"):
            with pytest.raises(roundel.FileError, match="truncated or damaged"):
                read_model(content[:length], Dialect.TFLITE)
    assert fingerprint(read_model(content + bytes(3), Dialect.TFLITE).main) == whole


def test_a_name_may_equal_the_last_bytes_of_the_file(load):
    model = load(serialize(replace(MODEL, description="end"), Dialect.CIRCLE) + b"end")
    assert model._ir.description == "end"


def _tensor(stored, number):
    return stored.subgraphs[0].tensors[number]


def _node(stored, number):
    return stored.subgraphs[0].operators[number]


@pytest.mark.parametrize(
    ("owner", "field", "value", "message"),
    [
        (lambda m: m, "subgraphs", [], "holds no graph"),
        (lambda m: _node(m, 0), "inputs", [0, 99], "refers to tensor 99, but has"),
        (lambda m: _node(m, 0), "inputs", [0], "node 0 CONV_2D .* lacks its input `weights`"),
        (lambda m: _node(m, 0), "inputs", [6, 1, 2], "reads tensor .* nothing has written yet"),
        (lambda m: _node(m, 0), "outputs", [1], "nothing has written yet"),
        (lambda m: _node(m, 1), "outputs", [3], "writes tensor .* already has a value"),
        (lambda m: _node(m, 0), "opcodeIndex", 77, "operator code 77"),
        (lambda m: _node(m, 0).builtinOptions, "strideH", 0, "`stride_h` is 0"),
        (lambda m: _node(m, 0).builtinOptions, "padding", 7, "none of SAME, VALID"),
        (lambda m: _node(m, 0).builtinOptions, "dilationWFactor", 2**30, "window spans .* limit"),
        (lambda m: _tensor(m, 1), "buffer", 99, "refers to buffer 99"),
        (
            lambda m: _tensor(m, 1),
            "shape",
            [16, 3, 3, 4],
            "needs 576 bytes, but its buffer has 432",
        ),
        (lambda m: _tensor(m, 1), "shape", [16, 9, 3], "should have rank 4"),
        (lambda m: _tensor(m, 1), "type", 99, "unknown type code 99"),
        (lambda m: _tensor(m, 0), "shape", [1] * 9, "has rank 9; the limit is 8"),
        (lambda m: _tensor(m, 0), "shape", [2**30] * 3, "over the limit of 4 GiB"),
        (lambda m: _tensor(m, 0), "shape", [1, -7, 3], "negative dimension"),
        (lambda m: _tensor(m, 3), "shape", [1, 9, 8, 16], r"claims the shape .*9, 8, 16.* give"),
        (lambda m: _tensor(m, 0), "quantization", None, "'input0' .* has no scale"),
        (lambda m: _tensor(m, 0).quantization, "scale", [np.nan], "negative or not finite"),
        (lambda m: _tensor(m, 0).quantization, "zeroPoint", [300], "zero point 300, outside"),
        (lambda m: _tensor(m, 1).quantization, "scale", [1, 2], "has 2 scales"),
    ],
)
def test_a_model_that_breaks_a_rule_is_refused_at_load(load, owner, field, value, message):
    with pytest.raises(roundel.RoundelError, match=f"model.bin: .*{message}"):
        load(repacked(lambda stored: setattr(owner(stored), field, value)))


def test_a_field_from_a_newer_tflite_is_refused(load):
    # Circle's compression type has the number that TFLite now gives to an external buffer.
    content = repacked(
        lambda m: setattr(_tensor(m, 1), "compressionType", 1), dialect=Dialect.TFLITE
    )
    with pytest.raises(roundel.UnsupportedError, match=r"Tensor\.external_buffer"):
        load(content)


def test_a_small_file_cannot_describe_a_huge_model(load):
    class Shared:
        """Packs a table once, however often it is listed."""

        def __init__(self, table):
            self.table, self.offset = table, None

        def Pack(self, builder):  # noqa: N802
            self.offset = self.offset or self.table.Pack(builder)
            return self.offset

    def change(stored):
        graph = stored.subgraphs[0]
        graph.tensors += [Shared(graph.tensors[0])] * 3000
        stored.subgraphs = [Shared(graph)] * 3000

    with pytest.raises(roundel.FileError, match="describes more than its size can hold"):
        load(repacked(change))


def test_a_sparse_constant_of_only_zeros_survives_saving(load, tmp_path):
    zeros = 'make_sparse: true filler { tag: "constant" arg: "0" }'
    recipe = re.sub(r"filler \{.*\}", zeros, DENSE)
    load(recipe.encode()).save(tmp_path / "m.circle")
    (y,) = roundel.Session(tmp_path / "m.circle", engine="reference").run(np.ones((1, 3), "f"))
    assert y.tolist() == [[0, 0]]


def test_an_unknown_operator_with_no_outputs_is_described(tmp_path):
    (tmp_path / "m").write_text(
        DENSE + 'operation { type: "Custom" custom_code: "Log" input: "y" }'
    )
    assert summarize(ModelFile(tmp_path / "m")).operators[1] == ("CUSTOM 'Log'", 1, None)


def test_a_message_shortens_an_endless_name():
    with pytest.raises(roundel.FileError, match=r"^cannot read x{200,300}\.\.\.x{200,300}: File"):
        roundel.load("x" * 9000)


def test_json_with_half_a_character():
    assert parse_json(rb'["\ud83d\ude00"]') == ["\U0001f600"]
    with pytest.raises(roundel.FileError, match="which is no character"):
        parse_json(rb'{"path": "\ud83d"}')


@pytest.mark.parametrize("wrong", [b"x" + b" " * 10**6 + b"y", b"=1\n" + b"x\n" * 10**5], ids=len)
def test_an_ini_file_is_refused_at_its_first_wrong_line(wrong):
    with pytest.raises(roundel.FileError, match="line 3 is not KEY=VALUE"):
        parse_ini(b"[a]\nb = 1\n" + wrong)


def test_a_model_without_tensors_is_no_recipe(tmp_path):
    with pytest.raises(roundel.UnsupportedError, match="no tensors"):
        roundel.Model(Model((Graph((), (), ()),))).save(tmp_path / "m.recipe")
