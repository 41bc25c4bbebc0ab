"""Converts between a recipe's operands and tensors. The caller handles constant data."""

from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.formats.flatbuffer import schema
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.tensors import quantization_from, shape_signature
from roundel.formats.recipe.grammar import Message
from roundel.formats.recipe.language import DETAIL_FIELDS
from roundel.formats.recipe.records import read_record, set_number, write_record
from roundel.formats.recipe.sparsity import read_sparsity, stored_count, write_sparsity
from roundel.ir import Quantization, Tensor
from roundel.ir.dims import shape_hint, size_hint

_TYPE_CODES = schema.TYPE_CODES[Dialect.CIRCLE]
_TYPES = {code: dtype for dtype, code in _TYPE_CODES.items()}
_VECTORS = {"scale": np.float32, "zero_point": np.int64, "min": np.float32, "max": np.float32}


def element_count(tensor: Tensor) -> int:
    """Returns how many values the tensor's filler must give."""
    count = size_hint(tensor.size)
    return stored_count(tensor.extras["sparsity"], count) if "sparsity" in tensor.extras else count


def read_operand(operand: Message) -> Tensor:
    """Returns the tensor with its stored shape, where ONE writes a dimension of -1 as unsigned."""
    extras: dict[str, Any] = {}
    if operand.HasField("sparsity"):
        extras["sparsity"] = read_sparsity(operand.sparsity)
    if operand.variant_tensor:
        variants = (read_record("VariantSubType", variant) for variant in operand.variant_tensor)
        extras["variant_tensors"] = tuple(variants)
    for name in ("has_rank", "compression_type"):
        if getattr(operand, name):
            extras[name] = getattr(operand, name)
    return Tensor(
        operand.tensor_name if operand.HasField("tensor_name") else operand.name,
        _TYPES[operand.type],
        tuple(np.array(operand.shape.dim, np.uint32).view(np.int32).tolist()),
        _read_quantization(operand),
        is_variable=operand.is_variable,
        extras=extras,
    )


def _read_quantization(operand: Message) -> Quantization | None:
    details = [
        read_record(table, getattr(operand, field))
        for table, field in DETAIL_FIELDS.items()
        if operand.HasField(field)
    ]
    if len(details) > 1:
        raise ModelError(f"may have only one of {', '.join(DETAIL_FIELDS.values())}")
    vectors = [np.array(getattr(operand.quant, name), dtype) for name, dtype in _VECTORS.items()]
    return quantization_from(
        [values if values.size else None for values in vectors],
        operand.quant.quantized_dimension,
        details[0] if details else None,
    )


def write_operand(tensor: Tensor, operand: Message, *, lossless: bool) -> None:
    """Fills in an operand, which already has a unique name that may not be the tensor's."""
    operand.type = _TYPE_CODES[tensor.dtype]
    operand.shape.SetInParent()
    operand.shape.dim.extend(shape_hint(tensor.shape))
    if signature := shape_signature(tensor):
        operand.shape_signature.dim.extend(signature)
    if tensor.quantization:
        _write_quantization(tensor.quantization, operand)
    if tensor.is_variable:
        operand.is_variable = True
    if "sparsity" in tensor.extras:
        write_sparsity(tensor.extras["sparsity"], operand.sparsity)
    if "compression_type" in tensor.extras:
        set_number(operand, "compression_type", tensor.extras["compression_type"])
    for variant in tensor.extras.get("variant_tensors", ()):
        write_record(variant, operand.variant_tensor.add())
    if lossless and tensor.extras.get("has_rank"):
        operand.has_rank = True
    if lossless and tensor.name != operand.name:
        operand.tensor_name = tensor.name


def _write_quantization(quantization: Quantization, operand: Message) -> None:
    vectors = (
        quantization.scales,
        quantization.zero_points,
        quantization.minimum,
        quantization.maximum,
    )
    for name, values in zip(_VECTORS, vectors, strict=True):
        if values is not None and values.size:
            getattr(operand.quant, name).extend(values.tolist())
    if operand.HasField("quant") or quantization.axis:
        operand.quant.quantized_dimension = quantization.axis
    if details := quantization.details:
        write_record(details, getattr(operand, DETAIL_FIELDS[details.table]))
