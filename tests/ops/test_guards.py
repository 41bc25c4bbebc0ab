"""Every operator's guards on symbolic sizes say what its checks say of numbers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.errors import InputError, ModelError
from roundel.ir import Model, Symbol
from roundel.ir.dims import evaluate, free_symbols
from roundel.ir.guards import ShapeEnv
from roundel.ops.core.linking import link
from roundel.passes.simplify import simplify, simplify_with_guards
from roundel.runtime.session import Session
from tests.support.cases import FAMILIES
from tests.support.engines import assert_agree

#: Shape rules do not depend on the type, so one of each family's types will do.
SOME_FAMILIES = sorted({name.split("-")[0]: name for name in reversed(FAMILIES)}.values())


def symbolic_forms(inputs):
    """Yields a symbol and shapes that have it on one axis, or on every axis of one size."""
    shapes = [array.shape for array in inputs]
    places = [(n, axis) for n, shape in enumerate(shapes) for axis in range(len(shape))]
    by_size = ([(m, b) for m, b in places if shapes[m][b] == shapes[n][a]] for n, a in places)
    for group in dict.fromkeys(map(tuple, [*by_size, *([place] for place in places)])):
        symbol = Symbol("n", shapes[group[0][0]][group[0][1]])
        yield (
            symbol,
            [
                tuple(symbol.dim if (n, axis) in group else size for axis, size in enumerate(shape))
                for n, shape in enumerate(shapes)
            ],
        )


def sizes_for(symbol):
    return sorted({0, 1, 2, symbol.hint, symbol.hint + 1, 2 * symbol.hint})


def at(shapes, symbol, size):
    return [tuple(evaluate(dim, {symbol: size}) for dim in shape) for shape in shapes]


def assert_guards_agree(graph, symbol, shapes):
    env = ShapeEnv([symbol])
    with env.active():
        guarded = simplify_with_guards(graph, shapes, env)
    guards, outputs = guarded.graph.guards, [tensor.shape for tensor in guarded.graph.outputs]
    named = free_symbols(
        dim for dims in (*outputs, *(guard.operands for guard in guards)) for dim in dims
    )
    if not guarded.is_complete or named - {symbol}:
        return
    for size in sizes_for(symbol):
        broken = [guard for guard in guards if not guard.holds({symbol: size})]
        if any(guard.is_assumption for guard in broken):
            continue
        try:
            plain = simplify(graph, at(shapes, symbol, size))
        except (ModelError, InputError):
            plain = None
        if plain is None or plain.unsupported:
            assert broken, f"no guard refuses {shapes} with n = {size}"
            continue
        assert not broken, f"{broken[0]} refuses {shapes} with n = {size}"
        if plain.is_complete:
            assert at(outputs, symbol, size) == [t.shape for t in plain.graph.outputs], shapes


def assert_one_session_agrees(model, inputs, symbol, shapes):
    graph = model.main
    renamed = {t: replace(t, shape=s) for t, s in zip(graph.inputs, shapes, strict=True)}
    model = Model((graph.rewired(renamed), *model.graphs[1:]))
    native, interpreter = Session(model), Session(model, engine="reference")
    for size in sizes_for(symbol):
        arrays = list(map(np.resize, inputs, at(shapes, symbol, size)))
        try:
            expected = interpreter.run(*arrays)
        except InputError:
            with pytest.raises(InputError):
                native.run(*arrays)
        else:
            assert_agree(native.run(*arrays), expected, f"{shapes} with n = {size},")


@pytest.mark.parametrize("family", SOME_FAMILIES)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_guards_hold_exactly_where_inference_passes(family, data):
    model, inputs = data.draw(FAMILIES[family])
    graph = link(model)
    for symbol, shapes in symbolic_forms(inputs):
        assert_guards_agree(graph, symbol, shapes)


@pytest.mark.parametrize("family", SOME_FAMILIES)
@settings(max_examples=settings().max_examples // 8)
@given(data=st.data())
def test_one_session_agrees_with_the_reference_at_each_size(family, data):
    model, inputs = data.draw(FAMILIES[family])
    if forms := list(symbolic_forms(inputs)):
        assert_one_session_agrees(model, inputs, *data.draw(st.sampled_from(forms)))
