"""Calibration reaches loop bodies, branches and every signature."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.api.quantize import quantization_result
from roundel.data import Sample
from roundel.errors import OptionError
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.replay import Reservoir
from roundel.ir import DType, Model, Signature, Tensor
from tests.support.cli import command_runner
from tests.support.models.control_flow import BOOL, choice, counted, loop
from tests.support.models.recurrent import weights
from tests.support.quantizing import normal
from tests.support.sketch import F32, Sketch

X = np.zeros((1, 16), np.float32)


def dense(s, x, seed=0):
    return s.add("FULLY_CONNECTED", x, weights(16, 16, seed=seed), None)


def reasons(quantized):
    return {node.op: why for node, why in quantization_result(quantized).left_float.items()}


def layer_types(quantized):
    nodes = (node for graph in quantized._ir.graphs for node in graph.nodes)
    return [node.outputs[0].dtype for node in nodes if node.op == "FULLY_CONNECTED"]


def test_a_reservoir_keeps_the_extremes_in_bounded_memory():
    values, reservoir = normal(20_000, 1, 64), Reservoir()
    values[12_345, 0, 7], values[4_321, 0, 9] = 50, -60
    for value in values:
        reservoir.add(value)
    kept = reservoir.values(Tensor("x", F32, (1, 64)))
    assert (kept.min(), kept.max(), kept.shape[1:]) == (-60, 50, (64,))
    assert 50_000 < kept.nbytes < 300_000
    assert np.abs(kept).mean() == pytest.approx(np.abs(values).mean(), rel=0.03)


def test_the_probe_sees_every_step_of_a_loop_whose_shapes_grow():
    def double(s, x):
        return [s.add("CONCATENATION", x, s.add("MUL", x, np.float32([2])), axis=0)]

    model = counted(3, [X + 1], double, dynamic=[0])
    product = model.graphs[2].nodes[1].outputs[0]
    (values,) = ActivationProbe(model, [product]).run(Sample("", (np.zeros((), np.int32), X + 1)))
    assert values[:, 0].tolist() == [2, 2, 4, 2, 4, 4, 8]


@pytest.mark.parametrize("both", [True, False])
def test_a_branch_is_quantized_if_the_samples_take_it(both):
    model = choice(X, dense, lambda s, x: s.add("MUL", dense(s, x, 1), np.float32([100])))
    result = replace(model.main.outputs[0], shape=X.shape)
    model = roundel.Model(model.rewired({model.main.outputs[0]: result}))
    samples = [[np.array([n % 2 or not both], bool), normal(1, 16, seed=n)] for n in range(24)]
    quantized = roundel.quantize(model, samples, to="int8", output_type="float32")
    assert layer_types(quantized) == [DType.INT8, DType.INT8 if both else F32]
    assert both or reasons(quantized)["FULLY_CONNECTED"] == "calibration did not reach its subgraph"
    sessions = (roundel.Session(m, float_io=True) for m in (quantized, model))
    got, expected = (np.array([s.run(np.array([False]), x) for _, x in samples]) for s in sessions)
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_a_float_counter_stays_float_and_the_rest_of_its_loop_does_not():
    model = loop(
        [np.float32(0), X],
        lambda s, count, _: s.add("LESS", count, np.array(1, np.float32), dtype=BOOL),
        lambda s, count, x: [s.add("ADD", count, np.array(0.25, np.float32)), dense(s, x)],
    )
    samples = [[np.float32(0), normal(1, 16, seed=n)] for n in range(4)]
    quantized = roundel.quantize(roundel.Model(model), samples, to="int8")
    assert reasons(quantized) == dict.fromkeys(["LESS", "ADD"], "it decides when a loop ends")
    assert [t.dtype for t in quantized._ir.graphs[2].inputs] == [F32, DType.INT16]


def two_signatures():
    """`feed` averages a layer's results in a variable, by which `ask` scales the same layer's."""

    def begin(name):
        s = Sketch(dtype=F32)
        handle = Tensor(f"{name}_handle", DType.RESOURCE, ())
        (handle,) = s.add_all("VAR_HANDLE", [], [handle], shared_name="mean")
        (mean,) = s.add_all("READ_VARIABLE", [handle], [Tensor(f"{name}_mean", F32, X.shape)])
        return s, handle, mean, dense(s, s.input(F32, X.shape, name=f"{name}_x"))

    ask, _, mean, y = begin("ask")
    graphs = [ask.graph(ask.add("MUL", y, mean, name="answer"))]
    feed, handle, mean, y = begin("feed")
    mean = feed.add("ADD", feed.add("MUL", mean, np.float32([0.9])), y, name="updated")
    feed.add_all("ASSIGN_VARIABLE", [handle, mean], [])
    graphs.append(feed.graph(mean))
    signatures = tuple(
        Signature(key, index, (("x", graph.inputs[0]),), (("y", graph.outputs[0]),))
        for index, (key, graph) in enumerate(zip(["ask", "feed"], graphs, strict=True))
    )
    return roundel.Model(Model(tuple(graphs), signatures=signatures))


def answers(model, fed, asked):
    session = roundel.Session(model, float_io=True)
    calls = zip(fed, asked, strict=True)
    return np.array([session.signature("feed").run(a) + session.run(b) for a, b in calls])


FED, ASKED = 0.3 + 3 * normal(60, 1, 16), normal(60, 1, 16, seed=2)


def test_signatures_share_their_weights_and_their_variable(tmp_path):
    model, path = two_signatures(), tmp_path / "q.tflite"
    quantized = roundel.quantize(model, {"feed": FED, "ask": ASKED[:30]})
    assert not reasons(quantized)
    outputs = quantization_result(quantized).comparison.outputs
    assert [output.name for output in outputs] == ["answer", "feed: y"]
    assert all(0 < output.error < 0.05 for output in outputs)
    quantized.save(path)
    nodes = [node for graph in roundel.load(path)._ir.graphs for node in graph.nodes]
    assert len({n.operands[1].data.ctypes.data for n in nodes if n.op == "FULLY_CONNECTED"}) == 1
    values = [(n.outputs or n.operands)[-1] for n in nodes if n.op.endswith("_VARIABLE")]
    assert len({(t.dtype, t.scale, t.zero_point) for t in values}) == 1
    got, expected = (answers(m, FED, ASKED) for m in (path, model))
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_what_depends_on_a_signature_with_no_data_stays_float():
    model = two_signatures()
    quantized = roundel.quantize(model, ASKED, to="int8")
    assert layer_types(quantized) == [DType.INT8, F32]
    assert reasons(quantized)["ADD"] == "signature 'feed' has no data"
    got, expected = (answers(m, FED, ASKED) for m in (quantized, model))
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_mistakes_in_the_data_for_signatures_are_named():
    with pytest.raises(OptionError, match=r"data for 'fed', but.*choose from 'ask', 'feed'"):
        roundel.quantize(two_signatures(), {"ask": ASKED, "fed": FED})
    with pytest.raises(OptionError, match="no data for the model's first signature, 'ask'"):
        roundel.quantize(two_signatures(), {"feed": FED})
    with pytest.raises(roundel.RoundelError, match="signature 'feed'"):
        roundel.quantize(two_signatures(), {"ask": ASKED, "feed": normal(5, 1, 7)})


def test_the_command_takes_a_path_for_each_signature(tmp_path, monkeypatch, capfd):
    run = command_runner(tmp_path, monkeypatch, capfd)
    two_signatures().save("two.tflite")
    np.save("fed.npy", FED)
    np.save("asked.npy", ASKED)
    report = run("quantize two.tflite -o q.tflite -d feed=fed.npy -d ask=asked.npy --json").json
    assert not report["left_float"]
    assert [output["name"] for output in report["outputs"]] == ["answer", "feed: y"]
