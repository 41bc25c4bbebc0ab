"""Builds the recipe language's protobuf messages from the schema, and parses and prints them."""

import io
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from roundel.errors import FileError
from roundel.formats.content import Content, as_stream
from roundel.formats.flatbuffer import schema
from roundel.formats.recipe import language

#: An instance of one of the classes that are made here at run time.
Message: TypeAlias = Any

# The library takes quadratic time to unescape a run of backslashes.
MAX_BACKSLASHES = 1000


class _Field(NamedTuple):
    name: str
    #: One of protobuf's scalar types, or the name of a message or an enumeration.
    type: str
    repeated: bool = False
    default: object = None


_GRAPH = [
    _Field("operand", "Operand", repeated=True),
    _Field("operation", "Operation", repeated=True),
    _Field("input", "string", repeated=True),
    _Field("output", "string", repeated=True),
    _Field("name", "string"),
    _Field("debug_metadata_index", "int32", default=-1),
]
_MESSAGES = {
    "ModelRecipe": [
        *_GRAPH,
        _Field("version", "uint32", default=1),
        _Field("graph", "Graph", repeated=True),
        _Field("signature_def", "SignatureDef", repeated=True),
        _Field("ext_offset", "bool"),
        _Field("description", "string", default=language.DEFAULT_DESCRIPTION),
        _Field("metadata", "NamedBytes", repeated=True),
        _Field("attachment", "NamedBytes", repeated=True),
    ],
    "Graph": _GRAPH,
    "Operand": [
        _Field("name", "string"),
        _Field("type", "TensorType"),
        _Field("shape", "TensorShape"),
        _Field("filler", "TensorFiller"),
        _Field("quant", "TensorQuantization"),
        _Field("sparsity", "TensorSparsity"),
        _Field("is_variable", "bool"),
        _Field("shape_signature", "Dims"),
        _Field("make_sparse", "bool"),
        *(_Field(field, table) for table, field in language.DETAIL_FIELDS.items()),
        _Field("tensor_name", "string"),
        _Field("has_rank", "bool"),
        _Field("compression_type", "CompressionType"),
        _Field("variant_tensor", "VariantSubType", repeated=True),
    ],
    "Operation": [
        _Field("type", "string"),
        _Field("input", "string", repeated=True),
        _Field("output", "string", repeated=True),
        _Field("version", "int32", default=1),
        _Field("custom_code", "string"),
        *(_Field(s.field, s.table) for s in language.OPERATOR_SYNTAX.values() if s.table),
        _Field("all_options", "ReducerOptions"),
        _Field("matmul_options", "MatMulOptions"),
        _Field("max_pool_with_argmax_options", "MaxPoolWithArgmaxOptions"),
        _Field("intermediate", "string", repeated=True),
        _Field("options_table", "string"),
        _Field("exact_version", "int32"),
        _Field("custom_options", "Bytes"),
        _Field("custom_options_format", "int32"),
        _Field("mutating_variable_inputs", "bool", repeated=True),
        _Field("debug_metadata_index", "int32", default=-1),
    ],
    "TensorShape": [_Field("dim", "uint32", repeated=True)],
    "Dims": [_Field("dim", "int32", repeated=True)],
    "TensorFiller": [_Field("tag", "string"), _Field("arg", "string", repeated=True)],
    "TensorQuantization": [
        *(_Field(name, "float", repeated=True) for name in ("min", "max", "scale")),
        _Field("zero_point", "int64", repeated=True),
        _Field("quantized_dimension", "int32"),
    ],
    "TensorSparsity": [
        _Field("traversal_order", "Dims"),
        _Field("block_map", "Dims"),
        _Field("dim_metadata", "DimMetaData", repeated=True),
    ],
    "DimMetaData": [
        _Field("format", "DimensionType"),
        _Field("dense_size", "int32"),
        _Field("array_segments", "IndexVec"),
        _Field("array_indices", "IndexVec"),
    ],
    "IndexVec": [_Field("dim", "int32", repeated=True), _Field("type", "SparseIndexVecType")],
    "SignatureDef": [
        _Field("inputs", "TensorMap", repeated=True),
        _Field("outputs", "TensorMap", repeated=True),
        _Field("signature_key", "string"),
        _Field("subgraph_index", "uint32"),
    ],
    "TensorMap": [
        _Field("name", "string"),
        _Field("tensor", "string"),
        _Field("tensor_index", "uint32"),
    ],
    "MatMulOptions": [_Field("transpose_a", "bool"), _Field("transpose_b", "bool")],
    "MaxPoolWithArgmaxOptions": [
        _Field("padding", "Padding", default="VALID"),
        *(
            _Field(name, "int32", default=1)
            for name in ("stride_w", "stride_h", "filter_width", "filter_height")
        ),
        _Field("output_type", "TensorType", default="INT64"),
        _Field("include_batch_in_index", "bool"),
    ],
    "Bytes": [_Field("base64", "string", repeated=True)],
    "NamedBytes": [_Field("name", "string"), _Field("base64", "string", repeated=True)],
}
_ENUMS = {
    name: schema.enum_codes(name)
    for name in ("CompressionType", "DimensionType", *language.OPTION_ENUMS.values())
} | {
    "SparseIndexVecType": {"SparseIdxVecType_NONE": 0, "INT32VEC": 1, "UINT16VEC": 2, "UINT8VEC": 3}
}
_SCALARS = {
    "bytes": "bytes",
    "float32": "float",
    "int8": "int32",
    "uint8": "uint32",
}


