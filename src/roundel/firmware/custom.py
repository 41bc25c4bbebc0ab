"""Turns custom operators into calls of the firmware's own functions, and declares those in C.

The functions have the signature of a compiled package's, so one source serves both.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roundel.errors import UnsupportedError
from roundel.firmware.text import comment, name_from
from roundel.formats.package.compiled import CustomCall
from roundel.ir import Model
from roundel.passes.surgery.custom_calls import MAX_RANK, with_calls

#: The name and the number that `nnfw.h` gives each type.
TYPES = {
    "float32": ("FLOAT32", 0),
    "int32": ("INT32", 1),
    "uint8": ("QUANT8_ASYMM", 2),
    "bool": ("BOOL", 3),
    "int64": ("INT64", 5),
    "int8": ("QUANT8_ASYMM_SIGNED", 6),
    "int16": ("QUANT16_SYMM_SIGNED", 7),
    "float16": ("FLOAT16", 100),
    "float64": ("FLOAT64", 101),
    "uint16": ("UINT16", 102),
    "uint32": ("UINT32", 103),
    "uint64": ("UINT64", 104),
    "complex64": ("COMPLEX64", 105),
    "complex128": ("COMPLEX128", 106),
}


class UserCall(NamedTuple):
    """A call of the user's function NAME_`suffix`. Its handle starts with the options."""

    suffix: str
    call: CustomCall


def with_user_calls(model: Model) -> Model:
    suffixes: dict[str, str] = {}
    numbers: dict[CustomCall, int] = {}

    def describe(call: CustomCall) -> tuple[bytes, UserCall]:
        for dtype in {*call.input_dtypes, *call.output_dtypes} - {*TYPES, ""}:
            raise UnsupportedError(f"a function in C cannot be given a tensor of {dtype}")
        if call.code not in suffixes:
            stem = f"custom_{name_from(f'x {call.code}')[2:] or 'operator'}"
            suffixes[call.code] = stem
            while list(suffixes.values()).count(suffixes[call.code]) > 1:
                suffixes[call.code] += "_"
        # The number keeps different calls from being merged as common subexpressions.
        handle = call.options + b"\0%d" % numbers.setdefault(call, len(numbers))
        return handle, UserCall(suffixes[call.code], call)

    return with_calls(model, describe)


def function_names(name: str, callees: Sequence[object]) -> dict[str, str]:
    """Returns the C function for each custom code."""
    return {c.call.code: f"{name}_{c.suffix}" for c in callees if isinstance(c, UserCall)}


def declarations(name: str, callees: Sequence[object]) -> Iterator[str]:
    """Yields the header's sections on the functions that the user defines."""
    functions = function_names(name, callees)
    if not functions:
        return
    enumerators = ",\n".join(f"  NNFW_TYPE_TENSOR_{type} = {n}" for type, n in TYPES.values())
    yield f"""\
#if !defined(ROUNDEL_NNFW_EXPERIMENTAL_H) && !defined(ROUNDEL_CUSTOM_TYPES)
#define ROUNDEL_CUSTOM_TYPES
typedef enum {{
{enumerators}
}} NNFW_TYPE;

typedef struct nnfw_tensorinfo {{
  NNFW_TYPE dtype;
  int32_t rank;
  int32_t dims[{MAX_RANK}];
}} nnfw_tensorinfo;

typedef struct {{
  nnfw_tensorinfo type;
  void *allocation;
}} nnfw_operand;

typedef struct {{
  size_t ninputs;
  nnfw_operand *inputs;
  size_t noutputs;
  nnfw_operand *outputs;
}} nnfw_custom_kernel_params;
#endif"""
    for code, function in functions.items():
        about = comment(
            f"You define this for the custom operator {code[:200]!r}. It fills the outputs, and "
            "must write neither to the inputs nor to the options, which may be in flash. An input "
            "that the model leaves out has a null allocation."
        )
        parameters = "nnfw_custom_kernel_params *params, char *options, size_t option_bytes"
        yield f"{about}\nvoid {function}({parameters});"


def call_statements(
    name: str, callee: UserCall, options: str, operands: Sequence[tuple[str, Sequence[str]]]
) -> Iterator[str]:
    """Yields the lines of a call. `operands` has the address and the sizes of each one present."""
    call, present = callee.call, iter(operands)
    yield "nnfw_operand operands[] = {"
    for dtype in (*call.input_dtypes, *call.output_dtypes):
        address, sizes = next(present) if dtype else ("0", ())
        dims = ", ".join(size if size.isdigit() else f"(int32_t)({size})" for size in sizes)
        type, _ = TYPES[dtype or "float32"]
        yield f"    {{{{NNFW_TYPE_TENSOR_{type}, {len(sizes)}, {{{dims or 0}}}}}, {address}}},"
    yield "};"
    inputs, outputs = len(call.input_dtypes), len(call.output_dtypes)
    fields = f"{inputs}, operands, {outputs}, operands + {inputs}"
    yield f"nnfw_custom_kernel_params params = {{{fields}}};"
    yield f"{name}_{callee.suffix}(&params, (char *){options}, {len(call.options)});"
