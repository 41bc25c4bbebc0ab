"""Checks model edits: new outputs, selected nodes and new input shapes."""

import json
from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel import OptionError
from roundel.formats.source import ModelFile
from roundel.ir import DType, Model, Node, Quantization, Record, Signature, Tensor
from roundel.ops.core.inference import check_model
from roundel.passes.surgery.edit import selected, with_input_shapes, with_outputs
from tests.support.engines import interpret
from tests.support.models.control_flow import accumulator, choice, counted
from tests.support.recipes import through_circle
from tests.support.rules import assert_rules_hold
from tests.support.sketch import F32, Sketch

X, Y = np.float32([[1, -2, 3], [-4, 5, -6]]), np.float32([10, 20, 30])


def chain():
    """out = abs(x + y) * 2 - (x + y), flattened."""
    s = Sketch(dtype=F32)
    x, y = s.input(F32, [2, 3], name="x"), s.input(F32, [3], name="y")
    total = s.add("ADD", x, y, name="total")
    doubled = s.add("MUL", s.add("ABS", total, name="a,b"), np.float32([2]), name="doubled")
    out = s.add("RESHAPE", s.add("SUB", doubled, total, name="less"), np.int32([6]), name="out")
    signature = Signature("serve", 0, (("left", x), ("right", y)), (("result", out),))
    metadata = (("note", b"kept"), ("OfflineMemoryAllocation", b"1"), ("TFLITE_METADATA", b"2"))
    return Model((s.graph(out),), "", (signature,), metadata, (("labels.txt", b"cat"),))


def saved(model):
    model = through_circle(model)
    check_model(model)
    return model


def names(tensors):
    return [tensor.name for tensor in tensors]


def claims(graph):
    return {t.name: [d if isinstance(d, int) else -1 for d in t.shape] for t in graph.tensors}


def test_new_outputs_drop_what_they_do_not_need_and_nothing_else():
    model = saved(with_outputs(chain(), ["doubled, total", "a,b"]))
    assert [node.op for node in model.main.nodes] == ["ADD", "ABS", "MUL"]
    assert "out" not in names(model.main.tensors)
    expected = [abs(X + Y) * 2, X + Y, abs(X + Y)]
    np.testing.assert_array_equal(interpret(model, [X, Y]), expected)
    (signature,) = model.signatures
    assert [name for name, _ in signature.inputs] == ["left", "right"]
    assert signature.outputs == tuple((t.name, t) for t in model.main.outputs)
    assert (model.metadata, model.attachments) == ((("note", b"kept"),), chain().attachments)


def test_an_output_keeps_its_public_name():
    (signature,) = saved(with_outputs(chain(), "total,result")).signatures
    assert [(name, t.name) for name, t in signature.outputs] == [
        ("result", "out"),
        ("total", "total"),
    ]


def test_variables_are_still_updated_and_other_signatures_stay():
    session = roundel.Session(
        roundel.Model(accumulator()).with_outputs("total:0"), engine="reference"
    )
    totals = [session.run(np.float32([1, 2]))[0].tolist() for _ in range(2)]
    assert totals == [[10, 20], [11, 22]]
    assert session.signature("peek").run()[0].tolist() == [12, 24]


@pytest.mark.parametrize(
    "how", [{"positions": "1-2"}, {"positions": [2, 1]}, {"positions": 1, "names": "doubled"}]
)
def test_selected_nodes_get_ports_where_they_were_cut(how):
    model = saved(selected(chain(), **how))
    assert (names(model.main.inputs), names(model.main.outputs)) == (["total"], ["doubled"])
    np.testing.assert_array_equal(interpret(model, [X]), [abs(X) * 2])


def test_a_selection_gives_what_other_nodes_read():
    model = saved(selected(chain(), "0 - 1, 4"))
    assert names(model.main.inputs) == ["x", "y", "less"]
    assert names(model.main.outputs) == ["out", "total", "a,b"]


def test_subgraphs_follow_their_nodes_and_are_renumbered():
    model = choice(X, lambda s, v: s.add("NEG", v), lambda s, v: s.add("ABS", v))
    (node,) = model.main.nodes
    fields = {"then_subgraph_index": 2, "else_subgraph_index": 3}
    node = replace(node, options=Record("IfOptions", fields))
    main = replace(model.main, nodes=(node,))
    model = Model((main, chain().main, *model.graphs[1:]))
    cut = saved(selected(model, 0))
    assert [graph.name for graph in cut.graphs] == ["main", "then", "else"]
    np.testing.assert_array_equal(interpret(cut, [np.array([False]), X]), [abs(X)])
    assert len(saved(with_outputs(model, "input1")).graphs) == 1


def test_blockwise_quantization_keeps_its_scales():
    scales = Tensor.constant("scales", np.float32([2]))
    details = Record("BlockwiseQuantization", {"scales": 3, "zero_points": -1, "block_size": 4})
    empty = Quantization(np.empty(0, np.float32), np.empty(0, np.int64), details=details)
    weights, out = Tensor.constant("w", np.int8([1, 2, 3, 4]), empty), Tensor("out", F32, (4,))
    node = Node("CUSTOM", (weights,), (out,), custom_code="Unpack")
    listed = (Tensor.constant("spare", Y), weights, out, scales)
    main = replace(chain().main, inputs=(), outputs=(out,), nodes=(node,), listed_tensors=listed)
    tensors = with_outputs(Model((main,)), "out").main.tensors
    assert tensors[tensors[0].quantization.details.fields["scales"]].name == "scales"


