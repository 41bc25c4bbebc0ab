"""Registers each of onnxruntime's operators with its signature, which `onnx` does not know."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from roundel.errors import UnsupportedError
from roundel.formats.onnx import schema_table
from roundel.formats.onnx.control.sequences import as_tensor
from roundel.formats.onnx.converters import CONVERTERS
from roundel.formats.onnx.messages import protos
from roundel.formats.onnx.registry import HALVES, Converter, OnnxNode, Widening
from roundel.formats.onnx.schema_table import AttributeRule, Schema
from roundel.ir import Dim
from roundel.ir.dims import format_shape
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

MICROSOFT = "com.microsoft"
#: The opset of the standard operators that `standard` applies.
_OPSET = 21
_MAX_INPUTS = 2**31 - 1

_Kind = protos.AttributeProto
_KINDS: dict[object, int] = {
    int: _Kind.INT,
    float: _Kind.FLOAT,
    str: _Kind.STRING,
    list[int]: _Kind.INTS,
    list[float]: _Kind.FLOATS,
    list[str]: _Kind.STRINGS,
}


class Contrib(NamedTuple):
    schema: Schema
    converter: Converter


#: By domain and name.
CONTRIB: dict[tuple[str, str], Contrib] = {}

_Function = TypeVar("_Function", bound=Callable[..., Value | Sequence[Value]])


def required(kind: object) -> AttributeRule:
    return AttributeRule(_KINDS[kind], True, None)


def _rule(given: Any) -> AttributeRule:
    if isinstance(given, AttributeRule):
        return given
    if given in _KINDS:
        return AttributeRule(_KINDS[given], False, None)
    return AttributeRule(_KINDS[type(given)], False, given)


def contributes(
    op: str,
    inputs: str,
    attributes: dict[str, Any] | None = None,
    *,
    outputs: int = 1,
    domain: str = MICROSOFT,
    widening: Widening = HALVES,
    takes_scales: bool = False,
) -> Callable[[_Function], _Function]:
    """Registers a converter, which gets None for each input that is left out.

    In `inputs`, a `?` marks an optional one and a `*` one that repeats. An attribute is given by
    its default, by its type if it has none, or by `required`.
    """
    names = inputs.split()
    optional = {name.rstrip("?*"): name[-1] in "?*" for name in names}
    least = max(n for n, name in enumerate(names, 1) if not name.endswith("?"))
    most = _MAX_INPUTS if inputs.endswith("*") else len(names)
    rules = {name: _rule(given) for name, given in (attributes or {}).items()}
    schema = Schema(domain, op, 1, [least, most], [1, outputs], optional, rules, False)

    def register(function: _Function) -> _Function:
        def convert(node: OnnxNode, *given: Value | None) -> Value | Sequence[Value]:
            return function(node, *given, *[None] * (len(names) - len(given)))

        CONTRIB[domain, op] = Contrib(schema, Converter(convert, widening, takes_scales))
        return function

    return register


def standard_node(node: OnnxNode, op: str, **attributes: Any) -> OnnxNode:
    """Returns a node of a standard operator, with its defaults for the attributes not given."""
    schema = schema_table.look_up(op, _OPSET)
    assert schema is not None
    rules = schema.attributes.items()
    defaults = {name: rule.default for name, rule in rules if rule.default is not None}
    return OnnxNode(node.builder, op, _OPSET, defaults | attributes)


def standard(node: OnnxNode, op: str, *inputs: Value | None, **attributes: Any) -> Value:
    """Applies a standard operator, and returns its first output."""
    result = CONVERTERS[op].convert(standard_node(node, op, **attributes), *inputs)
    return as_tensor(result[0] if isinstance(result, Sequence) else result)


def expect_shape(role: str, x: Value | None, *shape: Dim) -> None:
    """Checks the shape of an input, if it is there."""
    if x is not None:
        expect(
            x.rank == len(shape) and all(map(must_equal, x.shape, shape)),
            f"its {role} {x.tensor} should have the shape {format_shape(shape)}",
        )


def plus(x: Value, addend: Value | None) -> Value:
    return x + addend if addend else x


def plus_bias(x: Value, bias: Value | None) -> Value:
    """Adds a vector, if there is one, along the last axis."""
    expect_shape("bias", bias, x.shape[-1])
    return plus(x, bias)


def refuse_inputs(**inputs: Value | None) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"with the input `{name}`")
