"""Checks each operator's VJP against finite differences, and its vmap rule against single runs."""

import numpy as np
import pytest
from hypothesis import given, settings

from roundel import reference
from roundel.ir import Model
from roundel.ops import OPERATORS
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.linking import link
from roundel.ops.core.value import int32s
from roundel.training.unrolling import unrolled
from roundel.training.vmap import batched
from tests.support.cases.common import seeds
from tests.support.engines import HOST_TARGETS, assert_native_agrees
from tests.support.finite_differences import check_by_differences, gradient_graph
from tests.support.models.derivatives import CASES, drawn
from tests.support.sketch import F32

#: Its derivative is not that of the staircase that it computes, by design.
STRAIGHT_THROUGH = "FAKE_QUANT"


def share_of_examples(op):
    """Windows have the most ways to go wrong, and recurrent layers take the longest."""
    share = 1 if "CONV" in op or "POOL" in op else 1 / 8 if op[-3:] in ("STM", "RNN") else 3 / 16
    return settings(max_examples=int(settings.default.max_examples * share))


def test_every_derivative_has_a_case():
    differentiable = {
        name.removeprefix("CUSTOM ").strip("'")
        for name, declaration in OPERATORS.items()
        if declaration.defines("vjp") or declaration.defines("decompose")
    }
    assert differentiable == {*CASES, STRAIGHT_THROUGH}


@pytest.mark.parametrize("op", CASES)
def test_a_derivative_agrees_with_finite_differences(op):
    judged = []

    @share_of_examples(op)
    @given(seeds)
    def check(seed):
        judged.append(check_by_differences(*drawn(op, seed), np.random.default_rng(seed)))

    check()
    assert np.mean(judged) > 0.5, "too many outputs were left out as kinks"


@pytest.mark.parametrize("op", CASES)
def test_a_batch_gives_what_its_samples_give_alone(op):
    @settings(max_examples=settings.default.max_examples // 8)
    @given(seeds)
    def check(seed):
        (graph, values), rng = drawn(op, seed), np.random.default_rng(seed)
        own = {0, *np.flatnonzero(rng.random(len(values)) < 0.3)}
        own = {int(rng.integers(len(values)))} if rng.random() < 0.3 else own
        inputs = [
            tensor if n in own else reference.with_value(tensor, values[n])
            for n, tensor in enumerate(graph.inputs)
        ]
        single = unrolled(graph, inputs, graph.inputs)
        single = type(single)(tuple(inputs[n] for n in own), single.outputs, single.nodes)
        runs = [
            [
                np.asarray(values[n] * (scale if values[n].dtype == np.float32 else True))
                for n in own
            ]
            for scale in (1, 1.5, 0.75)
        ]
        joined = [
            np.concatenate(list(map(np.atleast_1d, each))) for each in zip(*runs, strict=True)
        ]
        alone = zip(*(reference.run(single, run) for run in runs), strict=True)
        for got, parts in zip(reference.run(batched(single, 3), joined), alone, strict=True):
            expected = np.concatenate(list(map(np.atleast_1d, parts)))
            np.testing.assert_allclose(got, expected, 1e-5, 1e-6, strict=True)

    check()


@pytest.mark.skipif(settings.default.derandomize, reason="hundreds of compiles; thorough runs only")
@pytest.mark.parametrize("op", CASES)
def test_a_compiled_derivative_equals_the_references(op):
    for seed in range(3):
        graph, values = drawn(op, seed)
        backward = gradient_graph(graph)
        given = [
            np.cos(np.arange(t.size), dtype="f4").reshape(t.shape)
            for t in backward.inputs[len(values) :]
        ]
        assert_native_agrees(Model((backward,)), [*values, *given], HOST_TARGETS[:1])


def gradient_of(op, x, *operands, **options):
    builder = GraphBuilder()
    y = builder.add(op, builder.input(F32, x.shape), *operands, **options)
    graph = gradient_graph(link(builder.model(y)))
    return reference.run(graph, [x, np.ones(y.shape, np.float32)])[0]


def test_fake_quantization_passes_gradients_within_its_range():
    x = np.array([-2, -0.3, 0.01, 0.9, 2], np.float32)
    assert gradient_of(STRAIGHT_THROUGH, x, min=-1.0, max=1.0).tolist() == [0, 1, 1, 1, 0]


def test_ties_share_one_gradient():
    flat = np.ones((1, 2, 2, 1), np.float32)
    assert (gradient_of("REDUCE_MAX", flat, int32s([1, 2])) == 0.25).all()
    window = {"filter_height": 2, "filter_width": 2, "padding": 1}
    assert (gradient_of("MAX_POOL_2D", flat, **window) == 0.25).all()


def test_an_operator_that_is_spelled_as_nothing_passes_the_gradient_on():
    assert gradient_of("MIRROR_PAD", np.zeros(1, np.float32), int32s([[0, 0]])) == 1


def test_gelu_has_its_slope_at_zero():
    assert gradient_of("GELU", np.zeros(1, np.float32)) == 0.5
