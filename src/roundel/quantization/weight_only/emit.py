"""Puts encoded matrices into a model. Binary codes take other operators than floats do."""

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
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.tensor.gather import Gather
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.decompose import Expansion
from roundel.passes.simplify import infer_computed_shapes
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
    is_binary = any(isinstance(each, BcqMatrix) for each in encoded.values())
    shapes = _sure_shapes(model) if is_binary else {}

    def spelled(node: Node) -> list[Node]:
        if (matrix := matrices.get(node)) is None:
            return [node]
        if isinstance(code := encoded[matrix], BcqMatrix):
            return _coded(node, matrix, code, shapes)
        inputs = list(node.inputs)
        inputs[node.op == FullyConnected.name] = code
        return [replace(node, inputs=tuple(inputs))]

    graphs = [
        replace(graph, nodes=tuple(new for node in graph.nodes for new in spelled(node)))
        for graph in model.graphs
    ]
    return rebuilt(model, graphs, {})


def _sure_shapes(model: Model) -> dict[Tensor, Shape]:
    """Those that follow from the model's inputs. A file's other claims may be wrong."""
    shapes: dict[Tensor, Shape] = {}
    for index in {0, *(signature.graph for signature in model.signatures)}:
        shapes |= {tensor: tensor.shape for tensor in model.graphs[index].inputs}
        inferred = infer_computed_shapes(link(model, index), None).tensors
        shapes |= {old: new.shape for old, new in inferred.items()}
    return shapes


def _coded(
    node: Node, matrix: Matrix, code: BcqMatrix, shapes: Mapping[Tensor, Shape]
) -> list[Node]:
    output, is_lookup = node.outputs[0], node.op == Gather.name
    b = Expansion(output.name[:200], [], Counter())
    given = node.operands[is_lookup]
    shape = given.shape if given.data is not None else shapes.get(given)
    unknown = tuple(Symbol(f"{output.name}_{axis}").dim for axis in range(given.rank or 1))
    x = Tensor(given.name, given.dtype, unknown if shape is None else shape)
    stand_ins = {x: given}
    if is_lookup:
        result = _looked_up(b, x, code)
    else:
        bias = input_named(node, "bias")
        vector = bias and Tensor(bias.name, bias.dtype, (matrix.rows,))
        if bias and vector:
            stand_ins[vector] = bias if bias.rank == 1 else b.reshaped(bias, -1)
        result = _product(b, node, x, vector, code, matrix, is_sure=shape is not None)
    stand_ins[result] = output
    return [replace(new.rewired(stand_ins), origin=node.origin) for new in b.graph().nodes]


def _looked_up(b: Expansion, indices: Tensor, code: BcqMatrix) -> Tensor:
    parts = [
        b.add("BCQ_GATHER", scales, binary, indices, code.clusters, input_hidden_size=columns)
        for scales, binary, columns in code.groups
    ]
    return parts[0] if len(parts) == 1 else b.add("CONCATENATION", *parts, axis=-1)


def _product(
    b: Expansion,
    node: Node,
    x: Tensor,
    bias: Tensor | None,
    code: BcqMatrix,
    matrix: Matrix,
    *,
    is_sure: bool,
) -> Tensor:
    activation = Activation(option(node, "fused_activation_function") or 0)
    is_whole, is_matrix = len(code.groups) == 1, x.shape[1:] == (matrix.columns,)
    rows = x if is_matrix else b.reshaped(x, -1, matrix.columns)
    pieces = _split(b, b.add("TRANSPOSE", rows, int32([1, 0])), code)
    sums = [
        b.add(
            "BCQ_FULLY_CONNECTED",
            *(piece, scales, binary, bias if piece is pieces[0] else None, code.clusters),
            weights_hidden_size=columns,
            fused_activation_function=activation if is_whole else Activation.NONE,
        )
        for piece, (scales, binary, columns) in zip(pieces, code.groups, strict=True)
    ]
    y = b.add("TRANSPOSE", sums[0] if is_whole else b.add("ADD_N", *sums), int32([1, 0]))
    if option(node, "keep_num_dims") and not is_matrix:
        lengths = [dim if isinstance(dim, int) else -1 for dim in x.shape[:-1]]
        if is_sure and lengths.count(-1) + lengths.count(0) <= 1:
            y = b.reshaped(y, *lengths, matrix.rows)
        else:
            y = _reshaped_like(b, y, x, matrix.rows)
    return y if is_whole or activation is Activation.NONE else b.add(activation.name, y)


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
    wanted = b.add("CONCATENATION", leading, np.array([last], np.int32), axis=0)
    result = Tensor(b.fresh_name("RESHAPE"), y.dtype, (*x.shape[:-1], last))
    b.add_unchecked(make_node("RESHAPE", [y, wanted], result))
    return result
