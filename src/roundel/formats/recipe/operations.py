"""Converts between the options of a recipe's operations and those of nodes."""

from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.formats.flatbuffer.schema import field_types
from roundel.formats.recipe import custom, language
from roundel.formats.recipe.fillers import from_base64, to_base64
from roundel.formats.recipe.grammar import Message
from roundel.formats.recipe.language import NO_TABLE, OperatorSyntax
from roundel.formats.recipe.records import blank_record, read_record, typed_array, write_record
from roundel.ir import DType, Node, Record


def _field_for(table: str, syntax: OperatorSyntax) -> str:
    return syntax.field if table == syntax.table else language.TABLE_FIELDS[table]


def read_options(operation: Message, syntax: OperatorSyntax) -> Record | None:
    table = operation.options_table or syntax.table or NO_TABLE
    if table != NO_TABLE and table not in language.TABLE_FIELDS:
        raise ModelError(f"there is no options table {table!r:.60}")
    field = "" if table == NO_TABLE else _field_for(table, syntax)
    known = custom.KNOWN.get(operation.custom_code) if syntax.op == "CUSTOM" else None
    _refuse_stray_options(operation, field or (known.field if known else ""))
    if not field or (syntax.op in language.OPTIONAL_TABLES and not operation.HasField(field)):
        return None
    return read_record(table, getattr(operation, field))


def _refuse_stray_options(operation: Message, own: str) -> None:
    """Refuses another operator's options unless they set nothing. ONE ignores them."""
    for field, options in operation.ListFields():
        foreign = field.name.endswith("_options") and field.name not in (own, "custom_options")
        if foreign and any(value != option.default_value for option, value in options.ListFields()):
            raise ModelError(
                f"`{field.name}` belongs to another operator", remedy=f"use `{own}`" if own else ""
            )


def read_extras(operation: Message, op: str) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    stored = from_base64(operation.custom_options.base64)
    known = op == "CUSTOM" and operation.custom_code in custom.KNOWN
    if known and not operation.HasField("custom_options"):
        stored = custom.encode_options(operation)
    if stored:
        extras["custom_options"] = np.frombuffer(stored, np.uint8)
    if number := operation.custom_options_format:
        checked = typed_array("custom_options_format", [number], np.dtype(np.int8))
        extras["custom_options_format"] = checked.item()
    if operation.mutating_variable_inputs:
        extras["mutating_variable_inputs"] = np.array(operation.mutating_variable_inputs, bool)
    if operation.debug_metadata_index != -1:
        extras["debug_metadata_index"] = operation.debug_metadata_index
    return extras


def write_options(node: Node, operation: Message, *, lossless: bool, tflchef: bool) -> None:
    syntax = language.syntax_of(node.op)
    options = node.options if lossless else _essential_options(node, operation, syntax)
    optional = node.op in language.OPTIONAL_TABLES
    if options is None:
        if syntax.table and not optional:
            operation.options_table = NO_TABLE
        return
    if options.table != syntax.table:
        operation.options_table = options.table
    # ONE's language has no field for some of the tables that hold nothing.
    if optional or blank_record(options.table).fields:
        message = getattr(operation, _field_for(options.table, syntax))
        write_record(options, message, tflchef=tflchef)


def _essential_options(node: Node, operation: Message, syntax: OperatorSyntax) -> Record | None:
    """Returns equivalent options that use as few as possible of the fields that ONE lacks."""
    if node.options is None or not blank_record(node.options.table).fields:
        if syntax.table is None or node.op in language.OPTIONAL_TABLES:
            return None
        implied = read_record(syntax.table, getattr(operation, syntax.field))
        blank = blank_record(syntax.table)
        same = all(np.array_equal(implied.fields[n], v) for n, v in blank.fields.items())
        return blank if same else None
    fields = dict(node.options.fields)
    fields.pop("quantized_bias_type", None)
    if not any(tensor.dtype is DType.INT16 for tensor in node.operands):
        fields.pop("pot_scale_int16", None)
    for name, (_, is_vector) in field_types(node.options.table).items():
        if is_vector and fields.get(name) is None:
            fields[name] = ()
    return Record(node.options.table, fields)


def write_extras(node: Node, operation: Message, *, lossless: bool) -> None:
    stored = bytes(node.extras.get("custom_options", b""))
    known = node.op == "CUSTOM" and node.custom_code in custom.KNOWN
    described = known and custom.describe_options(operation, stored, same_bytes=lossless)
    if (known or stored) and not described:
        operation.custom_options.SetInParent()
        operation.custom_options.base64.extend(to_base64(stored))
    if "custom_options_format" in node.extras:
        operation.custom_options_format = node.extras["custom_options_format"]
    if lossless:
        mutating = node.extras.get("mutating_variable_inputs", ())
        operation.mutating_variable_inputs.extend(map(bool, mutating))
        if "debug_metadata_index" in node.extras:
            operation.debug_metadata_index = node.extras["debug_metadata_index"]
