"""Transformers get their fused kernels, and graphs that only resemble them do not."""

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.errors import InputError
from roundel.ir import DType, Symbol, Tensor
from roundel.ir.dims import size_hint
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.runtime.lazy_graph import LazyGraph
from roundel.runtime.session import Session
from tests.support.cases.language import (
    BLOCK_TYPES,
    block_matrix,
    cached_attention,
    encoder_attention,
    grouped_codes,
    updated_cache,
)
from tests.support.engines import assert_agree, assert_native_agrees, interpret
from tests.support.firmware import assert_exports_agree
from tests.support.models.llama import inputs_for, tiny_llama
from tests.support.sketch import F32, Sketch


def compiled(model):
    return compile_declared(link(model), TARGETS["avx2"])


def steps_of(model):
    return [name for step in compiled(model).manifest.steps for name in step.operators]


def block_layer(dtype, rows=40, blocks=3, tokens=3):
    sketch = Sketch(dtype=F32)
    weights = block_matrix(sketch, dtype, rows, blocks)
    x = sketch.operand([tokens, 32 * blocks])
    return sketch.case(sketch.add("FULLY_CONNECTED", x, weights, None))


def coded_layer(widths=(64, 64, 40), clusters=((2, 5), (4, 30), (3, 61)), tokens=4):
    sketch = Sketch(dtype=F32)
    x = sketch.operand([tokens, sum(widths)])
    return sketch.case(grouped_codes(sketch, x, widths, np.int32(clusters)))


def cached(room=50):
    sketch = Sketch(dtype=F32)
    return sketch.case(cached_attention(sketch, 2, 3, 4, 8, room, 9))


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_blocks_stay_as_small_as_in_the_file_and_near_the_float_product(dtype):
    model, (x,) = block_layer(dtype, 64, 8)
    weights = model.main.nodes[0].inputs[1]
    assert len(compiled(model).constants) == weights.data.size
    expected = x @ weights.decoded.value.T
    assert_agree(Session(model).run(x), [expected], tolerance=0.01)


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_a_table_that_is_also_the_head_is_kept_once(dtype):
    sketch = Sketch(dtype=F32)
    table, tokens = block_matrix(sketch, dtype, 192, 3), sketch.given(np.int32([0, 191, 65, 31]))
    rows = sketch.add("GATHER", table, tokens, dtype=F32)
    model, inputs = sketch.case(rows, sketch.add("FULLY_CONNECTED", rows, table, None))
    assert len(compiled(model).constants) < 1.1 * table.data.size
    assert_native_agrees(model, inputs)


def test_groups_of_binary_codes_are_one_step_that_keeps_their_bits():
    model, _ = coded_layer([128] * 4, [(3, 320)])
    assert steps_of(model) == ["FUSED_BCQ"]
    assert len(compiled(model).constants) < 320 * 512 * 4 / 8


@pytest.mark.parametrize("scale", [0, 1e-20, 1e25])
def test_inputs_of_any_size_meet_few_bits(scale):
    for model, (x,) in (coded_layer(), block_layer(DType.GGML_Q8_0)):
        x[0, 3] = 3000
        assert_native_agrees(model, [x * np.float32(scale)], ["host"])


def test_a_token_that_is_not_finite_spoils_only_itself():
    for model, (x,) in (coded_layer(), block_layer(DType.GGML_Q4_0)):
        x[0, 5], x[1, 70] = np.inf, np.nan
        (result,) = assert_native_agrees(model, [x], ["host", "portable"])
        assert np.isnan(result[:2]).all()
        assert np.isfinite(result[2:]).all()


@pytest.mark.parametrize("target", ["portable", "cortex-m4", "cortex-m55"])
def test_they_export(target):
    cases = [*map(block_layer, BLOCK_TYPES), coded_layer(), cached()]
    assert_exports_agree(cases, target, level="-O0")


def test_exported_attention_is_one_step_with_no_transposes():
    sketch = Sketch(dtype=F32)
    model = sketch.model(encoder_attention(sketch, 2, 9, 3, 8, dynamic=True))
    assert steps_of(model) == ["FUSED_ATTENTION"]


def test_a_cache_is_never_copied():
    room = 4000
    temporaries = compiled(cached(room).model).manifest.temporaries
    assert max(size_hint(temporary.size) for temporary in temporaries) < 2 * room * 8 * 4


def test_scores_that_are_an_output_too_are_still_computed():
    sketch = Sketch(dtype=F32)
    scores = sketch.add("BATCH_MATMUL", sketch.operand([3, 4]), sketch.operand([4, 5]))
    mixed = sketch.add("BATCH_MATMUL", sketch.add("SOFTMAX", scores), sketch.operand([5, 2]))
    assert_native_agrees(*sketch.case(mixed, scores), ["host"])


def test_a_query_that_sees_no_key_gives_nan():
    model, inputs = cached()
    inputs[-1][:2] = [[-1], [10**9]]
    (result,) = assert_native_agrees(model, inputs, ["host"])
    assert np.isnan(result[:, :, 0]).all()
    assert np.isfinite(result[:, :, 1:]).all()


@pytest.mark.parametrize("returned", [False, True])
def test_a_value_that_was_read_outlasts_a_later_update(returned):
    sketch = Sketch(dtype=F32)
    first, second = (
        updated_cache(sketch, "cache", (6,), sketch.operand([2]), np.int32([start]))
        for start in (1, 2)
    )
    outputs = [first, second] if returned else [sketch.add("SUB", first, second)]
    assert np.any(assert_native_agrees(*sketch.case(*outputs), ["host"])[0])


def test_two_variables_can_swap():
    sketch = Sketch(dtype=F32)
    updated_cache(sketch, "a", (3,), sketch.operand([1]), np.int32([0]))
    handles = [
        sketch.add_all("VAR_HANDLE", [], [Tensor(n, DType.RESOURCE, ())], shared_name=n)[0]
        for n in "ab"
    ]
    values = [sketch.add_all("READ_VARIABLE", [h], [Tensor("", F32, (3,))])[0] for h in handles]
    for handle, value in zip(handles, values[::-1], strict=True):
        sketch.add_all("ASSIGN_VARIABLE", [handle, value], [])
    assert_native_agrees(*sketch.case(sketch.add("SUB", *values)), ["host"])


def test_a_llama_is_one_program_whose_new_lengths_are_checked_in_brief(tmp_path, monkeypatch):
    llama = tiny_llama(tmp_path)
    model = llama.model()
    assert steps_of(model).count("FUSED_ATTENTION") == steps_of(model).count("UPDATE_VARIABLE") / 2
    assert "BATCH_MATMUL" not in steps_of(model)
    monkeypatch.setattr(LazyGraph, "check_shapes", lambda *_: pytest.fail("checked every node"))
    session = Session(model)
    for count in (7, 23):
        inputs = inputs_for(list(range(count)))
        assert_agree(session.run(*inputs), interpret(model, inputs))


def test_a_new_length_that_one_node_cannot_take_is_refused():
    sketch = Sketch(dtype=F32)
    update = sketch.input(F32, [Symbol("count").dim])
    session = Session(sketch.model(updated_cache(sketch, "cache", (6,), update, np.int32([0]))))
    assert session.run(np.ones(5, np.float32))[0].tolist() == [1, 1, 1, 1, 1, 0]
    with pytest.raises(InputError, match="does not fit"):
        session.run(np.ones(7, np.float32))
