"""Declares legalization rules, which are tried only on nodes that a runtime lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from roundel.formats.runtimes import Runtime
from roundel.ir import Node, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor
from roundel.passes.engine.registry import Replacement

_Function: TypeAlias = Callable[[Any, Editor, Runtime], Replacement]


class Legalization(NamedTuple):
    #: The operators that it rewrites. None stands for all.
    operators: frozenset[str] | None
    function: _Function
    #: Whether it is right even where shapes are not known.
    any_shape: bool
    #: Whether the result has the same bits. Only such a rule serves tflite-micro.
    exact: bool
    #: Whether the result is slower in LiteRT. It then serves tflite-micro only if that can run the
    #: whole model afterwards.
    slow: bool


LEGALIZATIONS: list[Legalization] = []


def legalizes(
    operators: str = "", *, any_shape: bool = True, exact: bool = True, slow: bool = False
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        names = frozenset(operators.split()) or None
        LEGALIZATIONS.append(Legalization(names, function, any_shape, exact, slow))
        return function

    return register


def retyped(
    g: Editor,
    op: Operator,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    **options: Any,
) -> tuple[Tensor, ...]:
    """Adds a copy of a node with other inputs, whose outputs have the types of `outputs`."""
    record = op.node.options
    if record and options:
        record = record.updated(options)
    fresh = tuple(replace(tensor, name=g.fresh_name(op.node.op.lower())) for tensor in outputs)
    return g.add_node(Node(op.node.op, tuple(inputs), fresh, record, extras=op.node.extras))
