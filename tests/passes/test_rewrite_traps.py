"""Checks graphs on which a plausible rewrite is wrong, or on which time could grow too fast."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.ir import DType, Model, Quantization, Record, Symbol, Tensor
from roundel.ops import OPERATORS, make_node
from roundel.ops.core import inference, linking
from roundel.ops.core.fused_activation import Activation
from roundel.passes.legalization import for_litert
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.models.control_flow import choice, counted, subgraph
from tests.support.optimizing import assert_same_results, operators, optimized
from tests.support.sketch import F32, Sketch

FIVE = np.arange(5, dtype=np.float32)


def test_a_select_along_the_first_axis_keeps_the_order_of_unlike_choices():
    s = Sketch(dtype=F32)
    condition = s.add("LOGICAL_NOT", s.given(np.array([True, False, False])))
    chosen = s.add("SELECT", condition, s.operand([3, 3]), s.operand([3]), dtype=F32)
    assert_same_results(*s.case(chosen))


def test_a_selects_row_of_conditions_does_not_become_a_column():
    s = Sketch(dtype=F32)
    x = s.add("RESHAPE", s.operand([3, 3]), np.int32([1, 3, 3]))
    chosen = s.add("SELECT", np.array([[[True, False, False]]]), x, np.float32([-1]), dtype=F32)
    assert_same_results(*s.case(s.add("RESHAPE", chosen, np.int32([3, 3]))))


def tail(s, x):
    """x[1:], whose length is no polynomial of a dynamic one, and so gets a symbol."""
    return s.add("STRIDED_SLICE", x, np.int32([1]), np.int32([0]), np.int32([1]), end_mask=1)


def test_dimensions_from_nodes_at_one_position_of_two_graphs_are_not_taken_as_equal():
    s = Sketch(dtype=F32)
    x = s.given(FIVE, shape=[Symbol("n").dim])
    called = subgraph("called", [x], lambda inner, v: [tail(inner, inner.add("ABS", v))])
    (y,) = s.add_all("CALL", [x], [Tensor("y", F32, x.shape)], subgraph=1)
    assert_same_results(Model((s.graph(s.add("NEG", tail(s, y))), called)), [FIVE])


def test_nor_are_those_from_nodes_of_one_origin():
    s = Sketch(dtype=F32)
    x = s.given(FIVE, shape=[Symbol("n").dim])
    graph = s.graph(tail(s, x), tail(s, s.add("CONCATENATION", x, x)))
    graph = replace(graph, nodes=tuple(replace(node, origin=0) for node in graph.nodes))
    first, second = inference.infer(graph).graph.outputs
    assert first.shape != second.shape


def test_a_loop_is_not_taken_to_keep_a_dimension_that_it_changes():
    model = counted(2, [FIVE], lambda s, x: [tail(s, x)], dynamic=[0])
    graph = linking.link(model)
    (body_output,) = inference.infer(graph.nodes[0].subgraphs[1]).graph.outputs[1:]
    assert not inference.infer(graph, [(), body_output.shape]).is_complete


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_a_fault_among_constants_waits_until_its_branch_is_taken(engine):
    def faulty(s, x):
        return s.add("ADD", x, s.add("GATHER", np.float32([1, 2]), np.int32([5])))

    model = optimized(choice(FIVE, faulty, lambda s, x: s.add("NEG", x)))
    session = roundel.Session(roundel.Model(model), engine=engine)
    assert_agree(session.run(np.array([False]), FIVE), [-FIVE])
    with pytest.raises(roundel.RoundelError, match="holds index 5") as raised:
        session.run(np.array([True]), FIVE)
    assert str(raised.value).count("GATHER") == 1


def test_a_fused_tanh_does_not_keep_an_operator_from_being_spelled_for_litert():
    s, tanh = Sketch(dtype=F32), {"fused_activation_function": Activation.TANH}
    x = s.weighted("CONV_2D", s.operand([1, 3, 3, 2]), [2, 1, 1, 2], bias=False, **tanh)
    model, inputs = s.case(s.add("INSTANCE_NORM", x, FIVE[1:3], FIVE[:2], epsilon=0.1, **tanh))
    spelled = for_litert(model)
    assert "INSTANCE_NORM" not in operators(spelled)
    assert len(spelled.main.nodes[0].operands) == 3
    assert_agree(interpret(spelled, inputs), interpret(model, inputs))


def test_a_wrong_shape_behind_a_fused_tanh_is_not_saved():
    s, y = Sketch(dtype=F32), Tensor("y", F32, (5,))
    x = s.operand([4])
    s.add_unchecked(make_node("ADD", [x, x], y, fused_activation_function=Activation.TANH))
    with pytest.raises(roundel.ModelError, match=r"claims the shape \[5\]"):
        for_litert(Model((s.graph(y),)))


def assert_litert_agrees(model, inputs, path):
    roundel.Model(model).save(path)
    saved = litert_reference(path.read_bytes(), inputs)
    for theirs, ours in zip(saved, interpret(model, inputs), strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


@pytest.mark.parametrize("begin_mask", [0, 2])
def test_litert_picks_an_index_that_has_a_negative_stride(begin_mask, tmp_path):
    s, bounds = Sketch(dtype=F32), np.int32([[1, -2], [-9, -9], [-1, -2]])
    y = s.add(
        "STRIDED_SLICE", s.operand([3, 5]), *bounds, shrink_axis_mask=2, begin_mask=begin_mask
    )
    assert_litert_agrees(*s.case(y), tmp_path / "m.tflite")


def test_litert_is_told_the_types_of_index_outputs(tmp_path):
    s = Sketch(dtype=F32)
    x = s.operand([2, 5])
    found = s.add("ARG_MAX", x, np.int32(1), dtype=DType.INT32)
    model, inputs = s.case(found, s.add("SHAPE", x, dtype=DType.INT64))
    assert_litert_agrees(model, inputs, tmp_path / "m.tflite")


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_each_of_many_subgraphs_is_linked_once(monkeypatch):
    s, count = Sketch(dtype=F32), 20
    x = s.operand([4])
    graphs = [subgraph("", [x], lambda inner, v: [inner.add("TANH", v)]) for _ in range(count)]
    for number in range(count):
        (x,) = s.add_all("CALL", [x], [Tensor(f"y{number}", F32, (4,))], subgraph=number + 1)
    model = roundel.Model(Model((s.graph(x), *graphs)))
    scans = calls_of(monkeypatch, linking, "_resources")
    roundel.optimize(model)
    assert len(scans) < 5


def test_an_unknown_operator_deep_in_calls_is_not_visited_exponentially_often(monkeypatch):
    graphs, depth = [], 10
    for number in range(depth + 1):
        s, y = Sketch(dtype=F32), Tensor("y", F32, (2,))
        s.add_unchecked(make_node("CALL" if number < depth else "?", [], y, subgraph=number + 1))
        graphs.append(s.graph(y))
    runs = calls_of(monkeypatch, inference.Inferrer, "run")
    (obstacle,) = inference.infer(linking.link(Model(tuple(graphs)))).unsupported
    assert obstacle[0].custom_code == "?"
    assert len(runs) <= depth**2


def test_a_wide_reader_is_not_checked_again_for_each_input_that_changes(monkeypatch):
    s, count = Sketch(dtype=F32), 20
    terms = [s.add("MUL", s.operand([4]), np.float32([1])) for _ in range(count)]
    model = roundel.Model(s.model(s.add("PACK", *terms, values_count=count)))
    checks = calls_of(monkeypatch, OPERATORS["PACK"], "check")
    assert operators(roundel.optimize(model)._ir) == {"PACK": 1}
    assert len(checks) < count / 2


def with_a_needless_node(s, x):
    return s.add("NEG", s.add("MUL", s.add("ABS", x), np.float32([1])))


def test_metadata_that_numbers_tensors_or_nodes_goes_if_they_change():
    s = Sketch(dtype=F32)
    kept = ("note", b"mine"), ("TFLITE_METADATA", b"ports")
    stale = ("OfflineMemoryAllocation", b"offsets"), ("ONE_op_table", b"nodes")
    model = replace(s.model(with_a_needless_node(s, s.operand([4]))), metadata=kept + stale)
    assert optimized(model).metadata == kept
    assert optimized(model, ["fuse_gelu"]).metadata == kept + stale


def test_blockwise_scales_follow_their_weights():
    s = Sketch(dtype=F32)
    x = with_a_needless_node(s, s.operand([1, 32]))
    scales = Tensor.constant("scales", np.float16([[0.5]]))
    listed = (*s.graph(x).tensors, scales)
    fields = {"scales": len(listed) - 1, "zero_points": -1, "block_size": 32}
    blocks = replace(Quantization.of([]), details=Record("BlockwiseQuantization", fields))
    weights = Tensor.constant("weights", np.ones((1, 32), np.int8), blocks)
    graph = replace(s.graph(s.add("FULLY_CONNECTED", x, weights, None)), listed_tensors=listed)
    result = optimized(Model((graph,))).main
    assert len(result.nodes) == 3
    assert result.nodes[-1].inputs[1].blocks.scales.tolist() == [[0.5]]


@pytest.mark.parametrize("computed", [False, True])
def test_a_cache_that_attention_updates_is_not_folded_or_merged(computed):
    s, shape = Sketch(dtype=F32), [1, 2, 1, 2]
    keys, values = (
        s.add("FILL", np.int32(shape), np.float32([0]), dtype=F32)
        if computed
        else Tensor.constant("cache", np.zeros(shape, np.float32))
        for _ in range(2)
    )
    weights = [s.operand([2, 2], constant=True) for _ in range(4)]
    tables = [s.operand([2], constant=True) for _ in range(3)]
    position, attended = Tensor.constant("position", np.int32([0])), Tensor("attended", F32, (1, 2))
    inputs = [s.operand([1, 2]), *weights, *tables, keys, values, position]
    s.add_unchecked(make_node("ATTENTION", inputs, attended))
    assert_same_results(*s.case(attended, s.add("NEG", keys)))
