"""Rewrites the JSON of a `.pt2` file so that PyTorch can load it without running its code.

PyTorch executes the file's guards, evaluates its symbolic sizes as Python, imports the modules
that its tree specs name, calls whatever its nodes name, and pastes its names into generated source.
So the guards and the metadata are dropped, the tree specs are rebuilt from tuples and dicts, and
every other string must match an allowlist. A field that is not known here may only be a word.
"""

import json
import re
from importlib import import_module
from typing import Any

from roundel.errors import FileError, UnsupportedError
from roundel.extras import install_command
from roundel.formats.pytorch.exporter import child_keys

_WORD = re.compile(r"\w*")
#: Text that cannot end the string literal around it, or reach Python's own attributes.
_QUOTABLE = re.compile(r"(?!.*\b__\w+__\b)[\w .,:()*/%+-]*")
_QUOTABLE_FIELDS = (
    *("parameter_name", "buffer_name", "tensor_constant_name"),
    *("as_float", "as_floats", "as_float_lists", "torch_version"),
)
_SIZE_FUNCTIONS = (
    "Integer Rational Add Mul Pow Max Min Abs Mod PythonMod FloorDiv CeilDiv CleanDiv floor "
    "CeilToInt FloorToInt TruncToInt RoundToInt TruncToFloat ToFloat RoundDecimal IntTrueDiv "
    "FloatTrueDiv FloatPow PowByNatural LShift RShift ModularIndexing Where Identity Piecewise "
    "ExprCondPair And Or Not Equality Unequality GreaterThan LessThan StrictGreaterThan "
    "StrictLessThan ceiling OpaqueUnaryFn_sqrt"
)
# SymPy evaluates a string that is any other function's argument.
_SIZE = re.compile(
    r"(Symbol\('[a-z]+\d+'(, [a-z_]+=(True|False))*\)|Float\('[-+.e\d]+'(, precision=\d\d)?\)"
    rf"|({'|'.join(_SIZE_FUNCTIONS.split())})\(|true\b|false\b|-?\d+\b|\)|, )*"
)
_SCALAR_FUNCTION = re.compile(
    r"_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|xor"
    r"|lshift|rshift|getitem)|math\.(trunc|floor|ceil)"
    r"|torch\.(sym_(not|int|float|ite|max|min|sum)|_?sym_sqrt)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_autocast"
    r"|wrap_with_set_grad_enabled)"
)
#: The namespaces of operators that can be exported, and the modules that register them.
_LIBRARIES = {
    "aten": "torch",
    "prims": "torch",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchvision": "torchvision",
}
_OPERATOR = re.compile(rf"torch\.ops\.({'|'.join(_LIBRARIES)})\.(\w+)\.(\w+)")
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
_TREE_SPEC_VERSION = 1


def untrusted(what: str) -> FileError:
    return FileError(
        f"{what}, and loading that could run code",
        remedy="if you trust the file, give --trust-code to roundel convert, or trust_code=True",
    )


def sanitized_program(program: dict[str, Any]) -> dict[str, Any]:
    module = program["graph_module"]
    call = module["module_call_graph"][0]["signature"]
    field_names = module.pop("treespec_namedtuple_fields", {})
    inputs = sum(
        "user_input" in spec or "constant_input" in spec
        for spec in module["signature"]["input_specs"]
    )
    trees = {
        "in_spec": _tuple([_tuple([_LEAF] * inputs), _dict([], [])]),
        "out_spec": _plain_tree(json.loads(call["out_spec"])[1], field_names),
    }
    signature: dict[str, Any] = {"inputs": [], "outputs": []}
    signature |= {name: json.dumps([_TREE_SPEC_VERSION, tree]) for name, tree in trees.items()}
    ranges = program.pop("range_constraints")
    module["module_call_graph"], program["guards_code"] = [], []
    result: dict[str, Any] = sanitized(program)
    result["graph_module"]["module_call_graph"] = [{"fqn": "", "signature": signature}]
    result["range_constraints"] = sanitized_table(ranges)
    return result


def sanitized_table(table: dict[str, Any]) -> dict[str, Any]:
    """Sanitizes a mapping whose keys are the names of weights or of sizes."""
    return {_matching(_QUOTABLE, key, "name"): sanitized(value) for key, value in table.items()}


def sanitized(value: Any, field: str = "", *, in_node: bool = False) -> Any:
    if field == "metadata":
        return {}
    if field in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if field in ("target", "as_operator"):
        return _operator(value)
    if field == "expr_str":
        return _matching(_SIZE, value, "size")
    if field in ("name", "as_name") and value is not None:
        return _matching(_WORD, value, "name")
    if isinstance(value, list):
        return [sanitized(item, field, in_node=in_node or field == "nodes") for item in value]
    if isinstance(value, dict):
        # The keys of these tables are the names of tensors, which may equal those of fields.
        is_table = field.endswith("_values")
        return {
            _matching(_WORD, key, "name"): sanitized(item, "" if is_table else key, in_node=in_node)
            for key, item in value.items()
        }
    # The arguments of nodes are the only strings that generated source quotes properly.
    if not isinstance(value, str) or (in_node and field in ("as_string", "as_strings")):
        return value
    return _matching(_QUOTABLE if field in _QUOTABLE_FIELDS else _WORD, value, "name")


def _matching(pattern: re.Pattern[str], text: str, what: str) -> str:
    if not pattern.fullmatch(text):
        raise untrusted(f"it has the {what} {text!r:.80}")
    return text


def _operator(name: str) -> str:
    import torch

    if _SCALAR_FUNCTION.fullmatch(name):
        return name
    if not (parts := _OPERATOR.fullmatch(name)):
        raise untrusted(f"it calls {name!r:.80}")
    library, packet, overload = parts.groups()
    try:
        import_module(_LIBRARIES[library])
    except ImportError as error:
        raise UnsupportedError(
            f"{name} needs {library}, which is not installed",
            remedy=f"add it with: {install_command(library)}",
        ) from error
    operator = getattr(getattr(getattr(torch.ops, library), packet, None), overload, None)
    if operator is None:
        raise UnsupportedError(f"PyTorch {torch.__version__} has no operator {name}")
    # TorchScript's builtins share the namespace, and `save` and `from_file` write files.
    if (
        not isinstance(operator, torch._ops.OpOverload)
        or not torch._C._dispatch_has_kernel(operator.name())
        or any(argument.name == "filename" for argument in operator._schema.arguments)
    ):
        raise untrusted(f"it calls {name!r:.80}")
    return name


def _plain_tree(tree: dict[str, Any], field_names: dict[str, Any]) -> dict[str, Any]:
    """Rebuilds a tree spec from builtin types, so that the outputs' classes need not be there."""
    if tree["type"] is None:
        return _LEAF
    children = [_plain_tree(child, field_names) for child in tree["children_spec"]]
    context = tree["context"]
    if tree["type"] == "collections.namedtuple":
        context = field_names.get(context, {}).get("field_names")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    keys = child_keys(context, len(children))
    return _dict(keys, children) if keys else _tuple(children)


def _tuple(children: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _dict(keys: list[object], children: list[dict[str, Any]]) -> dict[str, Any]:
    plain = [key if isinstance(key, int) else re.sub(r"[^\w.-]", "_", str(key)) for key in keys]
    return {"type": "builtins.dict", "context": json.dumps(plain), "children_spec": children}
