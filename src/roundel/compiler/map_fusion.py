"""Fuses groups of elementwise operators into one loop, even where a value has several uses.

Epilogue fusion follows chains in which each value is used once. A formula such as the error
function's is a DAG, which that leaves as many passes over memory.
"""

from collections.abc import Sequence

from roundel.ir import Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import Operator

#: Expressions are trees, in which a shared value counts for each use. This bounds compile time.
_MAX_TREE_SIZE = 160
#: They are also walked by recursion, which this keeps shallow.
_MAX_OPERATORS = 24


def merge_maps(maps: Sequence[list[Operator]], use_def: UseDef) -> None:
    """Moves the operators of each map into the later one that alone reads its result.

    The maps are in execution order. Those that were moved are left empty.
    """
    map_of = {op.node: operators for operators in maps for op in operators}
    for operators in reversed(maps):
        result = operators[-1].output
        readers = [map_of.get(node) for node in use_def.consumers(result)]
        if use_def.is_output(result) or not readers or (later := readers[0]) is None:
            continue
        is_sole_reader = all(reader is later for reader in readers)
        if not is_sole_reader or later[-1].output.shape != result.shape:
            continue
        merged = [*operators, *later]
        if len(merged) <= _MAX_OPERATORS and _tree_size(merged) <= _MAX_TREE_SIZE:
            map_of.update((op.node, later) for op in operators)
            later[:0] = operators
            operators.clear()


def _tree_size(operators: Sequence[Operator]) -> int:
    sizes: dict[Tensor, int] = {}
    for op in operators:
        sizes[op.output] = 1 + sum(sizes.get(tensor, 0) for tensor in op.node.operands)
    return sizes[operators[-1].output]
