"""What reading and compiling an ONNX file imports, copies and keeps."""

import gc
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.formats.source import ModelFile
from roundel.ir import Tensor
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import SCALING, onnxruntime_session, write_onnx
from tests.support.tools import package

PRODUCT = "g (float[8, 512] x) => (float[8, 4096] y) { y = MatMul(x, w) }"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_standard_operators_are_read_without_the_onnx_package(tmp_path, code_cache):
    path = write_onnx(tmp_path / "m.onnx", SCALING, w=normal(4))
    script = """
import sys, roundel
roundel.Session(sys.argv[1])
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx
onnx.checker.check_model(onnx.load(sys.argv[1]))
assert isinstance(onnx.load(sys.argv[1]), onnx.onnx_ml_pb2.ModelProto)
assert type(roundel.load(sys.argv[2])) is roundel.Model
"""
    text = "g (float[4] x) => (float[4] y) { y = MeanVarianceNormalization<axes=[0]>(x) }"
    composite = write_onnx(tmp_path / "composite.onnx", text)
    subprocess.run([sys.executable, "-c", script, path, composite], check=True)


def test_the_table_of_schemas_agrees_with_onnx():
    defs = package("onnx").defs
    from roundel.formats.onnx import definitions, schema_table, standard_operators

    for opset in range(1, min(defs.onnx_opset_version(), standard_operators.OPSET) + 1):
        for op in {schema.name for schema in defs.get_all_schemas()}:
            assert schema_table.look_up(op, opset) == definitions.find_schema("", op, opset)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("count", [0, 6, 5000])
def test_tensors_decode_as_in_onnx(count, raw):
    onnx = package("onnx")
    from roundel.formats.onnx.document import TYPE_CODES, Document

    arrays = [(np.arange(count) - 3).astype(dtype.numpy) for dtype in TYPE_CODES]
    tensors = [
        onnx.helper.make_tensor("t", code, a.shape, a.tobytes() if raw else a, raw=raw)
        for code, a in zip(TYPE_CODES.values(), arrays, strict=True)
    ]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    document = Document(model.SerializeToString(), "m.onnx")
    for tensor, array in zip(document.model.graph.initializer, arrays, strict=True):
        expected = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        np.testing.assert_array_equal(document.array(tensor), expected, strict=True)


def nested_weights():
    """A model with weights in an initializer, and in a Constant inside a subgraph."""
    helper, from_array = package("onnx").helper, package("onnx").numpy_helper.from_array
    constant = helper.make_node("Constant", [], ["c"], value=from_array(normal(1100)))
    branch = helper.make_node("If", [], [], then_branch=helper.make_graph([constant], "b", [], []))
    graph = helper.make_graph([branch], "g", [], [], [from_array(normal(1200), "w")])
    return helper.make_model(graph).SerializeToString()


def test_large_raw_data_is_cut_out_wherever_it_is():
    content = nested_weights()
    from roundel.formats.onnx.raw_data import split_raw_data

    structure, views = split_raw_data(content)
    assert len(structure) < 300
    assert list(map(bytes, views.values())) == [normal(1100).tobytes(), normal(1200).tobytes()]


@given(st.integers(0, 90), st.integers(0, 255), st.integers(-40, 0))
def test_cutting_raw_data_out_changes_nothing_that_protobuf_sees(position, byte, cut):
    damaged = bytearray(nested_weights())
    damaged[position] = byte
    content = bytes(damaged[: cut or None])
    from google.protobuf.message import DecodeError

    from roundel.formats.onnx.raw_data import split_raw_data

    def parsed(serialized):
        try:
            return package("onnx").ModelProto.FromString(serialized)
        except DecodeError:
            return None

    structure, views = split_raw_data(content)
    ours, theirs = parsed(structure), parsed(content)
    assert (ours is None) == (theirs is None)
    if ours is not None:
        stored = [bytes(views.get(t.raw_data, t.raw_data)) for t in ours.graph.initializer]
        assert stored == [t.raw_data for t in theirs.graph.initializer]


def test_only_the_compiler_gets_strided_weights(tmp_path):
    file = ModelFile(write_onnx(tmp_path / "m.onnx", PRODUCT, w=normal(512, 4096)))
    viewed = file.model_for_compiler().graphs[0].nodes[0].inputs[1]
    assert np.shares_memory(viewed.value, np.frombuffer(file.content, np.uint8))
    plain = file.model.graphs[0].nodes[0].inputs[1]
    assert plain.data.ndim == 1
    assert plain.data.tobytes() == viewed.data.tobytes()
    np.testing.assert_array_equal(plain.value, viewed.value)


def test_weights_are_packed_without_a_copy_on_the_heap(tmp_path, code_cache):
    weights, x = normal(512, 4096), normal(8, 512)
    roundel.Session(write_onnx(tmp_path / "imports.onnx", SCALING, w=normal(4)))
    path = write_onnx(tmp_path / "m.onnx", PRODUCT, w=weights)
    # The block of packed weights is a mapping, which is not traced.
    source = ModelFile(path)
    tracemalloc.start()
    try:
        session = roundel.runtime.session.Session(source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 2
    assert_agree(session.run(x), [x @ weights], "native")


def test_strided_weights_serve_every_kind_of_consumer(tmp_path):
    text = """g (float[130, 140] x, int64[3] i) => (float[130, 140] a, float[3, 140] b,
            float[130, 130] c, float[130, 140] t) {
        t = Transpose(w)  a = Add(x, t)  b = Gather(t, i)
        first = MatMul(x, w)  second = MatMul(a, twin)  c = Sub(first, second)
    }"""
    path = write_onnx(tmp_path / "m.onnx", text, w=normal(140, 130), twin=normal(140, 130))
    inputs = normal(130, 140), np.array([5, 0, 129])
    assert_agree(roundel.Session(path).run(*inputs), onnxruntime_session(path)(*inputs), "native")


def test_an_open_session_keeps_no_graph_but_can_be_pickled(tmp_path, code_cache):
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, a_name_of_its_own) }"
    session = roundel.Session(write_onnx(tmp_path / "m.onnx", text, a_name_of_its_own=normal(4)))
    gc.collect()
    assert "a_name_of_its_own" not in {t.name for t in gc.get_objects() if type(t) is Tensor}
    (tmp_path / "m.onnx").unlink()
    x = normal(3, 4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).run(x)[0], x * normal(4))
