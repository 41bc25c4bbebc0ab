"""Prints an assembly routine as a naked C function, which GCC and Clang both accept."""

from roundel.lang.assembly import (
    Address,
    Condition,
    Instruction,
    Label,
    Operand,
    PostIndexed,
    Register,
    Routine,
    Shifted,
)

#: A naked function has no frame, and its arguments are only in r0 to r3. Code that a compiler puts
#: before the assembly would overwrite those, or the caller's stack.
NAKED_MACRO = """\
/* Nothing may be added to a routine in assembly: no stack canary, tracing call or counter. */
#if __has_attribute(no_stack_protector)
#define NO_CANARY no_stack_protector
#else
#define NO_CANARY optimize("no-stack-protector")
#endif
#if __has_attribute(no_profile_instrument_function)
#define NO_COUNTERS no_profile_instrument_function
#else
#define NO_COUNTERS
#endif
#if __has_attribute(no_sanitize_coverage)
#define NO_TRACING no_instrument_function, no_sanitize_coverage
#elif defined(__clang__) && __clang_major__ >= 13
#define NO_TRACING no_instrument_function, no_sanitize("coverage")
#else
#define NO_TRACING no_instrument_function
#endif
#define NAKED __attribute__((naked, noinline, NO_CANARY, NO_COUNTERS, NO_TRACING))

/* Assembly comes in strings that are longer than ISO C promises to take. */
#pragma GCC diagnostic ignored "-Woverlength-strings"
"""
_NAMES = {Register("r", 13): "sp", Register("r", 14): "lr", Register("r", 15): "pc"}


def print_routine(routine: Routine, name: str, types: list[str], attributes: str = "") -> str:
    """Returns the routine's definition. `types` are the C types of its parameters."""
    parameters = ",\n    ".join(
        f"__attribute__((unused)) {type} {parameter}".replace("* ", "*")
        for type, parameter in zip(types, routine.parameters, strict=True)
    )
    lines = "\n".join(f'    "{_line(line)}\\n"' for line in routine.lines)
    return (
        f"\n/* {routine.purpose} */\n"
        f"{attributes}NAKED static void {name}(\n    {parameters}) {{\n"
        f"  __asm__ volatile(\n{lines});\n}}"
    )


def _line(line: Instruction | Label) -> str:
    if isinstance(line, Label):
        return f"{line.number}:"
    return f"  {line.mnemonic} {', '.join(map(_format, line.operands))}"


def _format(operand: Operand) -> str:
    match operand:
        case Register(bank, number):
            return _NAMES.get(operand, f"{bank}{number}")
        case Address(base, offset, writeback):
            inside = _format(base) if offset == 0 else f"{_format(base)}, {_format(offset)}"
            return f"[{inside}]!" if writeback else f"[{inside}]"
        case PostIndexed(base, None):
            return f"{_format(base)}!"
        case PostIndexed(base, step):
            return f"[{_format(base)}], #{step}"
        case Shifted(register, kind, bits):
            return f"{_format(register)}, {kind} #{bits}"
        case Label(number, is_ahead):
            return f"{number}{'f' if is_ahead else 'b'}"
        case Condition(name):
            return name
        case frozenset():
            return f"{{{', '.join(map(_format, sorted(operand)))}}}"
    return f"#{operand}"
