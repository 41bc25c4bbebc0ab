"""Binary codes on an int8 grid, behind inputs that the graph rounds to int8 blocks."""

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.compiler.pipeline import compile_declared
from roundel.ir import Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.ops.numerics.bcq_grid import is_on_grid, snapped_to_grid, steps_and_jumps
from tests.support.cases.language import int8_binary_codes
from tests.support.engines import Session, assert_agree, assert_native_agrees, interpret
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c

#: Every number of planes, out of order, in rows that fill no whole panel.
CLUSTERS = [(3, 20), (8, 3), (1, 17), (4, 30), (7, 2), (2, 16), (5, 9), (6, 4)]


def layer(tokens, widths=(64, 32), clusters=CLUSTERS, **options):
    sketch = Sketch(dtype=F32)
    return sketch.case(*int8_binary_codes(sketch, tokens, widths, np.int32(clusters), **options))


def compiled(model):
    return compile_declared(link(model), TARGETS["avx2"])


def steps_of(model):
    return [name for step in compiled(model).manifest.steps for name in step.operators]


def test_snapped_scales_give_int8_levels_and_move_by_under_a_step(rng):
    for planes in range(1, 9):
        scales = rng.random((50, planes), np.float32) * 10.0 ** rng.integers(-20, 20, (50, 1))
        scales[0], scales[1] = 0, 1e-44
        snapped = snapped_to_grid(scales.astype(np.float32))
        assert is_on_grid(snapped)
        assert (np.abs(snapped - scales)[2:] < steps_and_jumps(scales)[0][2:] / 2).all()
    assert not is_on_grid(np.float32([[1, 0.3]]))
    assert not is_on_grid(np.float32([[2, -1]]))


def test_a_token_has_the_same_bits_alone_in_any_batch_and_on_any_threads():
    model, (x, picks) = layer(13, dynamic=True)
    assert "ROUND" not in steps_of(model)
    expected = interpret(model, [x, picks])
    for threads in (1, 3):
        session = Session(model, threads=threads)
        together = session.run(x, picks)
        assert_agree(together, expected, tolerance=1e-6)
        alone = [session.run(token[np.newaxis], picks)[0] for token in x]
        np.testing.assert_array_equal(np.concatenate(alone), together[0])


def test_every_target_of_this_machine_agrees():
    assert_native_agrees(*layer(5))
    assert_native_agrees(*layer(1, [96]))


def test_inputs_of_any_size_give_what_the_graph_says():
    model, (x, picks) = layer(2)
    session = Session(model)
    for scale in np.float32([0, 1e-20, 1e-16, 1e25, np.inf, np.nan]):
        assert_agree(session.run(x * scale, picks), interpret(model, [x * scale, picks]))


def test_portable_c_agrees():
    case = layer(3, dynamic=True)
    assert_agree(run_as_c(*case, "portable"), interpret(*case))


def test_inputs_halfway_between_two_codes_round_as_the_graph_says():
    model, (_, picks) = layer(2)
    peaks = np.float32([1, 3, 0.7, 11, 0.013, 59])[:, np.newaxis]
    x = np.float32([127, *np.arange(31) * 4 + 0.5]) / 127 * peaks
    assert_native_agrees(model, [x.reshape(2, 96), picks], ["host"])


def test_levels_off_the_grid_are_not_rounded():
    model, inputs = layer(2, on_grid=False)
    assert "TIED_BCQ_GATHER" not in steps_of(model)
    assert_native_agrees(model, inputs, ["host"])


def test_a_quantized_table_that_is_also_the_head_is_kept_once(rng, tmp_path):
    sketch = Sketch(dtype=F32)
    table = Tensor.constant("table", rng.standard_normal((1100, 256), np.float32))
    tokens = sketch.given(np.int32([0, 1099, 600]), None, [Symbol("tokens").dim])
    rows = sketch.add("GATHER", table, tokens, dtype=F32)
    x = sketch.operand([3, 256])
    original, inputs = sketch.case(rows, sketch.add("FULLY_CONNECTED", x, table, None))
    path = tmp_path / "tied.circle"
    options = {"head_bits": 5.5, "compensate": False}
    roundel.quantize(roundel.Model(original), to="bcq4", **options).save(path)
    model = ir_of(roundel.load(path))
    assert steps_of(model) == ["TIED_BCQ_GATHER", "FUSED_BCQ"]
    codes = table.size * 5.5 / 8
    assert max(path.stat().st_size, len(compiled(model).constants)) < 1.25 * codes
    results = assert_native_agrees(model, inputs, ["host"])
    # Five planes lose 0.34% of a normal row's energy, and six lose 0.11%.
    for ours, exact in zip(results, interpret(original, inputs), strict=True):
        assert np.square(ours - exact).sum() < 0.0034 * np.square(exact).sum()
    with pytest.raises(roundel.RoundelError, match="1100"):
        Session(model).run(np.int32([1100]), inputs[1])
