"""Collects nodes, inferring shapes and folding constants as they come."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from roundel import reference
from roundel.errors import UnsupportedError
from roundel.formats.onnx.lengths import Lengths
from roundel.ir import Dim, DType, Graph, Node, Quantization, Symbol, Tensor
from roundel.ir.dims import size_hint, symbols_in
from roundel.ops import bind, make_node
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError
from roundel.ops.core.node_shapes import output_shapes

#: A constant may grow to this many elements by folding. Beyond, computing it takes less room.
_SMALL_CONSTANT = 1 << 16


class Builder:
    """Every tensor has a known rank. A length that is not known gets a symbol of its own."""

    def __init__(self, file_size: int, unrolled: Collection[str] = ()) -> None:
        self._file_size = file_size
        #: The recurrent operators that become their steps one after another, and not a WHILE.
        self.unrolled = unrolled
        #: Begins the names of new tensors.
        self.stem = ""
        self.nodes: list[Node] = []
        self.subgraphs: list[Graph] = []
        self.lengths = Lengths()
        #: The node that made each tensor, even if it was folded away.
        self.producers: dict[Tensor, Node] = {}
        #: What a tensor means, where that is one operator that the IR has to spell out.
        self.meanings: dict[Tensor, Node] = {}
        #: The names that the file has for tensors.
        self.names: dict[Tensor, str] = {}
        #: The tensor and axis whose length each symbol is.
        self.sources: ChainMap[Symbol, tuple[Tensor, int]] = ChainMap()
        #: Tensors that are made once for all who need them.
        self.shared: ChainMap[object, Tensor] = ChainMap()
        self._serial = count()

    def name(self, role: str) -> str:
        return f"{self.stem}/{role.lower()}_{next(self._serial)}"

    def tensor(
        self,
        name: str,
        dtype: DType,
        shape: InferredShape,
        quantization: Quantization | None = None,
    ) -> Tensor:
        dims = [Symbol(self.name("length")).dim if dim is None else dim for dim in shape]
        tensor = Tensor(name, dtype, tuple(dims), quantization)
        tensor.check_limits()
        for axis, dim in enumerate(dims):
            for symbol in symbols_in([dim]):
                if symbol.dim == dim:
                    self.sources.setdefault(symbol, (tensor, axis))
        return tensor

    def can_measure(self, dim: Dim) -> bool:
        return all(symbol in self.sources for symbol in symbols_in([dim]))

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        types: Sequence[tuple[DType, Quantization | None]],
        shapes: Sequence[InferredShape] | None = None,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """`shapes` says what is known of the outputs where the operator's own rule cannot."""
        blanks = [Tensor(self.name(op), dtype, (), scales) for dtype, scales in types]
        node = make_node(op, inputs, *blanks, **options)
        try:
            operator = bind(node)
            if operator.unknown_shape_inputs:
                raise ShapeUndecidedError
            shapes = _merged(output_shapes(operator), shapes)
        except ShapeUndecidedError:
            if shapes is None:
                raise UnsupportedError("with these lengths dynamic") from None
            operator = bind(node, shapes_known=False)
        except UnsupportedError as lack:
            raise UnsupportedError(f"as {op} {lack.problem}") from None
        outputs = operator.outputs = tuple(
            self.tensor(blank.name, blank.dtype, shape, blank.quantization)
            for blank, shape in zip(blanks, shapes, strict=True)
        )
        node = replace(node, outputs=outputs)
        if _is_worth_folding(node, self._file_size):
            outputs = tuple(map(reference.with_value, outputs, reference.evaluate(node)))
        elif (value := self.lengths.follow(operator)) is not None:
            outputs = (reference.with_value(outputs[0], value),)
        else:
            self.nodes.append(node)
        self.producers.update(dict.fromkeys(outputs, node))
        return outputs

    @contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """Collects the nodes of a subgraph. They may read any tensor of the graphs around it."""
        outer = self.nodes, self.sources, self.shared
        self.nodes, self.sources, self.shared = [], outer[1].new_child(), outer[2].new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self.sources, self.shared = outer


def _merged(
    inferred: Sequence[InferredShape], known: Sequence[InferredShape] | None
) -> Sequence[InferredShape]:
    return [
        [told if dim is None else dim for dim, told in zip(shape, other, strict=True)]
        for shape, other in zip(inferred, known or inferred, strict=True)
    ]


def _is_worth_folding(node: Node, file_size: int) -> bool:
    if any(tensor.data is None for tensor in node.operands):
        return False
    before, after = (sum(size_hint(t.size) for t in side) for side in (node.operands, node.outputs))
    # Joining a constant to itself again and again would otherwise double it each time.
    return after <= max(min(before, file_size), _SMALL_CONSTANT)
