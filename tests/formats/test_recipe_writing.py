"""With weights a recipe loses nothing. Without them it keeps the structure and the shapes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.formats.flatbuffer import ggml_types, schema
from roundel.formats.recipe import language
from roundel.formats.recipe.grammar import parse_recipe
from roundel.ir import DType, Graph, Model, Node, Quantization, Record, Tensor
from roundel.ir.ggml_blocks import GGML_FORMATS
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import exotic_model, small_classifier
from tests.support.recipes import as_circle, assert_lossless, built, through_circle, written
from tests.support.sketch import F32, Sketch


def model_of(*nodes, tensors=()):
    return Model((Graph((), (), nodes, "main", tensors or (Tensor("x", F32, ()),)),))


def fillers(model):
    recipe = parse_recipe(written(model).encode())
    operands = (operand for graph in (recipe, *recipe.graph) for operand in graph.operand)
    return {o.name: (o.filler.tag, *o.filler.arg[:2]) for o in operands if o.HasField("filler")}


def test_everything_exotic_survives():
    assert_lossless(through_circle(exotic_model()))
    assert "metadata {" not in written(exotic_model()).replace("dim_metadata", "")


@pytest.mark.parametrize("dtype", [F32, DType.INT8])
def test_saved_recipes_run_alike_with_weights_and_are_stable_without(tmp_path, dtype):
    model, inputs = small_classifier(dtype)
    roundel.Model(model).save(tmp_path / "full.RECIPE", weights=True)
    assert_agree(roundel.Session(tmp_path / "full.RECIPE").run(*inputs), interpret(model, inputs))
    roundel.Model(model).save(tmp_path / "a.recipe", weights=False)
    roundel.load(tmp_path / "a.recipe").save(tmp_path / "a.circle")
    roundel.load(tmp_path / "a.circle").save(tmp_path / "b.recipe")
    roundel.load(tmp_path / "b.recipe").save(tmp_path / "b.circle")
    assert (tmp_path / "a.circle").read_bytes() == (tmp_path / "b.circle").read_bytes()
    shapes = [tensor.shape for tensor in roundel.load(tmp_path / "b.circle")._ir.main.tensors]
    assert shapes == [tensor.shape for tensor in through_circle(model).main.tensors]


@pytest.mark.parametrize("dtype", DType)
@given(data=st.data())
def test_any_bytes_of_any_type_survive(dtype, data):
    count = data.draw(st.sampled_from([0, 1, 3, 32, 320]))
    if dtype in ggml_types._TYPES.values():
        # The schema lacks these, so they are stored as the bytes of whole blocks.
        count = min(count, 3) * GGML_FORMATS[dtype].block_size
    size = dtype.bytes_for(count)
    stored = data.draw(st.binary(min_size=size or 0, max_size=40 if size is None else size))
    tensor = Tensor("c", dtype, (count,), data=np.frombuffer(stored, np.uint8))
    assert_lossless(model_of(tensors=(tensor,)))
    assert built(written(model_of(tensors=(tensor,)))).main.tensors[0].shape == (count,)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=20))
def test_floats_are_written_readably_and_exactly(floats):
    edges = np.finfo(np.float32)
    values = np.float32([*floats, edges.max, edges.smallest_subnormal, -0.0, np.nan, -np.inf])
    model = model_of(tensors=(Tensor.constant("c", values, Quantization.of(values)),))
    assert "base64" not in written(model, weights=True)
    assert_lossless(model)


@given(st.lists(st.text() | st.sampled_from(["", "a", "a_1", "tensor_0", '"\\\r\n#']), min_size=1))
def test_any_names_survive_even_if_empty_or_repeated(names):
    tensors = tuple(Tensor(name, F32, ()) for name in names)
    model = model_of(Node("ADD_N", (*tensors, None), ()), tensors=tensors)
    assert_lossless(model)
    graph = built(written(model)).main
    assert graph.nodes[0].inputs == (*graph.tensors, None)


def _sample(kind):
    if kind.is_vector:
        return np.array([1, 0, 1], kind.dtype)
    return b"\xff\0text" if kind.dtype.kind == "S" else kind.dtype.type(1).item()


def test_every_operator_survives_with_every_state_of_its_options():
    nodes = [Node("BUILTIN_999", (), ()), Node("CUSTOM", (), (), custom_code="AddV2")]
    for op, spelling in language.OPERATOR_SYNTAX.items():
        nodes += [Node(op, (), ()), Node(op, (), (), Record("ReshapeOptions", {}), version=2)]
        if table := spelling.table:
            fields = {name: _sample(kind) for name, kind in schema.field_types(table).items()}
            nodes += [Node(op, (), (), Record(table, values)) for values in ({}, fields)]
    assert {node.options.table for node in nodes if node.options} == set(language.TABLES)
    assert_lossless(model_of(*nodes))


def test_an_option_outside_its_enumeration_is_named():
    node = Node("ADD", (), (), Record("AddOptions", {"fused_activation_function": 9}), origin=4)
    with pytest.raises(roundel.UnsupportedError, match="node 4 ADD: `activation` is 9"):
        written(model_of(node))


def test_shared_constants_are_written_once():
    first = Tensor.constant("first", np.arange(3000, dtype=np.float32))
    model = model_of(tensors=(first, replace(first, name="second")))
    assert len(written(model, weights=True)) < 1.5 * first.data.size
    assert len(as_circle(built(written(model, weights=True)))) < 1.5 * first.data.size


def test_bcq_gather_is_written_as_circlechef_writes_it():
    model = built("""
        operand { name: "scales" shape { dim: 5 } filler { tag: "constant" arg: "2" } }
        operand { name: "bits" type: INT32 shape { dim: 500 }
                  filler { tag: "constant" arg: "-7" } }
        operand { name: "ids" type: INT32 shape { dim: 2 } filler { tag: "explicit" arg: "4" } }
        operand { name: "rows" type: INT32 shape { dim: 2 } filler { tag: "constant" arg: "1" } }
        operation { type: "BCQGather" input: ["scales", "bits", "ids", "rows"]
                    bcq_gather_options { input_hidden_size: 32 } }
        operation { type: "BatchMatMul" }
    """)
    assert fillers(model) == {
        "scales": ("gaussian", "0.0", "0.1"),
        "bits": ("explicit", "-7", "-7"),
        "ids": ("explicit", "4", "0"),
        "rows": ("explicit", "1", "1"),
    }
    assert "bcq_gather_options {\n    input_hidden_size: 32\n    axis: 0\n  }" in written(model)
    assert "adjoint_lhs" in written(model)
    assert "adj_x" in written(model_of(model.main.nodes[1]))


def test_constants_keep_their_values_if_and_only_if_they_matter():
    def floats(name):
        return Tensor.constant(name, np.full(100, 2, np.float32))

    a, b, c, d, e, x, test = (Tensor(name, F32, ()) for name in [*"abcdex", "test"])
    weights = Tensor.constant("quantized", np.ones(100, np.int8), Quantization.of(1))
    branches = Record("IfOptions", {"then_subgraph_index": 1, "else_subgraph_index": 1})
    nodes = (
        Node("DIV", (floats("feeds a shape"), floats("too")), (a,)),
        Node("IF", (test, floats("through a branch")), (b,), branches),
        Node("SHAPE", (floats("only measured"),), (c,)),
        Node("PACK", (a, b, c), (d,)),
        Node("RESHAPE", (floats("reshaped"), d), (e,)),
        Node("FULLY_CONNECTED", (e, floats("listed by ONE")), ()),
        Node("FULLY_CONNECTED", (e, weights), ()),
        Node("CONV_2D", (e, Tensor.constant("filter", np.float32([1]))), ()),
        Node("POW", (e, Tensor.constant("exponent", np.float32(3))), ()),
        Node("CUSTOM", (Tensor.constant("indices", np.ones(100, np.int16)),), ()),
    )
    model = Model((Graph((), (), nodes), Graph((x,), (x,), ())))
    random = {name for name, (tag, *_) in fillers(model).items() if tag == "gaussian"}
    assert random == {"only measured", "reshaped", "quantized", "filter"}
    assert len(fillers(model)) == 10


def test_a_model_that_no_file_holds_keeps_its_weights_in_a_recipe(tmp_path, rng):
    s = Sketch(dtype=F32)
    source = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", s.operand([1, 64]), [32, 64])))
    model, x = roundel.quantize(source, to="w8"), rng.normal(size=(1, 64)).astype(np.float32)
    model.save(tmp_path / "model.recipe")
    expected, got = (roundel.Session(m).run(x)[0] for m in (model, tmp_path / "model.recipe"))
    np.testing.assert_array_equal(got, expected)
