"""Tensors that are matched across rewrites agree, and those with a moved factor are not matched."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel
from roundel.errors import ModelError
from roundel.evaluation.rewrite_record import EQUALIZATION, REWRITES, RewriteRecord
from roundel.evaluation.subgraphs import activations
from roundel.evaluation.tensor_matching import match_tensors, permuted
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import Model
from tests.support.engines import interpret
from tests.support.models.rewrite_patterns import attention_scores, tangle
from tests.support.sketch import F32, Sketch


def values_of(model, inputs):
    inner = tuple(activations(model.main))
    probed = Model((replace(model.main, outputs=inner),))
    return dict(zip(inner, interpret(probed, inputs), strict=True))


def checked_matches(first, second, inputs, noise=0.0):
    """Matches under noise like that of quantization, and checks each match without the noise."""
    a, b = values_of(first, inputs), values_of(second, inputs)
    rng = np.random.default_rng(0)
    noisy = {t: v + noise * v.std() * rng.normal(size=v.shape) for t, v in b.items()}
    names = RewriteRecord.of(first).intermediates | RewriteRecord.of(second).intermediates
    ports = zip(*((*m.main.inputs, *m.main.outputs) for m in (first, second)), strict=True)
    intermediates = {tensor for tensor in (*a, *b) if tensor.name in names}
    matches = match_tensors((first.main, second.main), (a, noisy), ports, intermediates)
    for tensor, (other, order) in matches.items():
        np.testing.assert_allclose(
            permuted(a[other], order).reshape(-1),
            b[tensor].reshape(-1),
            atol=1e-3 * max(np.abs(b[tensor]).max(), 1),
            err_msg=f"{tensor.name} was matched with {other.name}",
        )
    return {tensor.name: match.tensor.name for tensor, match in matches.items()}


@settings(max_examples=8 * settings().max_examples)
@given(st.integers(0, 2**32))
def test_whatever_is_matched_with_an_optimized_model_agrees(seed):
    model, inputs = tangle(seed)
    checked_matches(model, optimize(model).model, inputs)


@pytest.mark.parametrize("scale_operands", [True, False])
def test_a_tensor_that_took_over_a_factor_is_never_guessed(scale_operands):
    model, inputs = attention_scores(scale_operands)
    result = optimize(model).model
    moved = RewriteRecord.of(result).intermediates
    assert moved
    matches = checked_matches(model, result, inputs, noise=0.1)
    assert matches["scores"] == "scores"
    assert moved.isdisjoint(matches)
    assert moved.isdisjoint(checked_matches(result, model, inputs, noise=0.1).values())


@pytest.mark.parametrize("scale_operands", [True, False])
def test_a_moved_factor_is_carried_through_quantizing_and_saving(scale_operands, tmp_path):
    model, inputs = attention_scores(scale_operands)
    optimized = optimize(model).model
    rescaled = RewriteRecord.of(optimized).rescaled
    assert [factor for _, factor in rescaled.values()] == [pytest.approx(0.9)]
    roundel.quantize(roundel.Model(model), [inputs], to="int8").save(tmp_path / "int8.tflite")
    for other, most in ((roundel.Model(optimized), 1e-5), (tmp_path / "int8.tflite", 0.05)):
        layers = roundel.diff(roundel.Model(model), other, [inputs]).layers
        (moved,) = (layer for layer in layers if layer.name in rescaled)
        assert moved.first_name == rescaled[moved.name][0]
        assert moved.error < most


@given(st.integers(0, 2**32))
def test_a_recorded_factor_is_true(seed):
    model, inputs = tangle(seed)
    result = optimize(model).model
    before, after = ({t.name: v for t, v in values_of(m, inputs).items()} for m in (model, result))
    for name, (source, factor) in RewriteRecord.of(result).rescaled.items():
        if source in before:
            expected, found = (np.sort(v, None) for v in (before[source] * factor, after[name]))
            np.testing.assert_allclose(found, expected, atol=1e-3 * max(np.abs(found).max(), 1))


def test_a_scale_that_no_record_tells_of_has_no_match():
    def built(factors):
        s = Sketch(dtype=F32)
        x = s.add("TANH", s.operand([4, 16]), name="inner")
        x = s.add("MUL", x, factors, name=f"times {factors[0]}")
        x = s.add("RESHAPE", x, np.int32([2, 2, 16]), name=f"reshaped {factors[0]}")
        weights = np.eye(16, dtype=np.float32) / factors
        return s.case(s.add("FULLY_CONNECTED", x, weights, None))

    (first, inputs), (second, _) = (built(np.linspace(n, 1, 16, dtype="f")) for n in (0.7, 0.9))
    assert len(checked_matches(first, second, inputs, noise=0.1)) == 3


def test_the_record_is_versioned_and_takes_in_the_unversioned_one():
    model, _ = attention_scores(scale_operands=False)
    result = optimize(replace(model, metadata=((EQUALIZATION, b'{"version":[4,8]}'),))).model
    assert [key for key, _ in result.metadata] == [REWRITES]
    assert RewriteRecord.of(result).factors["version"].tolist() == [2, 4]
    for entry, problem in ((b'{"version":2}', "later version"), (b"{}", "damaged")):
        with pytest.raises(ModelError, match=problem):
            RewriteRecord.of(replace(model, metadata=((REWRITES, entry),)))
