"""Imports an operator that has no converter as a custom operator, for the user to define."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.document import dtype_of
from roundel.formats.onnx.float_types import narrowed
from roundel.formats.onnx.messages import protos
from roundel.ir import Node, Tensor
from roundel.ops import OPERATORS
from roundel.ops.core.custom_options import encode_custom_options
from roundel.ops.core.user_defined import KEEPS_SHAPES, UserOperator
from roundel.ops.core.value import Value


def custom_code(domain: str, op: str) -> str:
    """Returns the operator's name, with its domain unless that is ONNX's own."""
    code = f"{domain}.{op}" if domain else op
    taken_by = OPERATORS.get(Node("CUSTOM", (), (), custom_code=code).kind, UserOperator)
    return code if issubclass(taken_by, UserOperator) else f"ai.onnx.{code}"


def add_custom_node(
    builder: OnnxBuilder,
    code: str,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    output_types: Sequence[protos.TypeProto | None],
) -> list[Value]:
    """Tensor attributes follow the inputs, in the order of their names. The rest are options."""
    options: dict[str, Any] = {KEEPS_SHAPES: True}
    operands = [x.tensor if x else None for x in inputs]
    for name, value in sorted(attributes.items()):
        entries = value if isinstance(value, list) else [value]
        if isinstance(value, np.ndarray):
            operands.append(narrowed(builder.value(value)).tensor)
        elif (
            name.isascii()
            and name.isprintable()
            and all(isinstance(x, int | float | str) for x in entries)
        ):
            options[name] = value
        else:
            raise UnsupportedError(f"with an attribute like {name!r:.40}")
    like = next(filter(None, inputs), None)
    outputs = tuple(_output(builder, declared, like) for declared in output_types)
    extras = {"custom_options": encode_custom_options(options)}
    builder.nodes.append(Node("CUSTOM", tuple(operands), outputs, custom_code=code, extras=extras))
    return [Value(builder, tensor) for tensor in outputs]


def has_declared_shape(declared: protos.TypeProto | None) -> bool:
    return declared is not None and declared.tensor_type.HasField("shape")


def _output(builder: OnnxBuilder, declared: protos.TypeProto | None, like: Value | None) -> Tensor:
    """What the file does not declare is assumed from the first input: its type and its rank."""
    if declared and (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
        raise UnsupportedError(f"with an output of type {str(kind).removesuffix('_type')}")
    element_type = declared.tensor_type.elem_type if declared else 0
    dtype = dtype_of(element_type) if element_type else like.dtype if like else None
    shape: list[int | None] | None = [None] * like.rank if like else None
    if declared and has_declared_shape(declared):
        dims = declared.tensor_type.shape.dim
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims
        ]
    if dtype is None or shape is None:
        raise UnsupportedError("with an output whose type or shape is not declared")
    return builder.tensor(builder.fresh_name("custom"), dtype, shape)
