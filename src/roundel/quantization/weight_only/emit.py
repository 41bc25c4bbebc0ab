"""Writes encoded matrices into a model.

A GGML matrix only replaces its layer's weights. A binary-coded one needs BCQ_FULLY_CONNECTED or
BCQ_GATHER for each group of columns, and the nodes that split and join the groups.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Model, Node, Shape, Symbol, Tensor
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import link
from roundel.ops.nn.bcq import WORD_BITS
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.tensor.gather import Gather
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.decompose import Expansion
from roundel.passes.simplify import infer_computed_shapes
from roundel.quantization.dynamic.attention import fake_quantized
from roundel.quantization.editing import input_named, option, rebuilt
from roundel.quantization.weight_only.bcq import Planes, clusters_of
from roundel.quantization.weight_only.matrices import Matrix


class BcqGroup(NamedTuple):
    scales: Tensor
    binary: Tensor
    columns: int


class BcqMatrix(NamedTuple):
    """A binary-coded matrix."""

    clusters: Tensor
    groups: tuple[BcqGroup, ...]
    #: Whether its levels lie on an int8 grid, and its layers round their inputs to int8 blocks.
    is_int8: bool = False

    @classmethod
    def of(
        cls, name: str, bits: Array, borders: Sequence[int], planes: Sequence[Planes]
    ) -> "BcqMatrix":
        groups = (
            BcqGroup(
                Tensor.constant(f"{name}/scales{number}", scales),
                Tensor.constant(f"{name}/binary{number}", words),
                end - start,
            )
            for number, ((scales, words), (start, end)) in enumerate(
                zip(planes, pairwise(borders), strict=True)
            )
        )
        return cls(Tensor.constant(f"{name}/clusters", clusters_of(bits)), tuple(groups))

    @property
    def size_in_bytes(self) -> int:
        planes = sum(g.scales.size_in_bytes + g.binary.size_in_bytes for g in self.groups)
        return self.clusters.size_in_bytes + planes


def with_encoded(model: Model, encoded: Mapping[Matrix, Tensor | BcqMatrix]) -> Model:
    matrices = {node: matrix for matrix in encoded for node in matrix.nodes}
    is_binary = any(isinstance(code, BcqMatrix) for code in encoded.values())
    shapes = _inferred_shapes(model) if is_binary else {}
    rounded: dict[Tensor, Tensor] = {}

    def rewrite(node: Node) -> list[Node]:
        if (matrix := matrices.get(node)) is None:
            return [node]
        if isinstance(code := encoded[matrix], BcqMatrix):
            return _bcq_nodes(node, matrix, code, shapes, rounded)
        inputs = list(node.inputs)
        inputs[1 if node.op == FullyConnected.name else 0] = code
        return [replace(node, inputs=tuple(inputs))]

    graphs = [
        replace(graph, nodes=tuple(new for node in graph.nodes for new in rewrite(node)))
        for graph in model.graphs
    ]
    return rebuilt(model, graphs, {})


def _inferred_shapes(model: Model) -> dict[Tensor, Shape]:
    """Returns the shapes that follow from the inputs, since a file's declared ones may be wrong."""
    shapes: dict[Tensor, Shape] = {}
    for index in model.entry_points:
        shapes |= {tensor: tensor.shape for tensor in model.graphs[index].inputs}
        inferred = infer_computed_shapes(link(model, index), None).tensors
        shapes |= {old: new.shape for old, new in inferred.items()}
    return shapes


