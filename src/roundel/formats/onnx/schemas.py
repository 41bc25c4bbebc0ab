"""Looks up an operator's signature, defaults and function body in ONNX's own schemas."""

from collections.abc import Mapping, Sequence
from functools import cache

import onnx
from onnx.defs import OpSchema

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.onnx.document import TYPE_CODES, text
from roundel.ops.core.builder import Value
from roundel.ops.core.checks import expect

LEAST_OPSET = 7


@cache
def _names() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in onnx.defs.get_all_schemas())


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def find_schema(domain: str, op: str, opsets: Mapping[str, int]) -> OpSchema | None:
    if (domain, op) not in _names() or not 0 < opsets.get(domain, 0) < 2**31:
        return None
    try:
        return onnx.defs.get_schema(op, opsets[domain], domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def check_version(schema: OpSchema, opset: int) -> None:
    """Refuses an operator of an early opset if its meaning has changed since."""
    if schema.domain or opset >= LEAST_OPSET:
        return
    later = find_schema("", schema.name, {"": LEAST_OPSET + 2})
    if later is None or later.since_version != schema.since_version:
        raise UnsupportedError(f"of opset {opset}")


def checked_attributes(
    schema: OpSchema, node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]
) -> dict[str, onnx.AttributeProto]:
    """Checks a node against its schema, and adds the defaults to its attributes."""
    expect(
        schema.min_input <= len(node.input) <= schema.max_input
        and schema.min_output <= len(node.output) <= schema.max_output,
        f"cannot have {len(node.input)} inputs and {len(node.output)} outputs",
    )
    parameters, declared = schema.inputs, schema.attributes
    for number, name in enumerate(node.input):
        parameter = parameters[min(number, len(parameters) - 1)]
        if not name and parameter.option != OpSchema.FormalParameterOption.Optional:
            raise ModelError(f"lacks its input `{parameter.name}`")
    for name, attribute in given.items():
        if name not in declared and not name.startswith("_"):
            raise ModelError(f"has no attribute {name!r} in this opset")
        if name in declared and attribute.type != (wanted := int(declared[name].type)):  # type: ignore[call-overload]
            kind = onnx.AttributeProto.AttributeType.Name(wanted).lower()
            raise ModelError(f"attribute `{name}` should be of type {kind}")
    for name, rule in declared.items():
        expect(name in given or not rule.required, f"lacks its attribute `{name}`")
    defaults = {name: rule.default_value for name, rule in declared.items()}
    return {**{name: value for name, value in defaults.items() if value.type}, **given}


def function_body(
    schema: OpSchema,
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Value | None],
    opset: int,
) -> onnx.FunctionProto:
    """Returns a composite operator's body, which may depend on attributes and input types."""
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
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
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
