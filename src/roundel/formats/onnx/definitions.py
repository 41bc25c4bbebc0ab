"""Reads operators' schemas and function bodies from the `onnx` package, which is slow to import."""

from collections.abc import Mapping, Sequence
from functools import cache

import onnx
from onnx.defs import OpSchema

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.onnx.document import TYPE_CODES, text
from roundel.formats.onnx.messages import attribute_value
from roundel.formats.onnx.schema_table import AttributeRule, Schema
from roundel.ops.core.value import Value


@cache
def _names() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in onnx.defs.get_all_schemas())


def check_opset(opset: int) -> None:
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"its opset {opset} is newer than onnx {onnx.__version__} knows",
            remedy="upgrade that package, or export for an earlier opset",
        )


def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    if (domain, op) not in _names():
        return None
    try:
        return summarize(onnx.defs.get_schema(op, opset, domain))
    except onnx.defs.SchemaError:
        return None


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def summarize(schema: OpSchema) -> Schema:
    """Returns the part of a schema that reading a node needs."""
    optional = OpSchema.FormalParameterOption.Optional
    return Schema(
        schema.domain,
        schema.name,
        schema.since_version,
        [schema.min_input, schema.max_input],
        [schema.min_output, schema.max_output],
        {parameter.name: parameter.option == optional for parameter in schema.inputs},
        {
            name: AttributeRule(int(rule.type), rule.required, _default(rule.default_value))  # type: ignore[call-overload]
            for name, rule in sorted(schema.attributes.items())
        },
        has_body(schema),
    )


def _default(attribute: onnx.AttributeProto) -> object:
    value = attribute_value(attribute)
    if isinstance(value, list):
        return [text(entry) if isinstance(entry, bytes) else entry for entry in value]
    return text(value) if isinstance(value, bytes) else value


def function_body(
    name: str,
    domain: str,
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Value | None],
    opset: int,
) -> onnx.FunctionProto:
    """Returns a composite operator's body, which may depend on attributes and input types."""
    check_opset(0 if domain else opset)
    schema = onnx.defs.get_schema(name, opset, domain)
    is_fixed = schema.has_function  # type: ignore[attr-defined]
    versions = (
        schema.function_opset_versions  # type: ignore[attr-defined]
        if is_fixed
        else schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if is_fixed:
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        resolved = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
        resolved.input.extend(map(text, node.input))
        resolved.output.extend(map(text, node.output))
        for key, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = key
        types = [_type_of(value).SerializeToString() for value in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, resolved.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ModelError(f"breaks its definition: {error!s:.200}") from error
    if not body:
        raise UnsupportedError("with these inputs and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[value.dtype], shape)
