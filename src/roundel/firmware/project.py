"""Prints an export's example program, main.c, and its CMakeLists.txt."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roundel.firmware.plan import ExportPlan
from roundel.firmware.sections import placement
from roundel.firmware.text import comment, sealed

#: GCC's first scheduling pass spills a tile's accumulators; Clang's unrolling only adds flash.
TUNING = {"GNU": ("-fno-schedule-insns",), "Clang": ("-fno-unroll-loops",)}
_SHOWN = 16


class Platform(NamedTuple):
    """What an example program needs to know of the system that runs it."""

    includes: str
    #: The head of the function that runs the model, and the code after that function.
    opening: str
    ending: str
    has_files: bool
    #: Without printf, it prints through Arduino's Serial.
    has_printf: bool

    def show(self, form: str, *values: str) -> str:
        """Returns C that prints. The format is C's, with its escapes."""
        if self.has_printf:
            return f'printf("{form}"{"".join(f", {value}" for value in values)});'
        texts, printed = re.split("%l?[dgs]", form), []
        for text, value in zip(texts, [*values, ""], strict=True):
            printed += [f'"{text}"'] if text else []
            printed += [f"{value}, 6" if "%g" in form else value] if value else []
        return " ".join(f"Serial.print({item});" for item in printed)


DESKTOP = Platform(
    "#include <stdio.h>\n#include <string.h>", "int main(void)", "", has_files=True, has_printf=True
)


def print_example(plan: ExportPlan, platform: Platform = DESKTOP) -> str:
    name, macro = plan.name, plan.macro
    memory = ["arena"]
    if plan.state:
        memory.append("state")
    if plan.has_blob:
        memory.append("weights")
    buffers = [
        f"{macro}_ALIGNED {placement(plan, 'ARENA')} "
        f"static unsigned char {part.replace('weights', 'blob')}"
        f"[{macro}_{part.upper()}_BYTES];"
        for part in memory
        if part != "weights" or platform.has_files
    ]
    reads_file = plan.has_blob and platform.has_files
    failure = f"%s gave the status %d, which {name}.h explains\\n"
    text = "\n".join(
        [
            comment(f"Runs {name} once on zeros, and prints the first outputs."),
            f'\n{platform.includes}\n\n#include "{name}.h"\n',
            *buffers,
            "\nstatic int failed(const char *what, int status) {",
            f"  {platform.show(failure, 'what', 'status')}",
            "  return 1;\n}\n",
            f"{'int main(int argc, char **argv)' if reads_file else platform.opening} {{",
            *_main(plan, platform, [part.replace("weights", "&weights") for part in memory]),
            f"  return 0;\n}}\n{platform.ending}",
        ]
    )
    return sealed(text, "/* {} */")


def _main(plan: ExportPlan, platform: Platform, arguments: list[str]) -> Iterator[str]:
    name, macro = plan.name, plan.macro

    def checked(function: str, *given: str) -> str:
        call = f"  status = {name}_{function}({', '.join(given)});"
        return f'{call}\n  if (status != {macro}_OK) return failed("{name}_{function}", status);\n'

    yield "  int status;\n"
    if plan.has_blob and not platform.has_files:
        yield f"  /* Or pass the address of a newer blob in flash. */\n  {name}_weights weights;"
        yield checked("load", "&weights", f"{name}_blob", f"sizeof {name}_blob")
    elif plan.has_blob:
        yield f"""\
  /* On a device, pass the blob's address in flash instead. */
  const char *path = argc > 1 ? argv[1] : "{name}.weights";
  FILE *file = fopen(path, "rb");
  if (!file) {{
    perror(path);
    return 1;
  }}
  size_t size = fread(blob, 1, sizeof blob, file);
  fclose(file);
  {name}_weights weights;"""
        yield checked("load", "&weights", "blob", "size")
    if plan.state:
        yield checked("reset", *arguments[1:])
    yield "  /* Write the inputs anew before each run. */"
    for slot in (slot for slot in plan.inputs if slot.size):
        yield f"  memset({name}_{slot.label}(arena), 0, {macro}_{slot.label.upper()}_BYTES);"
    yield checked("run", *arguments, *(f"{macro}_MAX_{n.name.upper()}" for n in plan.lengths))
    for slot in (slot for slot in plan.outputs if slot.size):
        is_float = slot.port.dtype in ("float32", "float64", "complex64")
        form, type = ("%g", "double") if is_float else ("%ld", "long")
        yield "  " + platform.show(f"{slot.label}:")
        yield f"  for (int i = 0; i < {min(slot.elements, _SHOWN)}; i++) {{"
        yield "    " + platform.show(f" {form}", f"({type}){name}_{slot.label}(arena)[i]")
        ellipsis = " ..." if slot.elements > _SHOWN else ""
        yield "  }\n  " + platform.show(f"{ellipsis}\\n")


def print_cmake(plan: ExportPlan, *, uses_libm: bool, other_sources: Sequence[str] = ()) -> str:
    name, target = plan.name, plan.target
    # CMake keeps such names as `all` and `test` for itself.
    library = f"{name}_model"
    lines = [
        f"# In your project: add_subdirectory(THIS_FOLDER), and link to {library}.",
        "cmake_minimum_required(VERSION 3.13)",
        f"project({library} C)\n",
        f"add_library({library} {' '.join([f'{name}.c', *other_sources])})",
        f"set_target_properties({library} PROPERTIES OUTPUT_NAME {name})",
        f"target_compile_features({library} PUBLIC c_std_99)",
        f'target_include_directories({library} PUBLIC "${{CMAKE_CURRENT_SOURCE_DIR}}")',
    ]
    if target.isa.c_flags:
        lines.append(f"target_compile_options({library} PRIVATE {' '.join(target.isa.c_flags)})")
    if target.isa.architecture in ("thumb", "riscv32"):
        lines.append("# The flags that choose the CPU come from your toolchain file.")
    if target.isa.architecture in ("thumb", "riscv32", "aarch64"):
        for compiler, flags in TUNING.items():
            lines += [
                f'if(CMAKE_C_COMPILER_ID MATCHES "{compiler}")',
                f"  target_compile_options({library} PRIVATE {' '.join(flags)})",
                "endif()",
            ]
    if uses_libm:
        lines += ["if(NOT MSVC)", f"  target_link_libraries({library} PUBLIC m)", "endif()"]
    lines += [
        "\nif(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)",
        "  if(NOT CMAKE_BUILD_TYPE)",
        "    set(CMAKE_BUILD_TYPE Release)",
        "  endif()",
    ]
    # The example cannot link without the functions that the user has yet to supply.
    if not plan.callees:
        lines += [
            "  if(NOT CMAKE_CROSSCOMPILING)",
            f"    add_executable({name}_example main.c)",
            f"    target_link_libraries({name}_example PRIVATE {library})",
            "  endif()",
        ]
    lines.append("endif()\n")
    return sealed("\n".join(lines), "# {}")
