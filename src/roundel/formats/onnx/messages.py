"""Provides ONNX's protobuf messages without importing the rest of the `onnx` package.

That import takes longer than compiling a small model, mostly to register NumPy types that Roundel
does not read. The generated module needs only protobuf, and runs alone. If `onnx` is imported as
well, both share one descriptor pool, and so their messages are interchangeable.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

_NAME = "onnx.onnx_ml_pb2"


def _generated_module() -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = package and PathFinder.find_spec(_NAME, package.submodule_search_locations)
    if not spec or not spec.loader:
        # The package is here already, or is not a folder of modules, as in a frozen application.
        import onnx

        return onnx
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as protos
else:
    protos = _generated_module()

__all__ = ["attribute_value", "protos"]

_Attribute = protos.AttributeProto
#: The field that holds each type of attribute.
ATTRIBUTE_FIELDS: dict[int, str] = {
    _Attribute.FLOAT: "f",
    _Attribute.INT: "i",
    _Attribute.STRING: "s",
    _Attribute.TENSOR: "t",
    _Attribute.GRAPH: "g",
    _Attribute.SPARSE_TENSOR: "sparse_tensor",
    _Attribute.TYPE_PROTO: "tp",
    _Attribute.FLOATS: "floats",
    _Attribute.INTS: "ints",
    _Attribute.STRINGS: "strings",
    _Attribute.TENSORS: "tensors",
    _Attribute.GRAPHS: "graphs",
    _Attribute.SPARSE_TENSORS: "sparse_tensors",
    _Attribute.TYPE_PROTOS: "type_protos",
}


def attribute_value(attribute: protos.AttributeProto) -> object:
    """Returns a number, bytes, a message or a list of them, or None if it has no type."""
    if (field := ATTRIBUTE_FIELDS.get(attribute.type)) is None:
        return None
    value = getattr(attribute, field)
    return list(value) if field != "s" and field.endswith("s") else value
