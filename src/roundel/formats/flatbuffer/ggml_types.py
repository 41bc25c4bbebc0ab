"""Stores the GGML types that Circle has no code for, such as the K-quants.

Such a tensor is a uint8 one that holds its blocks, and whose last axis counts bytes. Its
CustomQuantization is the text `roundel.ggml VERSION TYPE`, as in `roundel.ggml 1 ggml_q4_k`.
"""

from dataclasses import replace

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.schema import TYPE_CODES
from roundel.ir import DType, Model, Quantization, Record, Tensor
from roundel.ir.ggml_blocks import GGML_FORMATS

VERSION = 1
_PREFIX = b"roundel.ggml "
_LABELS = {
    dtype: _PREFIX + f"{VERSION} {dtype}".encode()
    for dtype in GGML_FORMATS
    if dtype not in TYPE_CODES[Dialect.CIRCLE]
}
_TYPES = {label: dtype for dtype, label in _LABELS.items()}


def with_ggml_types(model: Model) -> Model:
    """Gives each labelled tensor its type and shape."""
    typed = {
        tensor: _typed(tensor, label)
        for graph in model.graphs
        for tensor in graph.listed_tensors
        if (label := _label(tensor)).startswith(_PREFIX)
    }
    return model.rewired(typed) if typed else model


def with_ggml_labels(model: Model) -> Model:
    """Undoes `with_ggml_types`."""
    labelled = {
        tensor: _labelled(tensor)
        for graph in model.graphs
        for tensor in graph.tensors
        if tensor.dtype in _LABELS
    }
    return model.rewired(labelled) if labelled else model


def _label(tensor: Tensor) -> bytes:
    details = tensor.quantization and tensor.quantization.details
    custom = details.fields["custom"] if details and details.table == "CustomQuantization" else None
    return b"" if custom is None else np.asarray(custom, np.uint8).tobytes()


def _typed(tensor: Tensor, label: bytes) -> Tensor:
    if (dtype := _TYPES.get(label)) is None:
        raise UnsupportedError(
            f"tensor {tensor.name!r} has the unknown type {label.decode(errors='replace')!r:.60}",
            remedy="upgrade Roundel",
        )
    is_bytes = tensor.dtype is DType.UINT8 and tensor.rank and tensor.is_constant
    blocks, rest = divmod(tensor.static_shape[-1], dtype.bytes_for(1) or 1) if is_bytes else (0, 0)
    if rest or not is_bytes:
        raise ModelError(f"tensor {tensor} does not hold whole blocks of {dtype}")
    shape = *tensor.shape[:-1], blocks * GGML_FORMATS[dtype].block_size
    typed = replace(tensor, dtype=dtype, shape=shape, quantization=None)
    typed.check_limits()
    return typed


def _labelled(tensor: Tensor) -> Tensor:
    *outer, length = tensor.static_shape
    record = Record(
        "CustomQuantization", {"custom": np.frombuffer(_LABELS[tensor.dtype], np.uint8)}
    )
    return replace(
        tensor,
        dtype=DType.UINT8,
        shape=(*outer, tensor.dtype.bytes_for(length) or 0),
        quantization=replace(Quantization.of([]), details=record),
    )
