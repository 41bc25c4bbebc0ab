"""Checks the dataflow pattern matcher on graphs of a few nodes."""

import numpy as np
import pytest

from roundel.ir import DType, Graph, Tensor
from roundel.ops import make_node
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import Add, Mul
from roundel.ops.math.unary import Abs, Exp
from roundel.passes.engine.editor import Editor
from roundel.passes.engine.matcher import Const, Op, Var, find_matches, match
from roundel.passes.engine.rewrite_builder import DeclinedError

X, Y, SUM, PRODUCT = (Tensor(name, DType.FLOAT32, (2,)) for name in ("x", "y", "sum", "product"))
THREE = Tensor.constant("three", np.array(3, np.float32))


def shifted_times(factor, *, outputs=(), **options):
    """Returns the graph of (3 + x) * factor, and its last operator."""
    nodes = (make_node("ADD", [THREE, X], SUM, **options), make_node("MUL", [SUM, factor], PRODUCT))
    editor = Editor(Graph((X, Y), (PRODUCT, *outputs), nodes))
    return editor, editor.producer(PRODUCT)


def pattern(constant=None, **traits):
    shift = Op(Add, Var("x"), constant or Const("c"), name="shift", commutative=True, **traits)
    return Op(Mul, Var("x"), Op(Exp) | shift | Op(Abs), commutative=True)


def test_a_match_backtracks_over_orders_and_alternatives_and_captures_names():
    graph, root = shifted_times(X)
    found = match(graph, pattern(), root)
    assert (found["x"], found["c"], found.op("shift", Add).output) == (X, THREE, SUM)
    assert "x" in match(graph, pattern(Const(value=3)), root)
    assert not list(find_matches(graph, pattern(Const(value=2)), root))


@pytest.mark.parametrize(
    ("factor", "options", "reason"),
    [
        (Y, {}, "not 'y'"),
        (X, {"outputs": [SUM]}, "something else needs 'sum'"),
        (X, {"fused_activation_function": Activation.RELU}, "an activation comes between"),
    ],
)
def test_a_miss_declines_with_the_reason_of_the_furthest_attempt(factor, options, reason):
    graph, root = shifted_times(factor, **options)
    with pytest.raises(DeclinedError, match=reason):
        match(graph, pattern(), root)


def test_other_uses_are_allowed_where_shared_or_where_nothing_is_rewritten():
    graph, root = shifted_times(X, outputs=[SUM])
    assert match(graph, pattern(shared=True), root)["shift"] is SUM
    assert len(list(find_matches(graph, pattern(), root, for_rewrite=False))) == 1
