"""Infers shapes for the compiler, so that every size is an expression and every check a guard.

Plain inference gives up on a shape that depends on data. Here such a size becomes a symbol, which a
node *binds* when it runs: an element of a computed shape tensor, the length of WHERE's result, or
a size that differs between the branches of an IF or the iterations of a WHILE. Arithmetic on
dimensions leaves the graph, and its results become tensors with a `symbolic_value`.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from roundel.errors import ModelError, located
from roundel.ir import Array, Dim, DType, Graph, Node, Shape, Symbol, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ir.dims import free_symbols, is_static, replaced, size_hint, substitute
from roundel.ir.graph import Binding
from roundel.ir.guards import Guard, ShapeEnv, must_be_at_most
from roundel.ir.tensor import MAX_RANK
from roundel.ops import Operator, bind, make_node
from roundel.ops.control.control_flow import CallGraph, ControlFlow, If, While, expect_one_condition
from roundel.ops.control.dimensions import ReadDims
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import INDEX_TYPES, known_dims
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.inference import Fold, Inference, Inferrer, Obstacles
from roundel.ops.core.node_shapes import fresh_symbol_prefix, output_shapes, shaped_outputs
from roundel.ops.core.shape_values import is_shape_like, symbolic_tensor

#: The hint of a size that nothing but the data tells.
_TYPICAL_SIZE = 64
#: Each round replaces a symbol at least, and real models need two or three.
_MAX_ROUNDS = 16


def infer_with_guards(
    graph: Graph, input_shapes: Sequence[Shape], fold: Fold, env: ShapeEnv
) -> Inference:
    """Infers shapes again and again, until the guards' equations simplify them no further."""
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        shapes = [tuple(substitute(d, env.replacements) for d in shape) for shape in input_shapes]
        inference, _ = _GuardedInferrer(fold, "", {}, env).run_in_scope(graph, shapes)
        if not rounds_left or not env.solve():
            break
    return inference


def _never_taken(other: Graph) -> Graph:
    """Returns a stand-in for a branch that does not suit its arguments, given the other branch.

    It breaks an assumption, so a run that does take it starts again and reports the branch's error.
    """
    outputs = (
        Tensor.constant(t.name, np.zeros([0] * t.rank, t.dtype.numpy)) for t in other.outputs
    )
    never = Guard("==", (0, 1), is_assumption=True)
    return Graph(other.inputs, tuple(outputs), (), guards=(never,))


