"""The error measure: the parts of an output, top scores, and rows that top-k reorders."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import roundel
from roundel.cli.main import app
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import int32s

F32 = DType.FLOAT32
RNG = np.random.default_rng(0)


def floats(values):
    return np.asarray(values, np.float32)


def compared(model, first, second):
    """Compares a model with itself on other inputs, so that a test chooses the error."""
    first, second = ([list(map(floats, s)) for s in zip(*d, strict=True)] for d in (first, second))
    return roundel.diff(model, model, first, second_data=second, layers=False).outputs


def built(function, *shapes):
    builder = GraphBuilder()
    outputs = function(builder, *(builder.input(F32, shape) for shape in shapes))
    return roundel.Model(builder.model(*outputs))


def identity(shape):
    return built(lambda b, x: [b.add("RESHAPE", x, int32s(shape))], shape)


def concatenated(b, boxes, scores):
    return [b.add("CONCATENATION", boxes, scores, axis=2)]


def transposed(b, boxes, scores):
    return [b.add("TRANSPOSE", *concatenated(b, boxes, scores), int32s([0, 2, 1]))]


def flattened(b, boxes, scores):
    return [b.add("RESHAPE", *concatenated(b, boxes, scores), int32s([1, -1]))]


def assigned(b, boxes, scores):
    padded = b.add("PAD", scores, int32s([[0, 0], [0, 0], [4, 0]]))
    return [b.add("DYNAMIC_UPDATE_SLICE", padded, boxes, int32s([0, 0, 0]))]


BOXES, SIGNED = RNG.uniform(0, 640, (4, 1, 30, 4)), RNG.normal(size=(4, 1, 30, 6))


@pytest.mark.parametrize(
    ("head", "names"),
    [
        (concatenated, ["[:, :, 0:4]", "[:, :, 4:10]"]),
        (transposed, ["[:, 0:4, :]", "[:, 4:10, :]"]),
        (flattened, ["part 0", "part 1"]),
        (assigned, ["[:, :, 0:4]", "[:, :, 4:10]"]),
    ],
)
def test_structure_shows_a_ruined_part_beside_a_wide_one(head, names):
    model = built(head, [1, 30, 4], [1, 30, 6])
    (output,) = compared(model, [BOXES, SIGNED], [BOXES * 1.01, SIGNED * 0])
    assert [part.name for part in output.parts] == names
    assert [part.error for part in output.parts] == pytest.approx([0.01, 1], rel=1e-3)
    assert output.error == 1
    assert output.sqnr > 35


def test_a_slice_that_is_scaled_and_written_back_is_a_part():
    def head(b, x):
        for start, gain in ((0, 640), (2, 300)):
            corner = int32s([0, 0, start])
            scaled = b.add("MUL", b.add("SLICE", x, corner, int32s([1, 30, 2])), floats(gain))
            x = b.add("DYNAMIC_UPDATE_SLICE", x, scaled, corner)
        return [x]

    (output,) = compared(built(head, [1, 30, 6]), [SIGNED], [SIGNED])
    assert [part.name for part in output.parts] == ["[:, :, 0:4]", "[:, :, 4:6]"]


def test_parts_hold_at_every_size():
    rows = Symbol("rows").dim
    model = built(concatenated, [1, rows, 4], [1, rows, 6])
    boxes, signed = ([x[:, : 5 + 7 * n] for n, x in enumerate(s)] for s in (BOXES, SIGNED))
    (output,) = compared(model, [boxes, signed], [boxes, [x / 2 for x in signed]])
    assert [part.error for part in output.parts] == pytest.approx([0, 0.5])


def test_like_pieces_are_one_part():
    model = built(concatenated, [1, 30, 4], [1, 30, 6])
    (output,) = compared(model, [BOXES / 200, SIGNED], [BOXES / 200, SIGNED / 2])
    assert len(output.parts) == 1
    assert output.error == pytest.approx(10 ** (-output.sqnr / 20))


def test_the_data_shows_parts_where_the_graph_does_not():
    values = np.concatenate([BOXES, RNG.uniform(size=(4, 1, 30, 20))], axis=-1)
    (output,) = compared(identity([1, 30, 24]), [values], [np.round(values / 2.5) * 2.5])
    assert [part.name for part in output.parts] == ["[:, :, 0:4]", "[:, :, 4:24]"]
    assert output.error == 1


@pytest.mark.parametrize("outliers", [np.s_[..., :2], np.s_[..., [7, 20]], np.s_[:, :, 0]])
def test_a_hidden_state_with_outliers_is_one_part(outliers):
    values = RNG.normal(size=(4, 1, 16, 32))
    values[outliers] *= 100
    (output,) = compared(identity([1, 16, 32]), [values], [values + 0.1])
    assert len(output.parts) == 1


@pytest.mark.parametrize("classes", [2, 5, 100])
def test_a_classifier_is_one_part(classes):
    logits = RNG.normal(size=(16, 1, classes)) + np.linspace(-8, 8, classes)
    for values in (logits, np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)):
        assert len(compared(identity([1, classes]), [values], [values])[0].parts) == 1


def test_only_the_top_scores_count():
    scores = RNG.uniform(0, 0.01, (4, 1, 20000))
    scores[..., 0] = 0.8
    model, top = identity([1, 20000]), scores > 0.5
    assert compared(model, [scores], [scores * top])[0].error == 0
    assert compared(model, [scores], [scores - 0.2 * top])[0].error == pytest.approx(0.25)
    false_alarm = scores + np.roll(top, 1, axis=-1) * 0.8
    assert compared(model, [scores], [false_alarm])[0].error == pytest.approx(1, rel=0.01)


def selected(b, boxes, scores):
    outputs = [Tensor("best", F32, ()), Tensor("rows", DType.INT32, ())]
    best, rows = b.add_all("TOPK_V2", [scores, int32s(10)], outputs)
    return [b.add("GATHER", boxes, rows, axis=1, batch_dims=1), best]


def test_rows_may_swap_among_near_ties_but_not_be_wrong():
    model = built(selected, [1, 30, 4], [1, 30])
    scores = np.tile(np.linspace(0.9, 0.6, 30), (4, 1, 1))
    noisy = scores + RNG.uniform(-0.012, 0.012, scores.shape)
    boxes, best = compared(model, [BOXES, scores], [BOXES, noisy])
    assert boxes.sqnr < 15
    assert boxes.error == 0
    assert 0 < best.error < 0.02
    assert compared(model, [BOXES, scores], [BOXES, scores[..., ::-1]])[0].error > 0.2
    assert compared(model, [BOXES, scores], [BOXES * 0.8, noisy])[0].error > 0.15


def test_the_command_reports_each_part(tmp_path):
    def head(factor):
        return lambda b, x: concatenated(b, b.add("MUL", x, floats(640)), b.add("MUL", x, factor))

    for name, factor in (("a", 1), ("b", 0.5)):
        built(head(floats(factor)), [1, 30, 6]).save(tmp_path / f"{name}.circle")
    np.save(tmp_path / "x.npy", floats(SIGNED))
    words = ["diff", *(str(tmp_path / name) for name in ("a.circle", "b.circle"))]
    words += ["--data", str(tmp_path / "x.npy")]
    lines = CliRunner().invoke(app, words).output.splitlines()
    assert any("[:, :, 6:12]" in line and "50.00%" in line for line in lines)
    (output,) = json.loads(CliRunner().invoke(app, [*words, "--json"]).output)["outputs"]
    assert [output["error"], *(part["error"] for part in output["parts"])] == [0.5, 0, 0.5]
