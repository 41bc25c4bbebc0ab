"""Converts between a tensor's `Blocks` and a file's BlockwiseQuantization.

A file keeps the scales and zero points in tensors of their own, which it names by their indices.
"""

from dataclasses import replace

import numpy as np

from roundel.formats.flatbuffer.tensors import named_indices
from roundel.ir import Array, DType, Graph, Model, Quantization, Record, Tensor
from roundel.ir.blockwise import CODE_BITS, Blocks
from roundel.ir.dims import product
from roundel.ops.core.checks import expect

_FLOATS = DType.FLOAT16, DType.FLOAT32


def with_blocks(model: Model) -> Model:
    """Gives `Blocks` to each constant whose codes Roundel can read. Others keep their record."""
    resolved = {
        tensor: replace(tensor, quantization=None, blocks=_read_blocks(tensor, graph))
        for graph in model.graphs
        for tensor in graph.listed_tensors
        if named_indices(tensor) and _is_readable(tensor)
    }
    return model.rewired(resolved) if resolved else model


def _is_readable(tensor: Tensor) -> bool:
    is_plain = tensor.data is not None and not (tensor.is_encoded or tensor.is_variable)
    return is_plain and tensor.dtype in CODE_BITS and not tensor.is_quantized


def _read_blocks(tensor: Tensor, graph: Graph) -> Blocks:
    assert tensor.quantization and tensor.quantization.details
    fields, listed = tensor.quantization.details.fields, graph.listed_tensors
    shape = Blocks.shape_for(tensor.static_shape, fields["block_size"])

    def parameter(name: str, *dtypes: DType) -> Array:
        found = listed[fields[name]].decoded if 0 <= fields[name] < len(listed) else None
        expect(
            found and found.is_constant and found.dtype in dtypes and found.size == product(shape),
            f"tensor {tensor} needs {name} of shape {list(shape)} for its blocks, but names "
            f"{f'tensor {found}' if found else 'none'}",
        )
        assert found is not None and found.value is not None
        return np.asarray(found.value).reshape(shape)

    zero_points = None
    if fields["zero_points"] != -1:
        zero_points = parameter("zero_points", *_FLOATS, DType.INT8, DType.INT32, DType.INT64)
    return Blocks(fields["block_size"], parameter("scales", *_FLOATS), zero_points)


def with_block_records(model: Model) -> Model:
    """Undoes `with_blocks`, and lists any scales and zero points that a graph does not yet."""
    for index, graph in enumerate(model.graphs):
        if any(tensor.blocks for tensor in graph.tensors):
            model = _with_records(model, index)
    return model


def _with_records(model: Model, index: int) -> Model:
    listed = model.graphs[index].tensors
    by_memory = {_memory(t.data): n for n, t in enumerate(listed) if t.data is not None}

    def index_of(name: str, values: Array | None) -> int:
        if values is None:
            return -1
        if (number := by_memory.get(_memory(values))) is None:
            number = len(listed)
            listed.append(Tensor.constant(name, values))
        return number

    recorded = {}
    for tensor in list(listed):
        if blocks := tensor.blocks:
            fields = {
                "scales": index_of(f"{tensor.name}_scales", blocks.scales),
                "zero_points": index_of(f"{tensor.name}_zero_points", blocks.zero_points),
                "block_size": blocks.size,
            }
            record = replace(Quantization.of([]), details=Record("BlockwiseQuantization", fields))
            recorded[tensor] = replace(tensor, quantization=record, blocks=None)
    graphs = list(model.graphs)
    graphs[index] = replace(graphs[index], listed_tensors=tuple(listed)).rewired(recorded)
    signatures = model.rewired(recorded).signatures
    return replace(model, graphs=tuple(graphs), signatures=signatures)


def _memory(array: Array) -> tuple[int, int, bool]:
    return array.ctypes.data, array.nbytes, array.flags.c_contiguous
