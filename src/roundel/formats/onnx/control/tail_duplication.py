"""Converts an If whose branches differ in rank, by tail duplication.

A converter needs the rank of its inputs. So the nodes after the If are converted once in each
branch, up to the point where the values that are still needed agree in rank again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from roundel.formats.onnx.control.carrying import conditional
from roundel.formats.onnx.control.sequences import Item
from roundel.formats.onnx.control.subgraphs import RanksDifferError
from roundel.formats.onnx.messages import protos
from roundel.formats.onnx.values import builder_of
from roundel.ir import Node
from roundel.ir.dims import is_static
from roundel.ops.core.value import Value

#: The numbers of following nodes that are tried. Each further If among them doubles the work.
_TAIL_LENGTHS = (1, 2, 4, 8, 16, 32, 64)

#: Converts that many nodes for a value of the condition, and returns what the names stand for.
ConvertArm: TypeAlias = Callable[[bool, int, Sequence[str]], Sequence[Item]]


def duplicate_tail(
    condition: Value,
    nodes: Sequence[protos.NodeProto],
    outputs: Collection[str],
    convert_arm: ConvertArm,
    *,
    ends_model: bool,
) -> tuple[int, dict[str, Item]]:
    """Converts the If that `nodes` start with, and as many of the others as it takes.

    Returns the number of converted nodes, and what they write that the rest or `outputs` need.
    Only the outputs of the whole model may still differ in rank.
    """
    subgraphs = builder_of(condition).subgraphs
    earlier = len(subgraphs)
    for count in sorted({min(1 + length, len(nodes)) for length in _TAIL_LENGTHS}):
        needed = {*outputs, *_names_read(nodes[count:])}
        names = [name for node in nodes[:count] for name in node.output if name and name in needed]
        then, otherwise = (partial(convert_arm, truth, count, names) for truth in (True, False))
        any_ranks = ends_model and count == len(nodes)
        try:
            items = conditional(condition, then, otherwise, any_ranks=any_ranks)
            return count, dict(zip(names, items, strict=True))
        except RanksDifferError:
            del subgraphs[earlier:]
    raise RanksDifferError


def fixes_dynamic_axis(nodes: Iterable[Node]) -> bool:
    """Whether a dense layer reads a dynamic axis, which was then meant to be squeezed away."""
    return any(
        node.op == "FULLY_CONNECTED" and not is_static(node.operands[0].shape[-1:])
        for node in nodes
    )


def _names_read(nodes: Iterable[protos.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _names_read(attribute.g.node)
                yield from (port.name for port in attribute.g.output)
