"""Finds the matrices that can be encoded, and the part that each plays in the model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import make_node
from roundel.ops.math.elementwise import Mul
from roundel.ops.nn.attention import Rope
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.gather import Gather
from roundel.quantization.editing import option, rebuilt
from roundel.quantization.floats import is_constant, value_of
from roundel.quantization.node_traits import copies_values

#: The input at which each operator takes its matrix.
_MATRIX_INPUT = {"FULLY_CONNECTED": 1, "GATHER": 0}
#: Values below this stand for minus infinity.
_MASKED = -1e4


@dataclass(eq=False)
class Matrix:
    """A constant matrix, with the FULLY_CONNECTED and GATHER nodes that read it."""

    tensor: Tensor
    products: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)
    #: Whether it is an output head, which gives a logit for each row of an embedding table.
    is_head: bool = False

    @property
    def weights(self) -> Array:
        return value_of(self.tensor)

    @property
    def rows(self) -> int:
        return self.tensor.static_shape[0]

    @property
    def columns(self) -> int:
        return self.tensor.static_shape[1]

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def nodes(self) -> list[Node]:
        return [*self.products, *self.lookups]

    def check_finite(self) -> None:
        if not np.isfinite([self.weights.min(), self.weights.max()]).all():
            what = "NaN" if np.isnan(self.weights).any() else "infinity"
            raise ModelError(f"tensor {self.tensor} holds {what}, which no code stands for")


#: Matrices with the same inputs, such as the query, key and value projections. They share one
#: Hessian, and are encoded as one matrix.
MatrixStack = tuple[Matrix, ...]


def stacks_of(matrices: Iterable[Matrix]) -> list[MatrixStack]:
    stacks: dict[object, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        inputs = frozenset(node.operands[0] for node in matrix.products)
        is_alone = matrix.lookups or matrix.is_head
        stacks[matrix if is_alone else (inputs, matrix.columns)].append(matrix)
    return list(map(tuple, stacks.values()))


def canonicalize_products(model: Model) -> Model:
    """Turns products with a constant matrix into FULLY_CONNECTED, and merges equal matrices."""
    known: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)

    def shared(tensor: Tensor) -> Tensor:
        value = value_of(tensor)
        alike = known[value.shape, value[0].tobytes(), value[-1].tobytes()]
        for other in alike:
            if other is tensor or np.array_equal(value_of(other), value):
                return other
        alike.append(tensor)
        return tensor

    def plain(node: Node) -> Node:
        node = _as_fully_connected(node) if node.op == BatchMatMul.name else node
        matrix = _matrix_of(node)
        return node.rewired({matrix: shared(matrix)}) if matrix else node

    return rebuilt(model, [replace(g, nodes=tuple(map(plain, g.nodes))) for g in model.graphs], {})


def _is_weights(tensor: Tensor) -> bool:
    return is_constant(tensor) and tensor.dtype is DType.FLOAT32 and tensor.size != 0


def _matrix_of(node: Node) -> Tensor | None:
    matrix = node.inputs[_MATRIX_INPUT[node.op]] if node.op in _MATRIX_INPUT else None
    if matrix is None or matrix.rank != 2 or not _is_weights(matrix):
        return None
    takes_rows = (option(node, "axis") or 0) in (0, -2) and not option(node, "batch_dims")
    return matrix if takes_rows and node.outputs[0].dtype is DType.FLOAT32 else None


def _as_fully_connected(node: Node) -> Node:
    x, matrix = node.operands
    is_one_matrix = set(matrix.shape[:-2]) <= {1} and matrix.rank <= max(x.rank, 2)
    if option(node, "adjoint_lhs") or not _is_weights(matrix) or not is_one_matrix:
        return node
    value = value_of(matrix).reshape(matrix.static_shape[-2:])
    weights = Tensor.constant(matrix.name, value if option(node, "adjoint_rhs") else value.T)
    product = make_node("FULLY_CONNECTED", [x, weights, None], *node.outputs, keep_num_dims=True)
    return replace(product, origin=node.origin)


def find_matrices(model: Model) -> tuple[list[Matrix], dict[Node, str]]:
    """Returns the matrices, and the layers that must stay float, each with the reason."""
    found: dict[Tensor, Matrix] = {}
    left_float: dict[Node, str] = {}
    for graph in model.graphs:
        use_def = UseDef.of(graph)
        for node in graph.nodes:
            if not (tensor := _matrix_of(node)):
                continue
            if node.op == Gather.name and (reason := _why_no_embedding(node, tensor, use_def)):
                left_float[node] = reason
                continue
            matrix = found.setdefault(tensor, Matrix(tensor))
            (matrix.lookups if node.op == Gather.name else matrix.products).append(node)
    products = {node for matrix in found.values() for node in matrix.products}
    last = set(chain.from_iterable(_final_products(graph, products) for graph in model.graphs))
    vocabularies = {matrix.rows for matrix in found.values() if matrix.lookups}
    for matrix in found.values():
        is_tied = bool(matrix.products and matrix.lookups)
        is_vocabulary = matrix.rows in vocabularies and matrix.rows > matrix.columns
        matrix.is_head = is_tied or (is_vocabulary and not last.isdisjoint(matrix.products))
    return list(found.values()), left_float


def _final_products(graph: Graph, products: set[Node]) -> Iterator[Node]:
    """Yields the products whose results reach no other product."""
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        is_needed = not needed.isdisjoint(node.outputs)
        if node in products and not is_needed:
            yield node
        if node in products or is_needed:
            needed.update(node.operands)


def _why_no_embedding(lookup: Node, table: Tensor, use_def: UseDef) -> str:
    """Returns why a table must stay float, if it must.

    Masks and RoPE tables hold exact values, which are not learnt and tolerate no noise.
    """
    values = value_of(table)
    low, high = float(values.min()), float(values.max())
    if low <= _MASKED and high in (0, 1):
        return "its table is a mask"
    pending, visited = list(lookup.outputs), set()
    while pending:
        for node in use_def.consumers(pending.pop()):
            scales = node.op == Mul.name and not any(map(is_constant, node.operands))
            if (scales or node.op == Rope.name) and np.isin(values[0], (0, 1)).all() and high <= 1:
                return "its table holds rotations or a mask"
            if (copies_values(node) or node.op == Concatenation.name) and node not in visited:
                visited.add(node)
                pending += node.outputs
    return ""
