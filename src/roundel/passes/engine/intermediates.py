"""Tracks which tensors of a rewritten graph hold values that the original need not have.

A replacement equals the tensor that it replaces, and so does whatever a reshape or a transpose
links to it. Any other tensor that a rule adds is an intermediate, such as the operand of a product
that has taken over a factor from the other operand.
"""

from collections.abc import Collection, Mapping, Sequence

from roundel.ir import Node, Tensor
from roundel.ops.core.registry import declaration_of
from roundel.ops.tensor.reshape import Reshaping, Transpose


def only_rearranges(node: Node) -> bool:
    return issubclass(declaration_of(node), Reshaping | Transpose)


def new_intermediates(
    added: Sequence[Node], replacements: Mapping[Tensor, Tensor], earlier: Collection[str]
) -> set[str]:
    """Returns the names of one rewrite's intermediates, given those of the rewrites before it."""
    found = {tensor for node in added for tensor in node.outputs}
    found -= {new for old, new in replacements.items() if old.name not in earlier}
    links = [(node.operands[0], node.outputs[0]) for node in added if only_rearranges(node)]
    for source, result in reversed(links):
        if result not in found:
            found.discard(source)
    for source, result in links:
        if source not in found and source.name not in earlier:
            found.discard(result)
    return {tensor.name for tensor in found}
