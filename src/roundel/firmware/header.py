"""Prints NAME.h, which declares the arena, the inputs and outputs, statuses and functions."""

from collections.abc import Iterator, Mapping, Sequence

from roundel.errors import shortened
from roundel.firmware.blob import BlobLayout, quantized_slots
from roundel.firmware.conversions import print_conversions
from roundel.firmware.custom import declarations
from roundel.firmware.plan import ArenaPort, ExportPlan, Status
from roundel.firmware.provenance import banner, print_provenance
from roundel.firmware.sections import print_placements
from roundel.firmware.sizes import size_functions
from roundel.firmware.text import c_type, comment
from roundel.ir import DType
from roundel.lang.c.prelude import float_literal

_MEANINGS = {
    Status.OK: "",
    Status.BAD_POINTER: "A pointer is null or not aligned, or the weights are not loaded.",
    Status.DAMAGED_WEIGHTS: "The blob is cut short, fails its checksum, or is no blob.",
    Status.FOREIGN_WEIGHTS: "The blob was made for other code, or in another format.",
    Status.BAD_LENGTH: "A length is out of range, or is one that the model cannot take.",
    Status.NPU_FAILED: "The Ethos-U driver reported an error.",
}
_STORAGE = {
    DType.BOOL: " Each is a byte of 0 or 1.",
    DType.FLOAT16: " Each is the bits of a half.",
    DType.BFLOAT16: " Each is the upper half of the bits of a float.",
    DType.COMPLEX64: " Each is two floats, the real part first.",
}


def prototypes(plan: ExportPlan) -> dict[str, str]:
    """Returns the prototypes of the public functions, by the suffixes of their names."""
    name = plan.name
    state = ["void *state"] if plan.state else []
    weights = [f"const {name}_weights *weights"] if plan.has_blob else []
    lengths = [f"int32_t {length.name}" for length in plan.lengths]
    found = {"run": f"int {name}_run({', '.join(['void *arena', *state, *weights, *lengths])})"}
    if plan.state:
        found["reset"] = f"int {name}_reset({', '.join([*state, *weights])})"
    if plan.has_blob:
        found["load"] = f"int {name}_load({name}_weights *weights, const void *blob, size_t size)"
    return found


