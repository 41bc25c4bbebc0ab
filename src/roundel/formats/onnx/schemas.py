"""Looks up an operator's signature, defaults and function body, and checks nodes against them.

Standard operators are in `schema_table`. Only the rest need `definitions`, which imports `onnx`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.onnx import schema_table, standard_operators
from roundel.formats.onnx.document import text
from roundel.formats.onnx.messages import ATTRIBUTE_FIELDS, protos
from roundel.formats.onnx.schema_table import AttributeRule
from roundel.formats.onnx.schema_table import Schema as Schema
from roundel.ir.locks import importing
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

LEAST_OPSET = 7


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Sequence[protos.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def check_opset(opset: int) -> None:
    """Refuses a standard opset that is newer than both the table and the `onnx` package."""
    if opset > standard_operators.OPSET:
        with importing():
            from roundel.formats.onnx import definitions

        definitions.check_opset(opset)


def find_schema(domain: str, op: str, opsets: Mapping[str, int]) -> Schema | None:
    if not 0 < (opset := opsets.get(domain, 0)) < 2**31:
        return None
    if not domain and opset <= standard_operators.OPSET:
        return schema_table.look_up(op, opset)
    with importing():
        from roundel.formats.onnx import definitions

    return definitions.find_schema(domain, op, opset)


def check_version(schema: Schema, opset: int) -> None:
    """Refuses an operator of an early opset if its meaning has changed since."""
    if schema.domain or opset >= LEAST_OPSET:
        return
    later = find_schema("", schema.name, {"": LEAST_OPSET + 2})
    if later is None or later.since_version != schema.since_version:
        raise UnsupportedError(f"of opset {opset}")


def checked_attributes(
    schema: Schema, node: protos.NodeProto, given: Mapping[str, protos.AttributeProto]
) -> dict[str, protos.AttributeProto]:
    """Checks a node against its schema, and adds the defaults to its attributes."""
    (min_inputs, max_inputs), (min_outputs, max_outputs) = schema.input_counts, schema.output_counts
    expect(
        min_inputs <= len(node.input) <= max_inputs
        and min_outputs <= len(node.output) <= max_outputs,
        f"cannot have {len(node.input)} inputs and {len(node.output)} outputs",
    )
    parameters, declared = list(schema.inputs.items()), schema.attributes
    for number, name in enumerate(node.input):
        parameter, is_optional = parameters[min(number, len(parameters) - 1)]
        if not name and not is_optional:
            raise ModelError(f"lacks its input `{parameter}`")
    for name, attribute in given.items():
        if name not in declared and not name.startswith("_"):
            raise ModelError(f"has no attribute {name!r} in this opset")
        if name in declared and attribute.type != (wanted := declared[name].type):
            kind = protos.AttributeProto.AttributeType.Name(wanted).lower()
            raise ModelError(f"attribute `{name}` should be of type {kind}")
    defaults = {}
    for name, rule in declared.items():
        if name not in given:
            expect(not rule.is_required, f"lacks its attribute `{name}`")
            if rule.default is not None:
                defaults[name] = _default_attribute(name, rule)
    return {**defaults, **given}


def _default_attribute(name: str, rule: AttributeRule) -> protos.AttributeProto:
    def encoded(value: object) -> object:
        return value.encode() if isinstance(value, str) else value

    is_list = isinstance(rule.default, list)
    value = list(map(encoded, rule.default)) if is_list else encoded(rule.default)
    fields: dict[str, Any] = {"type": rule.type, ATTRIBUTE_FIELDS[rule.type]: value}
    return protos.AttributeProto(name=name, **fields)


def function_body(
    schema: Schema,
    node: protos.NodeProto,
    attributes: Mapping[str, protos.AttributeProto],
    inputs: Sequence[Value | None],
    opset: int,
) -> protos.FunctionProto:
    """Returns a composite operator's body, which may depend on attributes and input types."""
    with importing():
        from roundel.formats.onnx import definitions

    return definitions.function_body(schema.name, schema.domain, node, attributes, inputs, opset)