def _bcq_nodes(
    node: Node,
    matrix: Matrix,
    code: BcqMatrix,
    shapes: Mapping[Tensor, Shape],
    rounded: dict[Tensor, Tensor],
) -> list[Node]:
    """`rounded` keeps the inputs that are already rounded to int8, for layers that share them."""
    output, is_lookup = node.outputs[0], node.op == Gather.name
    b = Expansion(output.name[:200], [], Counter())
    operand = node.operands[1 if is_lookup else 0]
    shape = operand.shape if operand.data is not None else shapes.get(operand)
    unknown = tuple(Symbol(f"{output.name}_{axis}").dim for axis in range(operand.rank or 1))
    x = Tensor(operand.name, operand.dtype, unknown if shape is None else shape)
    placeholders = {x: operand}
    if is_lookup:
        result = _bcq_gather(b, x, code)
    else:
        bias = input_named(node, "bias")
        vector = bias and Tensor(bias.name, bias.dtype, (matrix.rows,))
        if bias and vector:
            placeholders[vector] = bias if bias.rank == 1 else b.reshaped(bias, -1)
        rows = x
        if code.is_int8:
            rows = rounded.get(operand) or _rounded_to_int8(b, x)
            if operand.data is None:
                rounded[operand] = rows
        result = _bcq_fully_connected(
            b, node, x, rows, vector, code, matrix, is_shape_known=shape is not None
        )
    placeholders[result] = output
    return [replace(new.rewired(placeholders), origin=node.origin) for new in b.graph().nodes]


def _rounded_to_int8(b: Expansion, x: Tensor) -> Tensor:
    """Fake-quantizes blocks of 32 inputs, in the form that the compiler fuses with the product."""
    return fake_quantized(b.value(b.reshaped(x, -1, WORD_BITS)), -1).tensor


def _bcq_gather(b: Expansion, indices: Tensor, code: BcqMatrix) -> Tensor:
    parts = [
        b.add("BCQ_GATHER", scales, binary, indices, code.clusters, input_hidden_size=columns)
        for scales, binary, columns in code.groups
    ]
    return parts[0] if len(parts) == 1 else b.add("CONCATENATION", *parts, axis=-1)


def _bcq_fully_connected(
    b: Expansion,
    node: Node,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    code: BcqMatrix,
    matrix: Matrix,
    *,
    is_shape_known: bool,
) -> Tensor:
    """`values` is x, or its rounded values in any shape."""
    activation = Activation(option(node, "fused_activation_function") or 0)
    has_one_group, is_matrix = len(code.groups) == 1, x.shape[1:] == (matrix.columns,)
    rows = (
        values if values.shape[1:] == (matrix.columns,) else b.reshaped(values, -1, matrix.columns)
    )
    pieces = _split(b, b.add("TRANSPOSE", rows, int32([1, 0])), code)
    sums = [
        b.add(
            "BCQ_FULLY_CONNECTED",
            *(piece, scales, binary, bias if piece is pieces[0] else None, code.clusters),
            weights_hidden_size=columns,
            fused_activation_function=activation if has_one_group else Activation.NONE,
        )
        for piece, (scales, binary, columns) in zip(pieces, code.groups, strict=True)
    ]
    y = b.add("TRANSPOSE", sums[0] if has_one_group else b.add("ADD_N", *sums), int32([1, 0]))
    if option(node, "keep_num_dims") and not is_matrix:
        dims = [dim if isinstance(dim, int) else -1 for dim in x.shape[:-1]]
        if is_shape_known and dims.count(-1) + dims.count(0) <= 1:
            y = b.reshaped(y, *dims, matrix.rows)
        else:
            y = _reshaped_like(b, y, x, matrix.rows)
    return y if has_one_group or activation is Activation.NONE else b.add(activation.name, y)


def _split(b: Expansion, x: Tensor, code: BcqMatrix) -> list[Tensor]:
    widths, axis = [group.columns for group in code.groups], int32(0)
    if (count := len(widths)) == 1:
        return [x]
    if len(set(widths)) == 1:
        return b.parts("SPLIT", count, axis, x, num_splits=count)
    return b.parts("SPLIT_V", count, x, int32(widths), axis, num_splits=count)


def _reshaped_like(b: Expansion, y: Tensor, x: Tensor, last: int) -> Tensor:
    shape = b.add("SHAPE", x, dtype=DType.INT32, out_type=INDEX_CODES[DType.INT32])
    leading = b.add("STRIDED_SLICE", shape, int32([0]), int32([-1]), int32([1]))
    new_shape = b.add("CONCATENATION", leading, np.array([last], np.int32), axis=0)
    result = Tensor(b.fresh_name("RESHAPE"), y.dtype, (*x.shape[:-1], last))
    b.add_unchecked(make_node("RESHAPE", [y, new_shape], result))
    return result
