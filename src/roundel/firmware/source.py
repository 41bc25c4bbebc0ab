"""Prints NAME.c: the kernels, the constants and the functions that the header declares."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from roundel.errors import shortened
from roundel.firmware.blob import BlobLayout
from roundel.firmware.entry import MACROS, EntryPrinter, stored_type
from roundel.firmware.ethos_u import DRIVER
from roundel.firmware.identity import code_identity
from roundel.firmware.plan import CConstant, ExportPlan, calls_in
from roundel.firmware.provenance import banner
from roundel.firmware.sections import placement
from roundel.firmware.text import comment
from roundel.kernels.lowering.tensor.custom_call import DirectCall
from roundel.lang.c.floats import NO_UNSAFE_MATH
from roundel.lang.c.prelude import Prelude
from roundel.lang.print_c import Unit

#: What compilers define when they may use an extension, by `Isa.features`.
_FEATURE_MACROS = {
    "dsp": "__ARM_FEATURE_DSP",
    "mve": "__ARM_FEATURE_MVE",
    "dotprod": "__ARM_FEATURE_DOTPROD",
    "i8mm": "__ARM_FEATURE_MATMUL_INT8",
}


class CSource(NamedTuple):
    text: str
    blob: bytes | None
    uses_libm: bool
    #: The numbers of the steps that compute in floating point.
    float_steps: list[int]


def print_source(plan: ExportPlan) -> CSource:
    program = plan.static.program
    steps_of: dict[str, dict[int, None]] = defaultdict(dict)
    for number, tree in enumerate(program.calls):
        for call in calls_in(tree):
            if not isinstance(program.kernel_keys[call.function], DirectCall):
                steps_of[call.function][number] = None
    unit, functions = _print_code(plan, steps_of, canonical=False)
    kernels = [
        f"{comment(_purpose(plan, list(steps)))}\n{unit.definitions[name]}"
        for name, steps in steps_of.items()
    ]
    blob = None
    if plan.has_blob:
        layout = BlobLayout(plan)
        constants = [_offsets(layout)]
        canonical, entries = _print_code(plan, steps_of, canonical=True)
        code = [str(canonical.prelude), *constants, *canonical.definitions.values(), *entries]
        identity = code_identity(plan, "\n".join(code))
        functions.append(layout.loader(identity))
        blob = layout.content(identity)
    else:
        # A kernel may have no use for an operand, and compilers warn of an array without one.
        used = set(re.findall(r"\w+", "".join(functions)))
        constants = [_array(plan, c, unit.prelude) for c in plan.arrays if c.name in used]
    sections = [
        banner(plan) + "\n",
        *_requirements(plan),
        NO_UNSAFE_MATH if unit.prelude.has_floats else "",
        f'#include "{plan.name}.h"\n',
        str(unit.prelude),
        *kernels,
        *constants,
        MACROS,
        DRIVER if plan.uses_npu else "",
        *functions,
    ]
    float_steps = {n for name in unit.with_floats for n in steps_of[name]}
    text = "\n".join(filter(None, sections))
    return CSource(text, blob, unit.prelude.uses_libm, sorted(float_steps))


def _print_code(
    plan: ExportPlan, kernels: Iterable[str], *, canonical: bool
) -> tuple[Unit, list[str]]:
    """Returns the printed kernels, and the public functions that call them."""
    used = [plan.static.program.kernels[name] for name in kernels]
    place = "" if canonical else f"{placement(plan, 'KERNELS')}\n"
    features = plan.target.isa.features
    unit = Unit(used, _read_only(plan), features, canonical=canonical, attributes=place)
    unit.prelude.table_attributes = "" if canonical else f"{placement(plan, 'WEIGHTS')} "
    entry = EntryPrinter(plan, unit)
    functions = [place + entry.run(), *([entry.reset()] if plan.state else [])]
    if plan.has_blob:
        unit.prelude.library("memcpy")
    return unit, functions


def _read_only(plan: ExportPlan) -> dict[str, set[str]]:
    """Returns, for each kernel, the parameters that are ever given a constant."""
    program = plan.static.program
    found: dict[str, set[str]] = defaultdict(set)
    for call in (call for tree in program.calls for call in calls_in(tree)):
        bound = zip(call.buffers, program.kernels[call.function].parameters, strict=False)
        found[call.function].update(p.name for (tensor, _), p in bound if tensor in plan.constants)
    return found


def _purpose(plan: ExportPlan, steps: list[int]) -> str:
    operators = dict.fromkeys(name for n in steps for name in plan.manifest.steps[n].operators)
    numbers = shortened(", ".join(map(str, steps)), 60)
    noun = "steps" if len(steps) > 1 else "step"
    return f"For {noun} {numbers}: {shortened(', '.join(operators), 120)}."


def _requirements(plan: ExportPlan) -> Iterator[str]:
    target = plan.target
    macros = [_FEATURE_MACROS.get(name, f"__{name.upper()}__") for name in target.isa.features]
    if target.isa.architecture == "aarch64":
        macros.append("__aarch64__")
    if macros:
        lacking = " || ".join(f"!defined({macro})" for macro in macros)
        if target.isa.c_flags:
            remedy = f"add {' '.join(target.isa.c_flags)}"
        elif "mve" in target.isa.features:
            remedy = "check -mcpu, and that -mfloat-abi is hard or softfp, as Helium needs"
        else:
            remedy = "check the compiler and its -mcpu"
        yield f'#if {lacking}\n#error "this file is for {target.isa.name}: {remedy}"\n#endif\n'
    yield (
        "#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__\n"
        '#error "the weights are packed for a little-endian CPU"\n#endif\n'
        "#if defined(__INT_MAX__) && __INT_MAX__ < 0x7fffffff\n"
        '#error "this file needs an int of 32 bits"\n#endif\n'
    )


def _array(plan: ExportPlan, constant: CConstant, prelude: Prelude) -> str:
    type = stored_type(constant)
    stored = f"int{type.bits}" if type.is_signed else f"uint{type.bits}"
    flat = np.ascontiguousarray(constant.value).reshape(-1)
    flat = flat if type.is_float else flat.view(stored)
    if type.bits <= 16:
        entries = list(map(str, flat.tolist()))
    elif type.bits == 32 and type.is_float and np.isfinite(flat).all():
        entries = [f"{shortest}f" for shortest in flat.astype(str).tolist()]
    else:
        entries = [prelude.number(type, number) for number in flat.tolist()]
    entries = entries or ["0"]
    per_row = max(96 // (max(map(len, entries)) + 2), 1)
    rows = (
        ", ".join(entries[first : first + per_row]) for first in range(0, len(entries), per_row)
    )
    origin = f"{comment(repr(shortened(constant.origin, 80)))}\n" if constant.origin else ""
    place = placement(plan, "WEIGHTS")
    head = f"{place} static const {prelude.type(type)} {constant.name}[{len(entries)}]"
    body = ",\n    ".join(rows)
    gap = "\n    " if len(body) > 30 else ""
    return f"{origin}{head} ALIGNED({plan.target.options.alignment}) = {{{gap}{body}}};\n"


def _offsets(layout: BlobLayout) -> str:
    lines = "".join(f"#define {name} {offset}\n" for name, offset in layout.offsets.items())
    return f"/* Where each constant is in the blob. */\n{lines}" if lines else ""