def print_header(plan: ExportPlan, notes: Sequence[str], variables: Mapping[str, str]) -> str:
    guard = f"ROUNDEL_{plan.macro}_H"
    sections = [
        banner(plan, *notes),
        f"#ifndef {guard}\n#define {guard}",
        "#include <stddef.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        print_provenance(plan),
        print_placements(plan),
        *_memory(plan),
        *_lengths(plan),
        *(_slot(plan, slot) for slot in (*plan.inputs, *plan.outputs)),
        *_variables(plan, variables),
        "\n".join(_statuses(plan)),
        *_functions(plan),
        *declarations(plan.name, plan.callees),
        *print_conversions(plan),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _memory(plan: ExportPlan) -> Iterator[str]:
    macro, best = plan.macro, plan.target.options.alignment
    arena = comment(
        "The arena holds the inputs, the outputs and all scratch. It keeps nothing from one run "
        "to the next, so models that run one at a time may share one. Declare it as",
        f"{macro}_ALIGNED {macro}_PLACE_ARENA static unsigned char arena[{macro}_ARENA_BYTES];",
    )
    yield f"""{arena}
#define {macro}_ARENA_BYTES {plan.arena_bytes}
#define {macro}_ALIGNMENT {plan.alignment}
#if defined(__GNUC__)
#define {macro}_ALIGNED __attribute__((aligned({best})))
#elif defined(_MSC_VER)
#define {macro}_ALIGNED __declspec(align({best}))
#elif defined(__cplusplus)
#define {macro}_ALIGNED alignas({best})
#else
#define {macro}_ALIGNED _Alignas({best})
#endif"""
    if plan.state:
        state = comment("What the model remembers between runs. Declare it as the arena is.")
        yield f"{state}\n#define {macro}_STATE_BYTES {plan.state_bytes}"


def _lengths(plan: ExportPlan) -> Iterator[str]:
    if not plan.lengths:
        return
    conditions = "".join(f" The model needs {guard}." for guard in plan.manifest.guards)
    lines = [
        comment(
            "Each run is given the lengths of the dynamic axes. Tensors are dense in that run's "
            "shapes, which the functions below compute. The macros SHAPE, ELEMENTS and BYTES are "
            f"for the maximum lengths.{conditions}"
        )
    ]
    for length in plan.lengths:
        for end, value in (("MIN", length.least), ("MAX", length.greatest)):
            lines.append(f"#define {plan.macro}_{end}_{length.name.upper()} {value}")
    yield "\n".join(lines)


def _slot(plan: ExportPlan, slot: ArenaPort) -> str:
    port, prefix = slot.port, f"{plan.macro}_{slot.label.upper()}"
    numbers: dict[str, object] = {
        "RANK": len(slot.shape),
        "SHAPE": f"{{{', '.join(map(str, slot.shape or (1,)))}}}",
        "ELEMENTS": slot.elements,
        "BYTES": slot.size,
        "OFFSET": slot.offset,
    }
    about = f"{port._replace(name=shortened(port.name, 200))}.{_STORAGE.get(port.dtype, '')}"
    if port.scale is not None:
        about += " real = scale * (stored - zero point)"
        if not plan.has_blob:
            zero_point = f"({port.zero_point})" if port.zero_point < 0 else port.zero_point
            numbers |= {"SCALE": float_literal(port.scale), "ZERO_POINT": zero_point}
    const = "const " if slot.label.startswith("output") else ""
    pointer = f"{const}{c_type(port.dtype)} *"
    return "\n".join(
        [
            comment(about),
            *(f"#define {prefix}_{key} {value}" for key, value in numbers.items()),
            f"static inline {pointer}{plan.name}_{slot.label}({const}void *arena) {{",
            f"  return ({pointer})({const}void *)(({const}char *)arena + {prefix}_OFFSET);",
            "}",
            *size_functions(f"{plan.name}_{slot.label}", port.shape, plan.lengths),
        ]
    )


def _variables(plan: ExportPlan, described: Mapping[str, str]) -> Iterator[str]:
    by_key = {variable.key: variable for variable in plan.state}
    for number, (key, description) in enumerate(described.items()):
        prefix, variable = f"#define {plan.macro}_VARIABLE{number}", by_key[key]
        about = comment(f"In the state: {shortened(description, 200)}.")
        yield f"{about}\n{prefix}_OFFSET {variable.offset}\n{prefix}_BYTES {variable.size}"


def _statuses(plan: ExportPlan) -> Iterator[str]:
    can_occur = {
        Status.DAMAGED_WEIGHTS: plan.has_blob,
        Status.FOREIGN_WEIGHTS: plan.has_blob,
        Status.BAD_LENGTH: bool(plan.lengths),
        Status.NPU_FAILED: plan.uses_npu,
    }
    statuses = [status for status in _MEANINGS if can_occur.get(status, True)]
    entries = [(status.name, status.value, _MEANINGS[status]) for status in statuses]
    for number, problem in enumerate(plan.faults):
        entries.append((f"FAULT_{number}", Status.FAULT + number, f"{shortened(problem, 600)}."))
    yield "enum {"
    for position, (name, value, meaning) in enumerate(entries, 1):
        if meaning:
            yield comment(meaning, indent="  ")
        comma = "," if position < len(entries) else ""
        yield f"  {plan.macro}_{name} = {value}{comma}"
    yield "};"


def _functions(plan: ExportPlan) -> Iterator[str]:
    declared, name, macro = prototypes(plan), plan.name, plan.macro
    if plan.has_blob:
        fields = "".join(
            f"  float {slot.label}_scale;\n  int32_t {slot.label}_zero_point;\n"
            for slot in quantized_slots(plan)
        )
        yield f"#define {macro}_WEIGHTS_BYTES {BlobLayout(plan).size}"
        yield f"typedef struct {{\n  const unsigned char *bytes;\n{fields}}} {name}_weights;"
        about = comment(
            f"Checks the contents of {name}.weights and fills in `weights`. The blob is read where "
            "it lies, so it must be aligned and must stay. `size` may be more than it takes."
        )
        yield f"{about}\n{declared['load']};"
    if plan.state:
        about = comment("Gives the state its first values. Call it before the first run.")
        yield f"{about}\n{declared['reset']};"
    about = comment(
        f"Runs the model on the inputs in the arena, which it may overwrite. Unless it returns "
        f"{macro}_OK, the outputs mean nothing."
    )
    yield f"{about}\n{declared['run']};"
