"""Prints the macros with which a build places the weights, kernels and arena in linker sections."""

from roundel.firmware.plan import ExportPlan
from roundel.firmware.text import comment

#: What can be placed, by the word in its macros' names.
PLACED = {"WEIGHTS": "the weights", "KERNELS": "the kernels' code", "ARENA": "the arena"}


def placement(plan: ExportPlan, part: str) -> str:
    """Returns the macro that goes before a definition."""
    return f"{plan.macro}_PLACE_{part}"


def print_placements(plan: ExportPlan) -> str:
    macro, settings = plan.macro, f"{plan.name}-config.h"
    lines = [
        comment(
            f"To choose linker sections, define {macro}_WEIGHTS_SECTION, {macro}_KERNELS_SECTION "
            f'or {macro}_ARENA_SECTION as a name such as ".itcm", in the compiler\'s flags or in '
            f"a file {settings} of your own."
        ),
        f'#ifdef __has_include\n#if __has_include("{settings}")\n#include "{settings}"',
        "#endif\n#endif",
    ]
    for part in PLACED:
        section, place = f"{macro}_{part}_SECTION", placement(plan, part)
        lines.append(f"#ifdef {section}\n#define {place} __attribute__((section({section})))")
        lines.append(f"#else\n#define {place}\n#endif")
    return "\n".join(lines)
