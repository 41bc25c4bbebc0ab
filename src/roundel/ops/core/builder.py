"""Builds graphs node by node, checking each node and inferring its output shapes.

Dimensions may be symbolic: where an operator needs one as an input, the builder reads it at run
time from the SHAPE of a tensor that has it. `value.Value` adds nodes with NumPy's syntax.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import count
from operator import add, mul
from typing import Any, ClassVar

import numpy as np

from roundel.errors import UnsupportedError, located
from roundel.ir import Array, Dim, DType, Graph, Model, Node, Quantization, Symbol, Tensor
from roundel.ir.dims import is_static, symbols_in, terms_of
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError
from roundel.ops.core.linking import link_node
from roundel.ops.core.node_shapes import output_shapes, shaped_outputs
from roundel.ops.core.registry import bind, declaration_of, make_node
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.core.value import Operand, Value, int32s, stack

_DIM_OPERATORS = {"//": "FLOOR_DIV", "min": "MINIMUM", "max": "MAXIMUM"}


class GraphBuilder:
    """Collects checked nodes. A subclass may override any step of `add_node`.

    Without a `prefix` it builds a model of its own, whose nodes and tensors it numbers. With one,
    it builds nodes for an existing model, which take their names from it and cite `origin`.

    A node that Roundel cannot run, or whose shapes depend on data, is kept with `undecided`
    outputs. With `require_shapes` it raises instead.
    """

    #: Whether an output that takes its first input's type takes its quantization too.
    inherits_quantization: ClassVar[bool] = True
    #: Whether `append` folds constants, and so needs to see even a reshape of one.
    folds_constants: ClassVar[bool] = False

    def __init__(self, prefix: str | None = None, *, require_shapes: bool = False) -> None:
        self.prefix = prefix
        self.origin: int | None = None
        self.nodes: list[Node] = []
        #: The tensors whose shapes are only declared, since they could not be inferred.
        self.undecided: set[Tensor] = set()
        #: For each symbol, a tensor and axis that has it as its dimension.
        self.symbol_sources: ChainMap[Symbol, tuple[Tensor, int]] = ChainMap()
        self._cache: ChainMap[object, Tensor] = ChainMap()
        self._require_shapes = require_shapes
        self._inputs: list[Tensor] = []
        self._serial = count()

    def derive_from(self, node: Node, suffix: str = "") -> None:
        """Names the nodes that follow after this one, and gives them its origin."""
        self.prefix, self.origin = node.outputs[0].name + suffix, node.origin

    def fresh_name(self, role: str) -> str:
        if self.prefix is None:
            return f"{role.lower()}{len(self.nodes)}"
        return f"{self.prefix}/{role.lower()}_{next(self._serial)}"

    def input(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        quantization: Quantization | None = None,
        name: str = "",
    ) -> Tensor:
        tensor = Tensor(name or f"input{len(self._inputs)}", dtype, tuple(shape), quantization)
        self._inputs.append(tensor)
        self.note_symbols(tensor)
        return tensor

    def graph(self, *outputs: Tensor, name: str = "main") -> Graph:
        return Graph(tuple(self._inputs), outputs, tuple(self.nodes), name)

    def model(self, *outputs: Tensor, description: str = "") -> Model:
        return Model((self.graph(*outputs),), description)

    # Adding nodes on tensors.

    def add(
        self,
        op: str,
        *inputs: Tensor | Array | None,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        name: str = "",
        shape: InferredShape | None = None,
        **options: Any,
    ) -> Tensor:
        """Adds a node with one output, by default of its first input's type and quantization.

        `shape` gives the output's dimensions where the operator's shape rule cannot.
        """
        if dtype is None:
            first = inputs[0]
            assert first is not None
            first = first if isinstance(first, Tensor) else Tensor.constant("", np.asarray(first))
            dtype = first.dtype
            if quantization is None and self.inherits_quantization:
                quantization = first.quantization
        output = Tensor(name or self.fresh_name(op), dtype, (), quantization)
        shapes = None if shape is None else [shape]
        return self.add_all(op, inputs, [output], shapes=shapes, **options)[0]

    def add_all(
        self,
        op: str,
        inputs: Sequence[Tensor | Array | None],
        outputs: Sequence[Tensor],
        intermediates: Sequence[Tensor] = (),
        *,
        shapes: Sequence[InferredShape] | None = None,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """Adds a node with any number of outputs, and returns them with their shapes."""
        stem = outputs[0].name if outputs else op.lower()
        operands: list[Tensor | None] = []
        for number, operand in enumerate(inputs):
            if isinstance(operand, np.ndarray | np.generic):
                name = f"{stem}_{number}" if self.prefix is None else self.fresh_name("constant")
                operands.append(Tensor.constant(name, np.asarray(operand)))
            else:
                operands.append(operand)
        node = make_node(op, operands, *outputs, **options)
        if intermediates:
            node = replace(node, intermediates=tuple(intermediates))
        return self.add_node(node, shapes)

    def add_node(
        self, node: Node, shapes: Sequence[InferredShape] | None = None
    ) -> tuple[Tensor, ...]:
        """Checks a node and adds it. Returns copies of its outputs with the inferred shapes."""
        return self.append(self.check(self._with_origin(node), shapes))

    def add_unchecked(self, node: Node) -> None:
        """Adds a node that cannot be checked alone, such as a variable's, with its own shapes."""
        self.nodes.append(self._with_origin(node))

    def _with_origin(self, node: Node) -> Node:
        if node.origin is not None:
            return node
        return replace(node, origin=len(self.nodes) if self.prefix is None else self.origin)

    # The steps of `add_node`.

    def check(self, node: Node, shapes: Sequence[InferredShape] | None) -> Node:
        """Calls `infer`, and decides what becomes of a node for which that fails."""
        try:
            with located(node):
                return self.infer(node, shapes)
        except (UnsupportedError, ShapeUndecidedError):
            if self._require_shapes:
                raise
        self.undecided.update(node.outputs)
        return node

    def infer(self, node: Node, known: Sequence[InferredShape] | None) -> Node:
        """Returns the node with shaped outputs. `known` fills in what the shape rule cannot."""
        has_subgraphs = declaration_of(node).subgraph_options
        if has_subgraphs or not self.undecided.isdisjoint(node.operands):
            raise ShapeUndecidedError
        try:
            shapes = output_shapes(bind(self.link(node)))
        except ShapeUndecidedError:
            if known is None:
                raise
            shapes = known
        if known is not None:
            shapes = list(map(_fill_unknown_dims, shapes, known))
        return replace(node, outputs=self.shaped_outputs(node, shapes))

    def link(self, node: Node) -> Node:
        """Returns the form of a node that its operator checks."""
        return link_node(node)

    def shaped_outputs(self, node: Node, shapes: Sequence[InferredShape]) -> tuple[Tensor, ...]:
        position = len(self.nodes) if node.origin is None else node.origin
        return shaped_outputs(node, shapes, f"node{position}", Counter())

    def append(self, node: Node) -> tuple[Tensor, ...]:
        """Records a checked node, and returns the tensors that stand for its results."""
        self.nodes.append(node)
        for tensor in node.outputs:
            self.note_symbols(tensor)
        return node.outputs

    # Adding nodes on values.

    def value(self, operand: Tensor | Operand, dtype: DType = DType.FLOAT32) -> Value:
        """Wraps a tensor, or makes a constant of an array, or of a number in `dtype`."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Tensor):
            self.note_symbols(operand)
            return Value(self, operand)
        array = operand if isinstance(operand, np.ndarray) else np.asarray(operand, dtype.numpy)
        return Value(self, Tensor.constant(self.fresh_name("constant"), array))

    def values(self, tensors: Iterable[Tensor | None]) -> list[Value | None]:
        return [self.value(tensor) if tensor else None for tensor in tensors]

    def apply(self, op: str, *operands: Operand | None, **options: Any) -> Value:
        """Like `add`, for values. A plain number takes the type of the first value."""
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), DType.FLOAT32)
        inputs = [None if x is None else self.value(x, dtype).tensor for x in operands]
        return Value(self, self.add(op, *inputs, **options))

    def zeros(self, shape: Sequence[Dim]) -> Value:
        return self.value(0.0).broadcast_to(shape)

    def cached(self, key: object, build: Callable[[], Value]) -> Value:
        """Builds a value once for each key, as common subexpression elimination would."""
        if key not in self._cache:
            self._cache[key] = build().tensor
        return Value(self, self._cache[key])

    @contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """Collects the nodes of a subgraph, which may read any tensor of the graphs around it."""
        nodes, sources, cache = self.nodes, self.symbol_sources, self._cache
        self.nodes, self.symbol_sources, self._cache = [], sources.new_child(), cache.new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self.symbol_sources, self._cache = nodes, sources, cache

    # Symbolic dimensions as run-time values.

    def note_symbols(self, tensor: Tensor) -> None:
        """Remembers the tensor as a place to read its symbolic dimensions from."""
        if is_static(tensor.shape) or tensor in self.undecided:
            return
        for axis, dim in enumerate(tensor.shape):
            for symbol in symbols_in([dim]):
                if symbol.dim == dim:
                    self.symbol_sources.setdefault(symbol, (tensor, axis))

    def can_measure(self, dim: Dim) -> bool:
        return all(
            symbol in self.symbol_sources
            or (symbol.definition is not None and all(map(self.can_measure, symbol.definition[1:])))
            for symbol in symbols_in([dim])
        )

    def dim_value(self, dim: Dim) -> Value:
        """Returns a dimension as an int32 scalar."""

        def measure(symbol: Symbol) -> Value:
            if symbol.definition and symbol not in self.symbol_sources:
                operation, *operands = symbol.definition
                return self.apply(_DIM_OPERATORS[operation], *map(self.dim_value, operands))
            tensor, axis = self.symbol_sources[symbol]
            shape = self.cached(tensor, Value(self, tensor).runtime_shape)
            return shape.apply("GATHER", int32s(axis))

        def term(symbols: Sequence[Symbol], factor: int) -> Value:
            sizes = [self.cached(symbol, partial(measure, symbol)) for symbol in symbols]
            return reduce(mul, sizes) * factor if sizes else self.value(int32s(factor))

        if not self.can_measure(dim):
            raise UnsupportedError("with a dimension that is decided inside a subgraph")
        return self.cached(dim, lambda: reduce(add, (term(*part) for part in terms_of(dim))))

    def shape_value(self, dims: Sequence[Dim]) -> Value:
        """Returns dimensions as an int32 vector, which is a constant if they are static."""
        if is_static(dims):
            return self.value(int32s(dims))
        return self.cached(tuple(dims), lambda: stack([self.dim_value(dim) for dim in dims], 0))

    def reshape_operand(self, dims: Sequence[Dim]) -> Value:
        """Returns RESHAPE's second input. A single symbolic dimension is written as -1."""
        written = with_minus_ones(dims)
        return self.shape_value(written if written.count(-1) == 1 and 0 not in dims else dims)


def _fill_unknown_dims(inferred: InferredShape, known: InferredShape) -> InferredShape:
    return [other if dim is None else dim for dim, other in zip(inferred, known, strict=True)]
