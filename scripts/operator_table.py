"""Prints docs/operators.md from the operators' declarations. `make docs` runs it."""

from collections.abc import Iterable

from roundel.ir import DType
from roundel.kernels.lowering import EXPRESSIONS, RULES
from roundel.ops import OPERATORS, Operator
from roundel.ops.composite.base import Composite
from roundel.ops.composite.stablehlo_case import StablehloCase
from roundel.ops.control.control_flow import CompositeCall
from roundel.ops.control.custom_call import CallCustom
from roundel.ops.control.dimensions import ReadDims
from roundel.ops.control.hash_tables import TableHandling
from roundel.ops.control.variables import VarHandle
from roundel.ops.core.checks import CARRIED_TYPES, MOVABLE_TYPES
from roundel.ops.core.declaration import Arity, TypeSignature, types_of

INTRODUCTION = """\
# Operators

Generated from the declarations by `make docs`. [Arithmetic](arithmetic.md) says how quantized and
hybrid operators compute, and which encodings a constant may have.

**Types** lists each combination that runs, as inputs → outputs. `a/b` is either type, and `T` is
one type throughout. *any* is {movable}. An input marked ? is optional, … stands for any number,
and one marked \\* decides a shape: unless it is a constant, the host reads it on each run.

Any other operator, or other types, can be loaded, inspected and saved; a `Session` refuses the
model and lists them all. [Training](training.md) can pass through an operator that has a
**derivative**, in float32. An **inlined** operator is replaced by the others that define it, so
their types and derivatives are what counts: see [TFLite files](tflite.md#what-converters-write).

| Operator | Inputs | Types | Engines | Derivative | Meaning |
|---|---|---|---|---|---|"""
_MARKS = {Arity.REQUIRED: "", Arity.OPTIONAL: "?", Arity.VARIADIC: "…"}
#: Longer lists of inputs are shown by their distinct types alone.
_MOST_INPUTS_SHOWN = 6


def format_types(dtypes: Iterable[DType]) -> str:
    unique = list(dict.fromkeys(dtypes))
    if set(unique) >= set(MOVABLE_TYPES):
        return "*any*/string" if DType.STRING in unique else "*any*"
    short = {"float": "f", "uint": "u", "int": "i", "complex": "c"}
    kinds = ((str(dtype), dtype.rstrip("0123456789")) for dtype in unique)
    return "/".join(name.replace(kind, short.get(kind, kind)) for name, kind in kinds)


def combinations(declaration: type[Operator]) -> str:
    """Formats the type signatures, merging those that differ in one type into one with a `T`."""
    inputs, outputs = len(declaration.declared_inputs), declaration.output_count

    def entries(signature: TypeSignature) -> list[str]:
        count = inputs + (max(len(signature) - inputs, 1) if outputs != 0 else 0)
        return [format_types(types_of(signature, entry)) for entry in range(count)]

    def format_row(parts: Iterable[str]) -> str:
        before, after = list(parts)[:inputs], list(parts)[inputs:]
        shown = before if inputs <= _MOST_INPUTS_SHOWN else dict.fromkeys(before)
        return " → ".join(filter(None, (" ".join(shown), " ".join(after))))

    rows = [entries(signature) for signature in declaration.signatures]
    names = {format_types([dtype]): dtype for dtype in CARRIED_TYPES}
    patterns: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        for name in dict.fromkeys(part for part in row if part in names):
            patterns.setdefault(tuple("T" if part == name else part for part in row), []).append(
                name
            )
    phrases = []
    for pattern, kinds in sorted(patterns.items(), key=lambda item: -len(item[1])):
        instances = {kind: [kind if part == "T" else part for part in pattern] for kind in kinds}
        left = [kind for kind, row in instances.items() if row in rows]
        if len(left) > 1:
            rows = [row for row in rows if row not in instances.values()]
            phrases.append(
                f"{format_row(pattern)} for T in {format_types(names[kind] for kind in left)}"
            )
    return "<br>".join([*phrases, *map(format_row, rows)])


def engines(declaration: type[Operator]) -> str:
    has_strings = any(
        DType.STRING in types_of(signature, entry)
        for signature in declaration.signatures
        for entry in range(len(signature))
    )
    if issubclass(declaration, Composite | CompositeCall | StablehloCase):
        return "both, inlined"
    compiled = declaration.name in RULES | EXPRESSIONS or declaration.subgraph_options
    if not compiled and not issubclass(declaration, VarHandle | TableHandling):
        return "reference"
    return "both; strings by the reference" if has_strings else "both"


def row(declaration: type[Operator]) -> str:
    names = [
        name + ("\\*" if name in declaration.shape_inputs else "") + _MARKS[arity]
        for name, arity in declaration.declared_inputs.items()
    ]
    if len(names) > 2 * _MOST_INPUTS_SHOWN:
        names = [f"TFLite's {len(names)}"]
    meaning = (declaration.__doc__ or "").splitlines()[0].replace("*", "\\*").replace("|", "\\|")
    cells = declaration.name, ", ".join(names), combinations(declaration), engines(declaration)
    derivative = "yes" if declaration.defines("vjp") or declaration.defines("decompose") else ""
    return f"| {' | '.join([*cells, derivative, meaning])} |"


if __name__ == "__main__":
    introduction = INTRODUCTION.format(movable=", ".join(MOVABLE_TYPES))
    print(
        introduction,
        *(
            row(OPERATORS[name])
            for name in sorted(OPERATORS.keys() - {ReadDims.name, CallCustom.name})
        ),
        sep="\n",
    )