def _table_fields(table: str) -> Iterator[_Field]:
    blank = schema.to_record(schema.object_class(table)()).fields
    defaults = language.OPTION_DEFAULTS.get(table, {})
    for name, (dtype, is_vector) in schema.field_types(table).items():
        kind, default = _SCALARS.get(dtype.name, dtype.name), blank[name]
        if dtype.name == "int8" and name in language.OPTION_ENUMS:
            kind = language.OPTION_ENUMS[name]
            default = next(member for member, code in _ENUMS[kind].items() if code == default)
        elif kind == "bool" and not is_vector:
            default = "true" if default else "false"
        default = defaults.get(name, default)
        yield _Field(language.OPTION_NAMES.get(name, name), kind, is_vector, default)
        if name in language.TFLCHEF_OPTION_NAMES:
            yield _Field(language.TFLCHEF_OPTION_NAMES[name], kind, is_vector, default)
    if any(field.is_vector for field in schema.field_types(table).values()):
        yield _Field("absent", "string", repeated=True)


def _describe(field: _Field, number: int) -> Any:
    described = descriptor_pb2.FieldDescriptorProto(name=field.name, number=number)
    described.label = described.LABEL_REPEATED if field.repeated else described.LABEL_OPTIONAL
    if field.type in _ENUMS:
        described.type = described.TYPE_ENUM
        described.type_name = f".{field.type}Scope.{field.type}"
    elif field.type[0].isupper():
        described.type, described.type_name = described.TYPE_MESSAGE, f".{field.type}"
    else:
        described.type = described.Type.Value(f"TYPE_{field.type.upper()}")
    if field.default is not None:
        described.default_value = str(field.default)
    return described


@cache
def _recipe_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="recipe.proto", syntax="proto2")
    for name, members in _ENUMS.items():
        # Members belong to the scope around their enumeration, and several are called NONE.
        enumeration = file.message_type.add(name=f"{name}Scope").enum_type.add(name=name)
        # The first member is the default.
        for member in sorted(members, key=lambda member: members[member] != 0):
            enumeration.value.add(name=member, number=members[member])
    tables = (*language.TABLES, *language.DETAIL_FIELDS, "VariantSubType")
    for name, fields in (_MESSAGES | {t: list(_table_fields(t)) for t in tables}).items():
        described = [_describe(field, number) for number, field in enumerate(fields, 1)]
        file.message_type.add(name=name, field=described)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelRecipe"))


def new_recipe() -> Message:
    return _recipe_class()()


def parse_recipe(content: Content) -> Message:
    recipe = new_recipe()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # The warning is Python's, about an unknown escape, which the library keeps as it is.
            text_format.ParseLines(_lines(content), recipe)
    except text_format.ParseError as error:
        # The library's message holds the place, at times the whole line, and then the cause.
        cause = str(error).split(" : ", 1)[-1].rpartition("': ")[2].removesuffix(".")
        raise FileError(
            f"line {error.GetLine()}, column {error.GetColumn()}: {cause:.200}"
        ) from error
    return recipe


def _lines(content: Content) -> Iterator[str]:
    # A byte that is not UTF-8 becomes an escape, which means that same byte to the parser.
    lines = io.TextIOWrapper(as_stream(content), "utf-8-sig", "backslashreplace")
    for number, line in enumerate(lines, 1):
        if "\\" * (MAX_BACKSLASHES + 1) in line:
            raise FileError(f"line {number} has over {MAX_BACKSLASHES} backslashes in a row")
        yield line.removesuffix("\n")


def print_recipe(recipe: Message, *, compact: bool) -> bytes:
    """Prints a recipe. `compact` puts each list of numbers on one line, which parses faster."""
    text: str = text_format.MessageToString(
        recipe, as_utf8=True, use_short_repeated_primitives=compact
    )
    return text.encode()
