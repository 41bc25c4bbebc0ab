"""Defines an operator's signature, and looks it up in the table of `standard_operators`.

With that table, a model of such operators is read without importing the `onnx` package.
"""

from typing import Any, NamedTuple

from roundel.formats.onnx.standard_operators import OPERATORS


class AttributeRule(NamedTuple):
    #: An `AttributeProto.AttributeType`.
    type: int
    is_required: bool
    #: A number, a string or a list of them, or None if there is no default.
    default: Any


class Schema(NamedTuple):
    """One version of an operator's signature."""

    domain: str
    name: str
    since_version: int
    #: The least and the greatest number of inputs, and of outputs.
    input_counts: list[int]
    output_counts: list[int]
    #: Whether each input is optional, by its name. The last stands for any further ones.
    inputs: dict[str, bool]
    attributes: dict[str, AttributeRule]
    #: Whether ONNX defines it by a function of other operators.
    has_body: bool


def look_up(op: str, opset: int) -> Schema | None:
    """Returns the schema of a standard operator in an opset up to the table's `OPSET`."""
    for fields in reversed(OPERATORS.get(op, ())):
        if (schema := Schema("", op, *fields)).since_version <= opset:
            rules = {name: AttributeRule(*rule) for name, rule in schema.attributes.items()}
            return schema._replace(attributes=rules)
    return None


def to_row(schema: Schema) -> tuple[Any, ...]:
    """Returns a schema as the table holds it."""
    rules: Any = {name: tuple(rule) for name, rule in schema.attributes.items()}
    return schema._replace(attributes=rules)[2:]
