"""Turns float layers into binary-coded (BCQ) ones, by the codes that ONE lists as outputs.

The first output is [start mark, version, real outputs, bundle size, end mark]. After the real
outputs comes a bundle of constants for each coded matrix.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError, located
from roundel.ir import Array, DType, Graph, Model, Tensor
from roundel.ir.dims import ceil_div
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.nn.bcq import WORD_BITS
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.tensor.gather import Gather
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.decompose import Expansion, expand
from roundel.passes.engine.editor import decline, require
from roundel.passes.engine.registry import Effect, preparation

_MARK, _VERSION = 1999999973, 1
#: Whether the graph computes W @ x, the scales, the codes, the number of clusters, their sizes,
#: their bits, and the float matrix.
_SLOTS = (DType.BOOL, DType.FLOAT32, *[DType.INT32] * 4, DType.FLOAT32)


class _Code(NamedTuple):
    scales: Tensor
    binary: Tensor
    clusters: Tensor
    #: The length of a coded row.
    columns: int


#: By the shape and the bytes of the matrix that is coded.
_Codes = dict[tuple[tuple[int, ...], bytes], _Code]


def _key(matrix: Array) -> tuple[tuple[int, ...], bytes]:
    return matrix.shape, matrix.tobytes()


def _read_bundle(values: Sequence[Array], name: str, codes: _Codes) -> None:
    as_stored, scales, binary, _, sizes, bits, matrix = values
    rows = int(sizes.sum())
    planes = int(sizes.reshape(-1) @ bits.reshape(-1)) if sizes.size == bits.size else -1
    columns = matrix.size // rows if rows > 0 and matrix.size % rows == 0 else 0
    words = planes * ceil_div(columns, WORD_BITS)
    if words <= 0 or (scales.size, binary.size) != (planes, words):
        raise ModelError("its binary codes, scales and clusters do not fit the matrix")
    coded = matrix.reshape(rows, columns) if as_stored.all() else matrix.reshape(columns, rows).T
    codes[_key(coded)] = _Code(
        Tensor.constant(f"{name}/scales", scales.reshape(-1)),
        Tensor.constant(f"{name}/binary", binary.reshape(planes, -1)),
        Tensor.constant(f"{name}/clusters", np.stack([bits.reshape(-1), sizes.reshape(-1)], 1)),
        columns,
    )


def _read_codes(graph: Graph) -> tuple[tuple[Tensor, ...], _Codes] | None:
    """Returns the real outputs and the codes, if the graph has any codes."""
    reshaped = {
        n.outputs[0]: n.operands[0]
        for n in graph.nodes
        if n.op == "RESHAPE" and n.operands and n.outputs
    }
    listed = [reshaped.get(tensor, tensor) for tensor in graph.outputs]
    if not listed or listed[0].dtype is not DType.INT32 or listed[0].value is None:
        return None
    header = listed[0].value.reshape(-1).tolist()
    if len(header) < 5 or (header[0], header[1], header[-1]) != (-_MARK, _VERSION, _MARK):
        return None
    real, size = header[2:4]
    if not 0 <= real < len(listed) or size < len(_SLOTS) or (len(listed) - 1 - real) % size:
        raise ModelError(f"the BCQ metadata {header[:8]} does not fit the {len(listed)} outputs")
    codes: _Codes = {}
    for start in range(1 + real, len(listed), size):
        bundle = listed[start : start + len(_SLOTS)]
        values = [tensor.value for tensor in bundle if tensor.value is not None]
        with located(f"the BCQ bundle of {bundle[-1].name!r}"):
            if len(values) < len(_SLOTS) or tuple(t.dtype for t in bundle) != _SLOTS:
                raise ModelError(f"it should be constants of the types {', '.join(_SLOTS)}")
            _read_bundle(values, bundle[-1].name, codes)
    return graph.outputs[1 : 1 + real], codes


def _code_of(codes: _Codes, tensor: Tensor, *, transposed: bool = False) -> _Code | None:
    if tensor.dtype is not DType.FLOAT32 or tensor.value is None or tensor.rank != 2:
        return None
    return codes.get(_key(tensor.value.T if transposed else tensor.value))


def _coded_product(codes: _Codes, op: FullyConnected, b: Expansion) -> Tensor:
    def product(code: _Code, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        rows = x if x.shape[1:] == (code.columns,) else b.reshaped(x, -1, code.columns)
        columns = b.add("TRANSPOSE", rows, int32([1, 0]))
        return b.add(
            "BCQ_FULLY_CONNECTED",
            *(columns, code.scales, code.binary, bias, code.clusters),
            weights_hidden_size=code.columns,
            fused_activation_function=activation,
        )

    activation = op.fused_activation_function
    require(not op.has_shuffled_weights, "the weights are shuffled")
    if code := _code_of(codes, op.weights):
        y = b.add("TRANSPOSE", product(code, op.x, op.bias, activation), int32([1, 0]))
        if op.x.rank == 2 or not op.keep_num_dims:
            return y
        dims = with_minus_ones(op.infer())
        require(dims.count(-1) <= 1, "several dimensions are dynamic")
        return b.reshaped(y, *dims)
    code = _code_of(codes, op.x)
    if code is None or code.columns != op.weights.shape[1]:
        decline("neither operand is a coded matrix")
    if op.bias is None:
        return product(code, op.weights, None, activation)
    # The bias runs along the columns here, and BCQ_FULLY_CONNECTED's along the rows.
    y = product(code, op.weights, None, Activation.NONE)
    return b.add("ADD", y, b.reshaped(op.bias, -1), fused_activation_function=activation)


def _coded_gather(codes: _Codes, op: Gather, b: Expansion) -> Tensor:
    direct = _code_of(codes, op.params)
    code = direct or _code_of(codes, op.params, transposed=True)
    if code is None or op.batch_dims:
        decline("it does not gather from a coded matrix")
    axis, rank = op.axis % 2, op.indices.rank
    y = b.add(
        "BCQ_GATHER",
        *(code.scales, code.binary, op.indices, code.clusters),
        input_hidden_size=code.columns,
        axis=axis if direct else 1 - axis,
    )
    if direct or not rank:
        return y
    return b.add("TRANSPOSE", y, int32(np.roll(np.arange(rank + 1), 1 if axis else -1)))


@preparation("fuse_bcq", effect=Effect.INTERFACE)
def fuse_bcq(model: Model) -> Model:
    """FULLY_CONNECTED and GATHER take up the binary codes among the outputs, which then go"""
    found = _read_codes(model.main)
    if found is None:
        return model
    outputs, codes = found
    main = replace(model.main, outputs=outputs, listed_tensors=())
    signatures = tuple(
        s._replace(outputs=tuple(o for o in s.outputs if s.graph or o[1] in outputs))
        for s in model.signatures
    )
    model = replace(model, graphs=(main, *model.graphs[1:]), signatures=signatures)
    model = expand(model, FullyConnected, partial(_coded_product, codes))
    return expand(model, Gather, partial(_coded_gather, codes))
