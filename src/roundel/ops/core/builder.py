"""Builds a graph node by node, checking each and inferring its shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from roundel.ir import Array, Dim, DType, Graph, Model, Node, Quantization, Tensor
from roundel.ops import OPERATORS, Operator, make_node
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link


class GraphBuilder:
    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._undecided: set[Tensor] = set()

    def input(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        quantization: Quantization | None = None,
        name: str = "",
    ) -> Tensor:
        name = name or f"input{len(self._inputs)}"
        self._inputs.append(Tensor(name, dtype, tuple(shape), quantization))
        return self._inputs[-1]

    def add(
        self,
        op: str,
        *inputs: Tensor | Array | None,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        name: str = "",
        **options: Any,
    ) -> Tensor:
        """The output has the first input's type and quantization, unless others are given."""
        name = name or f"{op.lower()}{len(self._nodes)}"
        first = inputs[0]
        if dtype is None:
            assert first is not None
            first = Tensor.constant("", first) if isinstance(first, np.ndarray) else first
            dtype, quantization = first.dtype, quantization or first.quantization
        return self.add_all(op, inputs, [Tensor(name, dtype, (), quantization)], **options)[0]

    def add_all(
        self,
        op: str,
        inputs: Sequence[Tensor | Array | None],
        outputs: Sequence[Tensor],
        intermediates: Sequence[Tensor] = (),
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """Returns the outputs with their shapes inferred, or as given if that cannot be done."""
        stem = outputs[0].name if outputs else op.lower()
        operands = [
            Tensor.constant(f"{stem}_{number}", given) if isinstance(given, np.ndarray) else given
            for number, given in enumerate(inputs)
        ]
        node = make_node(op, operands, *outputs, **options)
        node = replace(node, origin=len(self._nodes), intermediates=tuple(intermediates))
        if (
            self._undecided.isdisjoint(node.operands)
            and not OPERATORS.get(op, Operator).subgraph_options
        ):
            inference = infer(link(Model((Graph((), node.outputs, (node,)),))))
            node = replace(node, outputs=inference.graph.outputs)
            self._undecided |= inference.undecided
        else:
            self._undecided.update(outputs)
        self._nodes.append(node)
        return node.outputs

    def add_unchecked(self, node: Node) -> None:
        """Adds a node that cannot be checked alone, such as a variable's. Its shapes stand."""
        self._nodes.append(replace(node, origin=len(self._nodes)))

    def graph(self, *outputs: Tensor, name: str = "main") -> Graph:
        return Graph(tuple(self._inputs), outputs, tuple(self._nodes), name)

    def model(self, *outputs: Tensor, description: str = "") -> Model:
        return Model((self.graph(*outputs),), description)