class _GuardedInferrer(Inferrer):
    def __init__(
        self, fold: Fold | None, caller: str, obstacles: dict[Graph, Obstacles], env: ShapeEnv
    ):
        super().__init__(fold, caller, obstacles)
        self.env = env
        #: The symbolic tensor for each one whose unknown elements have been read.
        self._read: dict[Tensor, Tensor] = {}

    def run_in_scope(
        self, graph: Graph, shapes: Sequence[Shape], elements: Sequence[Array | None] = ()
    ) -> tuple[Inference, set[Symbol]]:
        """Returns the graph with its guards, and the symbols that it binds.

        `elements` has what the caller knows of each input's value.
        """
        with self.env.scope(self.caller) as scope:
            for tensor, shape in zip(graph.inputs, shapes, strict=True):
                self.inferred[tensor] = replace(tensor, shape=shape)
                self.env.place = ""
                # An output shape hint has an axis more than the largest tensor.
                if not is_static(shape) and len(shape) <= MAX_RANK:
                    self.inferred[tensor].check_limits()
            for tensor, known in zip(graph.inputs, elements, strict=False):
                if known is not None:
                    self.shape_values.assign(self.inferred[tensor], known)
            inference = self.run(graph, None)
        guarded = replace(remove_dead_nodes(inference.graph), guards=tuple(scope.guards.values()))
        return replace(inference, graph=guarded), scope.symbols

    def fold_outputs(
        self, operator: Operator, outputs: Sequence[Tensor]
    ) -> Sequence[Tensor] | None:
        if (constants := super().fold_outputs(operator, outputs)) is not None:
            return constants
        if not outputs or not all(t.dtype in INDEX_TYPES and is_shape_like(t) for t in outputs):
            return None
        elements = [self.shape_values.elements(tensor) for tensor in outputs]
        if any(None in known.flat for known in elements):
            return None
        return list(map(symbolic_tensor, outputs, elements))

    def add(self, node: Node, position: int) -> None:
        self.env.place = str(node)
        if node.output_shape_hints or not self.undecided.isdisjoint(node.operands):
            super().add(node, position)
            return
        operator, prefix = bind(node), f"{self.caller}node{position}"
        if isinstance(operator, ControlFlow):
            self._add_control_flow(
                operator, fresh_symbol_prefix(node, prefix, self.symbol_prefixes)
            )
        elif operator.sized_by_data and not all(tensor.is_constant for tensor in node.operands):
            self._add_sized_by_data(
                operator, fresh_symbol_prefix(node, prefix, self.symbol_prefixes)
            )
        elif operator.unknown_shape_inputs and operator.has_computed_shape:
            self._add_with_computed_shape(operator, position)
        else:
            shape_inputs = dict.fromkeys(operator.unknown_shape_inputs)
            symbolic = {tensor: self._as_symbolic(tensor, node, prefix) for tensor in shape_inputs}
            super().add(node.rewired(symbolic) if symbolic else node, position)

    def _new_symbol(self, name: str, hint: int = _TYPICAL_SIZE, low: float = 0) -> Symbol:
        symbol = Symbol(name, hint, low)
        self.env.bind(symbol)
        return symbol

    def _as_symbolic(self, tensor: Tensor, user: Node, prefix: str) -> Tensor:
        """Returns the tensor with a symbolic value, and first reads what is unknown of that."""
        if tensor.symbolic_value is not None or tensor.dtype not in INDEX_TYPES:
            return tensor
        if tensor not in self._read:
            if not is_shape_like(tensor):
                raise ShapeUndecidedError
            elements = self.shape_values.elements(tensor).flatten()
            name = fresh_symbol_prefix(user, prefix, self.symbol_prefixes)
            binds = tuple(
                Binding(self._new_symbol(f"{name}_value{position}", low=-inf), 0, position)
                for position, element in enumerate(elements)
                if element is None
            )
            for symbol, _, position in binds:
                elements[position] = replaced(symbol)
            if binds:
                self._add_read(tensor, binds, user)
            self.shape_values.assign(tensor, elements)
            self._read[tensor] = symbolic_tensor(tensor, elements)
        return self._read[tensor]

    def _add_read(self, tensor: Tensor, binds: tuple[Binding, ...], user: Node) -> None:
        self.nodes.append(Node(ReadDims.name, (tensor,), (), origin=user.origin, binds=binds))

    def _add_with_computed_shape(self, operator: Operator, position: int) -> None:
        """Adds the nodes that compute the output's length, and reads that as a symbol."""
        node, builder = operator.node, GraphBuilder()
        length, others = operator.computed_shape(*map(builder.value, node.operands))
        for helper in builder.nodes:
            self.add(replace(helper.rewired(self.inferred), origin=node.origin), position)
        self.env.place = str(node)
        computed = self.inferred.get(length.tensor, length.tensor)
        (size,) = known_dims(self._as_symbolic(computed, node, f"{self.caller}node{position}"))
        hint = Tensor("", DType.BOOL, (0, size, *others))
        super().add(replace(node, output_shape_hints=(hint,)), position)

    def _add_sized_by_data(self, operator: Operator, prefix: str) -> None:
        """The kernels fill room for the largest result, from which the real one is sliced."""
        node = operator.node
        (_, *inner), *others = output_shapes(operator)
        room = (operator.capacity(), *inner)
        full, *rest = shaped_outputs(node, [room, *others], prefix, self.symbol_prefixes)
        length = Tensor("length", DType.INT64, ())
        hints = tuple(Tensor("", DType.BOOL, (0, *t.shape)) for t in (full, *rest, length))
        self.nodes.append(replace(node, outputs=(full, *rest, length), output_shape_hints=hints))
        symbol = self._new_symbol(f"{prefix}_length", max(size_hint(full.shape[0]) // 2, 2))
        self._add_read(length, (Binding(symbol, 0, 0),), node)
        # This always holds. With the guard, the slice needs no check of its own.
        must_be_at_most(replaced(symbol), full.shape[0])
        result = replace(full, shape=(replaced(symbol), *full.shape[1:]))
        begin = Tensor.constant("", np.zeros(full.rank, np.int64))
        size = symbolic_tensor(begin, np.array(result.shape, object))
        sliced = make_node("SLICE", (full, begin, size), result)
        self.nodes.append(replace(sliced, origin=node.origin, strict=node.strict))
        self.inferred.update(zip(node.outputs, (result, *rest), strict=True))

    # Control flow.

    def _add_control_flow(self, operator: ControlFlow, prefix: str) -> None:
        node = operator.node
        if isinstance(operator, If):
            condition = self._known_elements(operator.condition)
            if condition is not None and None not in condition.flat:
                taken = node.subgraphs[0 if condition.item() else 1]
                call = make_node(CallGraph.name, operator.arguments, *node.outputs)
                node = replace(call, subgraphs=(taken,), origin=node.origin, strict=node.strict)
        if isinstance(operator, While):
            subgraphs, results = self._infer_loop(operator, prefix)
        else:
            arguments = operator.arguments if isinstance(operator, If | CallGraph) else ()
            subgraphs, results = self._infer_branches(node, arguments, prefix)
        self.env.place = str(operator.node)
        binds, shapes = [], []
        for output, dims in enumerate(results):
            shape: list[Dim] = []
            for axis, dim in enumerate(dims):
                if dim is None:
                    symbol = self._new_symbol(f"{prefix}_{output}_axis{axis}")
                    binds.append(Binding(symbol, output, axis))
                    dim = symbol.dim
                shape.append(dim)
            shapes.append(shape)
        outputs = shaped_outputs(node, shapes, prefix, self.symbol_prefixes)
        self.nodes.append(replace(node, outputs=outputs, subgraphs=subgraphs, binds=tuple(binds)))
        for declared, result in zip(node.outputs, outputs, strict=True):
            self.inferred[declared] = self._in_solved_sizes(result, node)

    def _in_solved_sizes(self, output: Tensor, node: Node) -> Tensor:
        """Reshapes an output of control flow to the sizes that guards say it must have.

        The output itself keeps its symbols, as it is written before those guards are checked.
        """
        shape = tuple(substitute(dim, self.env.replacements) for dim in output.shape)
        if shape == output.shape:
            return output
        solved = replace(output, shape=shape)
        solved.check_limits()
        sizes = symbolic_tensor(Tensor("", DType.INT64, (output.rank,)), np.array(shape, object))
        reshape = make_node("RESHAPE", (output, sizes), solved)
        self.nodes.append(replace(reshape, origin=node.origin, strict=node.strict))
        return solved

    def _known_elements(self, tensor: Tensor) -> Array | None:
        return self.shape_values.elements(tensor) if is_shape_like(tensor) else None

    def _infer_subgraph(
        self, graph: Graph, name: str, shapes: Sequence[Shape], elements: Sequence[Array | None]
    ) -> tuple[Graph, set[Symbol]]:
        with located(f"subgraph {graph.name!r}"):
            inferrer = _GuardedInferrer(self.fold, name, self.subgraph_obstacles, self.env)
            inference, symbols = inferrer.run_in_scope(graph, shapes, elements)
        if not inference.is_complete:
            raise ShapeUndecidedError
        return inference.graph, symbols

    def _infer_branches(
        self, node: Node, arguments: Sequence[Tensor], prefix: str
    ) -> tuple[tuple[Graph, ...], list[list[Dim | None]]]:
        """Returns the subgraphs, and the outputs' shapes with None where a new symbol is needed."""
        shapes, elements = [t.shape for t in arguments], list(map(self._known_elements, arguments))
        valid: dict[int, Graph] = {}
        inner, errors = set(), []
        for number, graph in enumerate(node.subgraphs):
            name = f"{prefix}_{number}_"
            try:
                valid[number], symbols = self._infer_subgraph(graph, name, shapes, elements)
                inner |= symbols
            except ModelError as error:
                errors.append(error)
        if not valid:
            raise errors[0]
        example = next(iter(valid.values()))
        graphs = [valid.get(n) or _never_taken(example) for n in range(len(node.subgraphs))]
        results = []
        for outputs in zip(*(graph.outputs for graph in valid.values()), strict=True):
            if len({tensor.rank for tensor in outputs}) > 1:
                raise ShapeUndecidedError
            columns = zip(*(tensor.shape for tensor in outputs), strict=True)
            results.append(
                [
                    dims[0]
                    if len(set(dims)) == 1 and inner.isdisjoint(free_symbols(dims))
                    else None
                    for dims in columns
                ]
            )
        return tuple(graphs), results

    def _infer_loop(
        self, loop: While, prefix: str
    ) -> tuple[tuple[Graph, ...], list[list[Dim | None]]]:
        """Gives each size that an iteration changes a symbol, until the body changes no other."""
        condition, body = loop.node.subgraphs
        shapes = [list(tensor.shape) for tensor in loop.values]
        elements = [
            self._known_elements(value) if before is after else None
            for value, before, after in zip(loop.values, body.inputs, body.outputs, strict=True)
        ]
        changing: set[tuple[int, int]] = set()
        while True:
            entry = list(map(tuple, shapes))
            iteration, _ = self._infer_subgraph(body, f"{prefix}_1_", entry, elements)
            if [tensor.rank for tensor in iteration.outputs] != list(map(len, shapes)):
                raise ShapeUndecidedError
            changed = [
                (value, axis)
                for value, tensor in enumerate(iteration.outputs)
                for axis, dim in enumerate(tensor.shape)
                if dim != shapes[value][axis] and (value, axis) not in changing
            ]
            if not changed:
                break
            for value, axis in changed:
                shapes[value][axis] = self._new_symbol(f"{prefix}_carried{value}_axis{axis}").dim
            changing.update(changed)
        test, _ = self._infer_subgraph(condition, f"{prefix}_0_", entry, elements)
        expect_one_condition(test.outputs[0].shape)
        results: list[list[Dim | None]] = [
            [None if (value, axis) in changing else dim for axis, dim in enumerate(shape)]
            for value, shape in enumerate(shapes)
        ]
        return (test, iteration), results
