"""Builds the nodes of one rewrite, which stay pending until the editor commits them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from roundel.errors import RoundelError, UnsupportedError, located
from roundel.ir import Graph, Node, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError

_MAX_PREFIX = 200


class DeclinedError(Exception):
    """Says why a rule does not apply."""


class RewriteBuilder(GraphBuilder):
    """Gives names that the graph does not have yet, and declines a node that fails its checks."""

    def __init__(self, graph: Graph, undecided: Iterable[Tensor]) -> None:
        super().__init__("")
        self.undecided.update(undecided)
        #: The pending node that computes each new tensor.
        self.producers: dict[Tensor, Node] = {}
        self._strict = graph.strict
        self._names = {tensor.name for tensor in graph.tensors}

    def begin(self, root: Node) -> None:
        """Discards the pending nodes. New ones take their name and origin from `root`."""
        self.prefix = root.outputs[0].name[:_MAX_PREFIX] if root.outputs else ""
        self.origin = root.origin
        self.nodes.clear()
        self.producers.clear()
        self.symbol_sources.clear()
        self._cache.clear()

    def fresh_name(self, role: str) -> str:
        name = f"{self.prefix}/{role.lower()}"
        if name in self._names:
            name = super().fresh_name(role)
        self._names.add(name)
        return name

    def check(self, node: Node, shapes: Sequence[InferredShape] | None) -> Node:
        if self._strict:
            node = replace(node, strict=True)
        try:
            with located(node):
                return self.infer(node, shapes)
        except ShapeUndecidedError:
            self.undecided.update(node.outputs)
            return node
        except UnsupportedError:
            raise DeclinedError(f"Roundel has no such {node.kind}") from None
        except RoundelError as error:
            raise DeclinedError(f"the result would be wrong: {error}") from None

    def link(self, node: Node) -> Node:
        """Leaves the node as it is, since the graph may not be linked after the rewrite."""
        return node

    def append(self, node: Node) -> tuple[Tensor, ...]:
        self.producers.update(dict.fromkeys(node.outputs, node))
        return super().append(node)
