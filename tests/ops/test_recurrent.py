"""Checks recurrent operators, RoPE and attention against their peers and definitions."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest

from roundel.errors import InputError, ModelError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.attention import RopeMode
from roundel.runtime.session import Session
from tests.support.cases.recurrent import HYBRID, I16, LSTM_EXTRAS, Layers
from tests.support.engines import assert_agree, assert_native_agrees, interpret, tflite_micro
from tests.support.sketch import F32, I8
from tests.support.tools import package

ENGINES = ["reference", "native"]
EVERY_COMBINATION = [each for count in range(5) for each in combinations(LSTM_EXTRAS, count)]


def litert(model):
    """A function from inputs to outputs, which keeps its state between calls."""
    peer = package("ai_edge_litert.interpreter")
    interpreter = peer.Interpreter(
        model_content=serialize(model, Dialect.TFLITE),
        experimental_op_resolver_type=peer.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()

    def run(inputs):
        for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()]

    return run


def assert_peer_agrees(peer, sketch, outputs, runs=3):
    model, inputs = sketch.case(*outputs)
    ours, theirs = Session(model, engine="reference"), peer(model)
    for _ in range(runs):
        results = ours.run(*inputs)
        assert_agree(results, theirs(inputs))
        inputs = [sketch.rng.permuted(array) for array in inputs]
    assert len(np.unique(results[0])) > 4, "saturated outputs would prove nothing"


@pytest.mark.parametrize("kind", [F32, I8, I16])
def test_plain_lstm_equals_tflite_micro(kind):
    for seed in range(12):
        sketch = Layers(seed, kind)
        options = {"time_major": seed % 2 == 1, "cell_clip": [0.0, 0.6, 10.0][seed % 3]}
        assert_peer_agrees(tflite_micro, sketch, sketch.lstm([3, 5, 9], 20, **options))


@pytest.mark.parametrize("kind", [F32, I8, HYBRID])
@pytest.mark.parametrize("shape", [(2, 4, 9), (3, 9)])
def test_lstm_equals_litert(kind, shape):
    for seed, extras in enumerate(EVERY_COMBINATION):
        # The plain integer layer is tflite-micro's, which LiteRT's differs from.
        if extras or kind is not I8 or len(shape) == 2:
            sketch = Layers(seed, kind)
            options = {"cell_clip": seed % 3 * 0.8, "proj_clip": seed % 2 * 0.4}
            # A row that is clipped both ways has a tie for its zero point, which may go either way.
            options["asymmetric_quantize_inputs"] = seed % 4 == 0 or seed % 6 == 0
            if kind is I8 and "peepholes" in extras:
                # LiteRT takes the width of the projection for that of its integer peepholes.
                options["width"] = 12
            assert_peer_agrees(litert, sketch, sketch.lstm(shape, 12, extras, **options), runs=2)


@pytest.mark.parametrize("kind", [F32, HYBRID])
@pytest.mark.parametrize("aux", [None, "weighted", "backward"])
def test_bidirectional_layers_equal_litert(kind, aux):
    for seed, (time_major, merged) in enumerate(product([False, True], repeat=2)):
        options = {"time_major": time_major, "merge_outputs": merged, "aux": aux}
        options["fused_activation_function"] = Activation.TANH
        # With merged batch-major outputs, LiteRT reads a second sequence's state out of bounds.
        sketch, shape = Layers(seed, kind), [1 if merged and not time_major else 2, 3, 5]
        outputs = sketch.bidirectional_lstm(shape, 6, LSTM_EXTRAS[:seed], **options)
        assert_peer_agrees(litert, sketch, outputs)
        # Its hybrid RNN goes through a time-major sequence once for each step, and its batch-major
        # one never reads `aux` backward.
        if kind is F32 if time_major else aux != "backward":
            sketch = Layers(seed, kind)
            assert_peer_agrees(litert, sketch, sketch.bidirectional_rnn([2, 3, 5], 6, **options))


@pytest.mark.parametrize("kind", [F32, HYBRID])
@pytest.mark.parametrize("activation", list(Activation)[:5])
def test_rnn_and_svdf_equal_litert(kind, activation):
    options = {
        "fused_activation_function": activation,
        "asymmetric_quantize_inputs": activation > 2,
    }
    for shape, more in [([3, 7], {}), ([2, 3, 7], {}), ([2, 3, 7], {"time_major": True})]:
        sketch = Layers(0, kind)
        assert_peer_agrees(litert, sketch, sketch.rnn(shape, 9, **options, **more))
    sketch = Layers(0, kind)
    assert_peer_agrees(litert, sketch, sketch.svdf([2, 7], 9, 3, rank=2, **options), runs=5)


@pytest.mark.parametrize("kept", [I8, I16])
def test_integer_svdf_equals_tflite_micro(kept):
    for seed in range(8):
        sketch = Layers(seed, I8)
        outputs = sketch.svdf([2, 7], 30, 4, rank=1 + seed % 3, kept=kept)
        assert_peer_agrees(tflite_micro, sketch, outputs, runs=6)


def test_integer_lstms_of_every_kind_run_natively():
    sketch = Layers(0, I8)
    outputs = sketch.lstm([2, 3, 5], 19) + sketch.lstm([2, 5], 7, LSTM_EXTRAS)
    sketch.kind = sketch.dtype = I16
    outputs += sketch.lstm([2, 3, 5], 4)
    assert_native_agrees(*sketch.case(*outputs), ["host"])


@pytest.mark.parametrize("kind", [F32, HYBRID])
def test_every_float_operator_runs_natively(kind):
    sketch, shape = Layers(0, kind), [2, 3, 4]
    both_ways = {"time_major": False, "merge_outputs": True, "aux": "weighted"}
    outputs = [
        *sketch.lstm(shape, 4, LSTM_EXTRAS[1:]),
        *sketch.lstm(shape[1:], 4),
        *sketch.bidirectional_lstm(shape, 4, **both_ways),
        *sketch.rnn(shape, 4),
        *sketch.rnn(shape[1:], 4),
        *sketch.bidirectional_rnn(shape, 4, **both_ways),
        *sketch.gru(shape, 4),
        *sketch.svdf(shape[1:], 4, 3),
        *sketch.attention(2, 4, 40, 33),
        *sketch.rope(shape, [4], RopeMode.GPT_J),
    ]
    assert_native_agrees(*sketch.case(*outputs), ["host"])


@pytest.mark.parametrize("engine", ENGINES)
def test_state_lasts_until_a_reset(engine):
    sketch = Layers(0, I8)
    model, inputs = sketch.case(*sketch.lstm([1, 2, 4], 8), *sketch.svdf([1, 4], 8, 3))
    session = Session(model, engine=engine)
    first, second = (session.run(*inputs) for _ in range(2))
    assert all((before != after).any() for before, after in zip(first, second, strict=True))
    session.reset()
    assert_agree(session.run(*inputs), first)


def test_one_program_serves_any_number_of_steps(compiles):
    sketch = Layers()
    options = {"time_major": False, "merge_outputs": True}
    model = sketch.model(*sketch.bidirectional_rnn([2, Symbol("steps", 3).dim, 4], 5, **options))
    native, interpreter = Session(model), Session(model, engine="reference")
    for steps in (3, 0, 1, 19):
        x = sketch.random(F32, [2, steps, 4])
        assert_agree(native.run(x), interpreter.run(x))
    assert len(compiles) == 1


def test_empty_sequences_and_batches():
    sketch = Layers()
    outputs = [
        *sketch.lstm([2, 0, 3], 4),
        *sketch.lstm([0, 10**7, 3], 4),
        *sketch.svdf([0, 3], 4, 2),
        *sketch.gru([0, 2, 3], 4),
    ]
    *_, last = assert_native_agrees(*sketch.case(*outputs), ["host"])
    np.testing.assert_array_equal(last[0], sketch.model(*outputs).main.nodes[-1].inputs[-1].value)


@pytest.mark.parametrize("by_names", [False, True])
def test_gru_by_hand(by_names):
    """The update gate is a half and the reset gate three quarters, whatever the inputs."""
    sketch = Layers()
    x = sketch.given(np.array([[[1, 5]], [[2, 5]]], np.float32))
    feed = np.array([[0, 0], [0, 0], [1, 0]], np.float32), np.array([0, np.log(3), 0], np.float32)
    back = np.array([[0], [0], [2]], np.float32), np.array([0, 0, -1], np.float32)
    parts = (*back, *feed) if by_names else (*feed, *back)
    output = sketch.add("GRU", x, *parts, np.ones((1, 1), np.float32), return_sequences=True)
    first = (1 + np.tanh(1 + 0.75 * (2 - 1))) / 2
    second = (first + np.tanh(2 + 0.75 * (2 * first - 1))) / 2
    assert_agree(interpret(*sketch.case(output)), [np.array([[[first]], [[second]]], np.float32)])


@pytest.mark.parametrize(
    ("mode", "turned"), [(RopeMode.GPT_NEOX, [-3, -4, 1, 2]), (RopeMode.GPT_J, [-2, 1, -4, 3])]
)
def test_rope_turns_each_position_by_its_own_angle(mode, turned):
    sketch = Layers()
    x = sketch.given(np.array([[[[1, 2, 3, 4]] * 2]], np.float32))
    sines = np.array([[0] * 4, [1] * 4], np.float32)
    (result,) = interpret(*sketch.case(sketch.add("ROPE", x, sines, 1 - sines, mode=mode)))
    assert result.tolist() == [[[[1, 2, 3, 4], turned]]]


@pytest.mark.parametrize("dtype", [I8, DType.UINT8, I16])
def test_integer_rope_is_within_a_step_of_the_real_one(dtype):
    sketch = Layers(0, dtype, constant=False)
    (output,) = sketch.rope([5, 40], [40], RopeMode.GPT_J)
    model, inputs = sketch.case(output)
    x, sines, cosines = (
        (array.astype(float) - tensor.zero_point) * tensor.scale
        for array, tensor in zip(inputs, model.main.inputs, strict=True)
    )
    turned = (x.view(complex) * 1j).view(float)
    steps = (x * cosines + turned * sines) / output.scale + output.zero_point
    (result,) = assert_native_agrees(model, inputs, ["host"])
    assert np.abs(result - np.clip(steps, *dtype.limits)).max() < 0.6


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("caches", ["variable", "constant"])
def test_attention_token_by_token_equals_attention_to_the_whole_sequence(engine, caches):
    heads, width, count = 2, 4, 35
    sketch = Layers()
    model = sketch.model(*sketch.attention(heads, width, 40, 0, caches))
    *inward, outward = (tensor.value for tensor in model.main.nodes[0].inputs[1:5])
    tokens = sketch.random(F32, [count, heads * width])
    angles = np.outer(np.arange(count), [1, 0.1])
    queries, keys, values = ((tokens @ w.T).reshape(count, heads, width) for w in inward)
    queries, keys = (
        (z[..., :2] + 1j * z[..., 2:]) * np.exp(1j * angles)[:, None] for z in (queries, keys)
    )
    shares = np.tril(np.exp(np.einsum("qhe,khe->hqk", queries, keys.conj()).real / 2))
    mixed = np.einsum("hqk,khe->qhe", shares / shares.sum(axis=2, keepdims=True), values)
    session, results = Session(model, engine=engine), []
    for place, token in enumerate(tokens):
        tables = (np.tile(f(angles[place]), (1, 1, 2)).astype(np.float32) for f in (np.cos, np.sin))
        mask = np.where(np.arange(40) > place, -np.inf, 0).astype(np.float32)
        results += session.run(token[None, None], *tables, mask, np.array([place]))
    expected = (mixed.reshape(count, -1) @ outward.T).astype(np.float32)
    assert_agree([np.concatenate(results)[:, 0]], [expected])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_position_outside_the_caches_is_reported(engine):
    sketch = Layers()
    model, inputs = sketch.case(*sketch.attention(1, 2, 8, 0))
    session = Session(model, engine=engine)
    for position in (-1, 8, 2**40):
        with pytest.raises(InputError, match=f"holds position {position}, .* have room for 8"):
            session.run(*inputs[:-1], np.array([position]))


@pytest.mark.parametrize(
    ("number", "replacement", "message"),
    [
        (2, np.zeros((5, 3), np.float32), "the unit count is 4 in tensor .* but 5 in"),
        (5, None, "its input gate has only one of its two matrices"),
        (10, np.zeros(4, np.float32), "it has peepholes for only some of its gates"),
        (13, np.zeros(3, np.float32), "the unit count is 4 in tensor .* but 3 in"),
        (17, np.zeros(4, np.float32), "a bias for a projection, but no projection"),
        (19, np.zeros((1, 4), np.float32), "should hold 4 values for each of 2 sequences"),
        (19, 18, "one variable is given for two of its states"),
    ],
)
def test_a_wrong_lstm_input_is_named(number, replacement, message):
    sketch = Layers()
    model = sketch.model(*sketch.lstm([2, 5, 3], 4))
    (node,) = model.main.nodes
    inputs = list(node.inputs)
    if isinstance(replacement, np.ndarray):
        replacement = Tensor.constant("wrong", replacement)
    inputs[number] = inputs[replacement] if isinstance(replacement, int) else replacement
    graph = replace(model.main, nodes=(replace(node, inputs=tuple(inputs)),))
    with pytest.raises(ModelError, match=message):
        Session(replace(model, graphs=(graph,)))