@pytest.mark.parametrize("shapes", ["[4,3],[3]", " [4, 3]; [3] ", "left=[4,3]", [(4, 3), None]])
def test_every_claim_follows_the_new_shapes(shapes):
    model = saved(with_input_shapes(with_outputs(chain(), "less"), shapes))
    assert claims(model.main)["less"] == claims(model.main)["a,b"] == [4, 3]
    assert model.signatures[0].outputs[0][1] is model.main.outputs[0]


def test_a_dynamic_dimension_takes_any_value():
    model = saved(with_input_shapes(with_outputs(chain(), "less"), {"x": [-1, 3]}))
    assert claims(model.main)["less"] == [-1, 3]
    (result,) = roundel.Session(roundel.Model(model), engine="reference").run(X[:1], Y)
    np.testing.assert_array_equal(result, X[:1] + Y)


def test_shapes_that_the_model_computes_are_inferred():
    s = Sketch(dtype=F32)
    x = s.input(F32, [2, 3])
    shape = s.add("ADD", s.add("SHAPE", x, dtype=DType.INT32, out_type=2), np.int32([1, 0]))
    (out,) = s.add_all("FILL", [shape, np.array(1, np.float32)], [Tensor("out", F32, (3, 3))])
    assert claims(saved(with_input_shapes(s.model(out), [[5, 4]])).main)["out"] == [6, 4]


def test_what_cannot_be_inferred_declares_only_its_rank():
    x, y, a, b = (Tensor(name, F32, (2, 3)) for name in "xyab")
    nodes = tuple(Node("CUSTOM", (i,), (o,), custom_code="Own") for i, o in ((x, a), (y, b)))
    main = replace(chain().main, inputs=(x, y), outputs=(a, b), nodes=nodes)
    found = claims(saved(with_input_shapes(Model((main,)), {"x": [4, 3]})).main)
    assert (found["a"], found["b"]) == ([-1, -1], [2, 3])


def test_subgraphs_are_resized_too():
    model = counted(2, [X], lambda s, x: [s.add("ADD", x, x, name="twice")])
    model = saved(with_input_shapes(model, [[], [5, 1]]))
    assert claims(model.graphs[2])["twice"] == claims(model.graphs[1])["input1"] == [5, 1]
    ones = np.ones((5, 1), np.float32)
    np.testing.assert_array_equal(interpret(model, [np.array(0, np.int32), ones])[1], ones * 4)


@pytest.mark.parametrize(
    ("edit", "argument", "message"),
    [
        (with_outputs, "dobled", "no tensor named 'dobled'; did you mean 'doubled'"),
        (with_outputs, [], "no outputs"),
        (with_outputs, None, "expected names"),
        (selected, "3-1", "rising range"),
        (selected, [-1], "rising range"),
        (selected, "2-999999999", "no node 999999999: the model has 5"),
        (selected, "", "no nodes"),
        (with_input_shapes, "[4,3],[3]", "node 4 RESHAPE 'out'.*has a constant shape"),
        (with_input_shapes, "[-1,3],[3]", "node 4 RESHAPE 'out'.*has a constant shape"),
        (with_input_shapes, "[2,3],[4]", r"inputs of shape \[2, 3\], \[4\]: node 0 ADD"),
        (with_input_shapes, "[2,3]", "1 shapes are given, but the model has 2"),
        (with_input_shapes, "[2,x],[3]", "cannot read"),
        (with_input_shapes, [2, 3], "is no shape"),
        (with_input_shapes, {"x": [2.5]}, "is no shape"),
        (with_input_shapes, {"x": [1 << 40, 3]}, "over the limit"),
        (with_input_shapes, {"X": [2, 3]}, "did you mean 'x'"),
    ],
)
def test_mistakes_are_named(edit, argument, message):
    with pytest.raises(OptionError, match=message):
        edit(chain(), argument)


def test_the_command_cuts_before_it_resizes(cli):
    roundel.Model(chain()).save("chain.circle")
    outcome = cli("edit chain.circle -o o.tflite --by-id 1-3 --outputs less --input-shapes [7]")
    assert outcome.status == 0, outcome.err
    assert [(port.name, port.shape) for port in roundel.load("o.tflite").outputs] == [
        ("less", (7,))
    ]
    assert cli("edit chain.circle -o o.tflite").status == 2


def test_ones_resized_recipes_keep_their_rules(corpus):
    cases = json.loads((corpus / "recipes" / "resize.json").read_text())
    assert cases
    for name, shapes in cases.items():
        (recipe,) = corpus.glob(f"recipes/*/{name}.recipe")
        model = with_input_shapes(ModelFile(recipe).model, shapes)
        assert_rules_hold(recipe.with_suffix(".rule"), model)
        inputs = [np.ones(t.shape, t.dtype.numpy) for t in model.main.inputs]
        assert [o.shape for o in interpret(model, inputs)] == [t.shape for t in model.main.outputs]
