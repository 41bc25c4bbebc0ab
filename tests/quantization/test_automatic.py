"""The choice of types when the user names none, and the estimates behind it."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.api.model import ir_of
from roundel.api.quantize import quantization_result
from roundel.data import Dataset, Sample
from roundel.errors import InputError
from roundel.ir import DType, Model, Signature
from roundel.quantization import pipeline
from roundel.quantization.held_out import split_samples
from roundel.quantization.mixed_precision import frontier
from roundel.quantization.mixed_precision.choices import Choices
from roundel.quantization.mixed_precision.frontier import Edge, Vertex, pareto_frontier
from tests.support.quantizing import FRAGILE, fragile, normal, perceptron, relative_error
from tests.support.sketch import F32, Sketch
from tests.support.transformer import tokens, transformer

SAMPLES, UNSEEN = normal(64, 8), normal(40, 8, seed=5).clip(-2.5, 2.5)


def report(model):
    return quantization_result(model).to_json()


def types_in(model):
    return {t.dtype for node in ir_of(model).main.nodes for t in node.outputs}


def test_plain_int8_stands_while_it_is_within_a_tenth():
    model = fragile(4, 4, 40, 4)
    quantized = roundel.quantize(model, SAMPLES)
    assert 0.05 < report(quantized)["outputs"][0]["error"] <= 0.1
    assert types_in(quantized) == {DType.INT8}
    assert report(roundel.quantize(model, SAMPLES, budget=0.04))["layers"]


def test_a_small_model_stays_all_integer_and_the_report_says_why():
    quantized = roundel.quantize(FRAGILE, SAMPLES)
    assert types_in(quantized) == {DType.INT8, DType.INT16}
    assert relative_error(quantized, FRAGILE, UNSEEN) < 0.05
    found = report(quantized)
    assert found["held_out"]
    assert [layer["name"] for layer in found["layers"]] == ["layer2", "layer3"]
    assert all("int8 would add too much error" in layer["reason"] for layer in found["layers"])


def test_a_named_type_is_obeyed():
    assert types_in(roundel.quantize(FRAGILE, SAMPLES, "int8")) == {DType.INT8}


def test_an_input_that_int8_cannot_carry_stays_float_unless_its_type_is_named():
    gains = np.float32([1000, 1, 1, 1, 1, 1, 1, 1])
    model = perceptron((np.diag([0, 1, 1, 1, 1, 1, 1, 1]), np.zeros(8)))
    quantized = roundel.quantize(model, SAMPLES * gains)
    assert quantized.inputs[0].dtype == "float32"
    assert relative_error(quantized, model, UNSEEN * gains) < 0.05
    with pytest.warns(UserWarning, match="ruined"):
        named = roundel.quantize(model, SAMPLES * gains, input_type="int8")
    assert named.inputs[0].dtype == "int8"


def test_a_transformer_is_found_in_few_compilations_by_a_fair_estimate(monkeypatch):
    estimates, scheme, evaluate = [], Choices.scheme, pipeline.evaluate
    monkeypatch.setattr(Choices, "scheme", lambda c, a: estimates.append(a.error) or scheme(c, a))
    measured = []
    monkeypatch.setattr(pipeline, "evaluate", lambda *a: measured.append(1) or evaluate(*a))
    model = transformer(outlier=3000)
    quantized = roundel.quantize(model, tokens(16))
    error = relative_error(quantized, model, tokens(3, seed=1))
    assert error < 0.05
    assert "dynamic" in {report(quantized)["to"], *quantization_result(quantized).layers.values()}
    assert len(measured) <= 4
    assert 0.5 < estimates[-1] ** 0.5 / error < 2


def test_a_budget_that_only_float_meets_says_so():
    with pytest.warns(UserWarning, match="still float"):
        quantized = roundel.quantize(FRAGILE, SAMPLES, budget=1e-7)
    assert types_in(quantized) == {DType.FLOAT32}


def test_held_out_samples_are_apart_and_leave_the_extremes_to_calibration():
    values = np.arange(30, dtype=np.float32)
    dataset = Dataset(lambda: (Sample(str(v), (np.full((1, 8), v),)) for v in values))
    calibration, held_out = (
        {float(sample.name) for sample in part} for part in split_samples(ir_of(FRAGILE), dataset)
    )
    assert (calibration | held_out, calibration & held_out) == (set(values), set())
    assert {0, 29} <= calibration
    assert len(held_out) >= 3
    assert split_samples(ir_of(FRAGILE), dataset.first(5))[1] is None


def random_vertices(seed, count):
    rng, vertices = np.random.default_rng(seed), []
    for number in range(count):
        options = rng.integers(1, 4)
        sources = rng.permutation(number)[: rng.integers(0, 4)]
        edges = [Edge(s, *rng.random((2, len(vertices[s].times), options))) for s in sources]
        vertices.append(Vertex(*rng.random((2, options)), edges))
    return vertices


def totals(vertices, options):
    parts = [(v.times[own], v.errors[own]) for v, own in zip(vertices, options, strict=True)]
    for vertex, own in zip(vertices, options, strict=True):
        pairs = ((edge, (options[edge.source], own)) for edge in vertex.edges)
        parts += [(edge.times[pair], edge.errors[pair]) for edge, pair in pairs]
    return np.sum(parts, axis=0)


@given(st.integers(0, 999))
def test_no_assignment_beats_one_on_the_frontier(seed):
    vertices = random_vertices(seed, 5)
    every = np.array(
        [totals(vertices, o) for o in product(*(range(len(v.times)) for v in vertices))]
    )
    found = pareto_frontier(vertices, 1)
    for assignment in found:
        np.testing.assert_allclose(assignment[:2], totals(vertices, assignment.options))
        assert not (every < np.array(assignment[:2]) - 1e-9).all(axis=1).any()
    np.testing.assert_allclose([found[0].time, found[-1].error], every.min(axis=0), atol=1e-3)


def test_a_graph_too_wide_for_the_table_still_gets_a_near_frontier(monkeypatch):
    vertices = random_vertices(0, 14)
    exact = pareto_frontier(vertices, 1)
    monkeypatch.setattr(frontier, "_MAX_TABLE", 4)
    bounded = pareto_frontier(vertices, 1)
    assert exact[0].time <= bounded[0].time < 1.3 * exact[0].time
    np.testing.assert_allclose(bounded[0][:2], totals(vertices, bounded[0].options))


@pytest.mark.filterwarnings("ignore:output .ratio. has NaN")
def test_a_held_out_sample_that_the_float_model_fails_on_is_named():
    s = Sketch(dtype=F32)
    x = s.input(F32, [1, 8])
    model = roundel.Model(s.model(s.add("DIV", x, x, name="ratio")))
    samples = SAMPLES.copy()
    samples[0] = 0
    with pytest.raises(InputError, match="sample 0: the model computes NaN in tensor 'ratio'"):
        roundel.quantize(model, samples)


def test_a_fragile_second_signature_is_widened_too():
    graphs = tuple(ir_of(model).main for model in (fragile(4), fragile(4, 300, 4)))
    signatures = tuple(
        Signature(key, index, (("x", graph.inputs[0]),), (("y", graph.outputs[0]),))
        for index, (key, graph) in enumerate(zip(("sturdy", "fragile"), graphs, strict=True))
    )
    model = roundel.Model(Model(graphs, signatures=signatures))
    quantized = roundel.quantize(model, {"sturdy": SAMPLES, "fragile": SAMPLES})
    exact, found = (
        roundel.Session(m, signature="fragile", float_io=True).run_many(UNSEEN[:, None])[0]
        for m in (model, quantized)
    )
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    assert DType.FLOAT32 not in types_in(quantized)


@pytest.mark.filterwarnings("ignore:quantization has ruined")
def test_one_near_tie_among_the_held_out_samples_does_not_reject_int8():
    s = Sketch(dtype=F32)
    model = roundel.Model(s.model(s.add("SOFTMAX", s.input(F32, [1, 2]), beta=200.0)))
    samples = np.tile(np.float32([[8, -8], [-8, 8]]), (15, 1))
    samples[0] = 0.01, -0.01
    (held_out,) = split_samples(ir_of(model), Dataset(lambda: (Sample("", (x,)) for x in samples)))[
        1:
    ]
    assert any(np.array_equal(sample.arrays[0], samples[0]) for sample in held_out)
    assert report(roundel.quantize(model, samples, "int8"))["outputs"][0]["error"] > 0.1
    assert types_in(roundel.quantize(model, samples)) == {DType.INT8}
