"""Lays an export out as a Zephyr module, an ESP-IDF component, or an Arduino or PlatformIO library.

Each has the sources in src/, a manifest and an example. All but the sources are sealed, so that a
later export keeps the user's edits.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from roundel.errors import OptionError
from roundel.firmware.code import ExportedCode
from roundel.firmware.plan import ExportPlan
from roundel.firmware.project import DESKTOP, TUNING, Platform, print_example
from roundel.firmware.provenance import origin
from roundel.firmware.relocatable.sources import print_image_example
from roundel.firmware.sections import PLACED, placement
from roundel.firmware.text import byte_rows, comment, sealed
from roundel.lang.targets import DEVICES, Target
from roundel.options import one_of

#: The manifests require a version. Which model it is, their descriptions tell.
_VERSION = "1.0.0"
_EMBEDDED = DESKTOP._replace(has_files=False)
_ESP_IDF = _EMBEDDED._replace(
    opening="static int run_model(void)", ending="\nvoid app_main(void) { run_model(); }\n"
)
_ARDUINO = _ESP_IDF._replace(
    includes="#include <Arduino.h>\n#include <string.h>",
    ending="\nvoid setup() { Serial.begin(115200); }\n\n"
    "void loop() {\n  run_model();\n  delay(1000);\n}\n",
    has_printf=False,
)


class _Library(NamedTuple):
    """What the manifests say of an export."""

    code: ExportedCode
    #: The paths of its C files.
    sources: list[str]
    is_image: bool

    @property
    def plan(self) -> ExportPlan:
        return self.code.plan

    @property
    def name(self) -> str:
        """The suffix keeps it apart from the build system's own libraries and options."""
        return f"{self.plan.name}_model"

    @property
    def summary(self) -> str:
        return f"The neural network {self.plan.name}, for {self.plan.target.isa.name}."

    @property
    def description(self) -> str:
        return f"{self.summary} {origin(self.plan)}"

    def example(self, platform: Platform) -> str:
        return (print_image_example if self.is_image else print_example)(self.plan, platform)

    def script(self, *lines: str) -> str:
        """Seals a file whose comments start with #."""
        return sealed("\n".join([f"# {origin(self.plan)}", *lines, ""]), "# {}")


def checked_build_system(name: object, target: Target, model_name: str) -> str:
    spelled = name.strip().lower().replace("_", "-") if isinstance(name, str) else name
    system = one_of("the build system", spelled, list(_LAYOUTS))
    targets = ["portable", "rv32imc"] if system == "esp-idf" else list(DEVICES)
    if target.isa.name not in targets:
        raise OptionError(
            f"{system} does not build code for {target.isa.name}",
            remedy=f"choose the target from {', '.join(targets)}",
        )
    if system in ("arduino", "platformio") and model_name.lower() == "arduino":
        raise OptionError(
            f"{model_name}.h would hide the framework's Arduino.h",
            remedy="choose another name with --name",
        )
    return system


def laid_out(system: str, code: ExportedCode, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the export's `files` as the build system wants them, with those that it adds."""
    plan = code.plan
    moved = {
        f"src/{file}" if file.endswith((".c", ".h")) else file: content
        for file, content in files.items()
        if file not in ("main.c", "CMakeLists.txt")
    }
    if code.blob:
        for suffix, text in _blob_array(plan, code.blob).items():
            moved[f"src/{plan.name}{suffix}"] += text.encode()
    sources = [file for file in moved if file.endswith(".c")]
    added = _LAYOUTS[system](_Library(code, sources, f"{plan.name}.image" in files))
    return moved | {file: text.encode("ascii") for file, text in added.items()}


def _blob_array(plan: ExportPlan, blob: bytes) -> dict[str, str]:
    """Returns what the header and the source gain, by their suffixes."""
    declaration = f"const unsigned char {plan.name}_blob[{plan.macro}_WEIGHTS_BYTES]"
    about = comment(
        f"A copy of {plan.name}.weights, for the firmware to start with. The linker drops it "
        "unless you use it."
    )
    linkage = '#ifdef __cplusplus\nextern "C"\n#else\nextern\n#endif'
    attributes = f"{plan.macro}_ALIGNED {placement(plan, 'WEIGHTS')}"
    return {
        ".h": f"\n{about}\n{linkage}\n{declaration};\n",
        ".c": f"\n{attributes} {declaration} = {{\n{byte_rows(blob)}}};\n",
    }


def _section_options(library: _Library) -> list[str]:
    """Prints a Kconfig option for each section."""
    return [
        f'\nconfig {library.name.upper()}_{part}_SECTION\n\tstring "Linker section of {what}"\n'
        '\tdefault ""'
        for part, what in PLACED.items()
    ]


def _cmake_settings(library: _Library, define: str) -> list[str]:
    """Passes the Kconfig options on by the command `define`, and sets the flags of the kernels."""
    option = f"CONFIG_{library.name.upper()}_${{part}}_SECTION"
    lines = [
        f"foreach(part {' '.join(PLACED)})",
        f'  if(NOT "${{{option}}}" STREQUAL "")',
        f'    {define}{library.plan.macro}_${{part}}_SECTION="${{{option}}}")',
        "  endif()",
        "endforeach()",
        "\n# A source's own flags come last, so the kernels stay fast in a debug build.",
    ]
    for compiler, flags in TUNING.items():
        lines += [
            f'if(CMAKE_C_COMPILER_ID MATCHES "{compiler}")',
            f"  set_source_files_properties(src/{library.plan.name}.c PROPERTIES",
            f'    COMPILE_OPTIONS "{";".join(("-O2", *flags))}")',
            "endif()",
        ]
    return lines


def _zephyr(library: _Library) -> dict[str, str]:
    code, option, script = library.code, library.name.upper(), library.script
    core = code.plan.target.isa.name
    needs = []
    if core == "cortex-m55" or (core == "cortex-m4" and code.uses_floats):
        # Without CONFIG_FPU, Zephyr builds with -mfloat-abi=soft, which turns Helium off too.
        needs.append("\timply FPU")
    if code.uses_libm and not library.is_image:
        needs.append("\tselect REQUIRES_FULL_LIBC")
    return {
        "zephyr/module.yml": script(
            f"name: {library.name}", "build:", "  cmake: .", "  kconfig: zephyr/Kconfig"
        ),
        "zephyr/Kconfig": script(
            f'\nmenuconfig {option}\n\tbool "{library.summary.removesuffix(".")}"\n\tdefault y',
            *needs,
            f"\nif {option}",
            *_section_options(library),
            "\nendif",
        ),
        "CMakeLists.txt": script(
            f"if(NOT CONFIG_{option})\n  return()\nendif()\n",
            f"zephyr_library_named({library.name})",
            f"zephyr_library_sources({' '.join(library.sources)})",
            "zephyr_include_directories(src)\n",
            *_cmake_settings(library, "zephyr_compile_definitions("),
        ),
        "example/CMakeLists.txt": script(
            "cmake_minimum_required(VERSION 3.20)",
            'get_filename_component(module "${CMAKE_CURRENT_SOURCE_DIR}/.." ABSOLUTE)',
            'list(APPEND EXTRA_ZEPHYR_MODULES "${module}")',
            "find_package(Zephyr REQUIRED HINTS $ENV{ZEPHYR_BASE})",
            f"project({code.plan.name}_example)",
            "target_sources(app PRIVATE src/main.c)",
        ),
        "example/prj.conf": script("CONFIG_MAIN_STACK_SIZE=4096", "CONFIG_REQUIRES_FLOAT_PRINTF=y"),
        "example/src/main.c": library.example(_EMBEDDED),
    }


def _esp_idf(library: _Library) -> dict[str, str]:
    script = library.script
    return {
        "idf_component.yml": script(
            f'version: "{_VERSION}"',
            f'description: "{library.description}"',
            'dependencies:\n  idf: ">=5.0"',
        ),
        "Kconfig": script(f'\nmenu "{library.name}"', *_section_options(library), "\nendmenu"),
        "CMakeLists.txt": script(
            f"idf_component_register(SRCS {' '.join(library.sources)} INCLUDE_DIRS src)\n",
            *_cmake_settings(library, "target_compile_definitions(${COMPONENT_LIB} PUBLIC\n      "),
        ),
        "example/CMakeLists.txt": script(
            "cmake_minimum_required(VERSION 3.16)",
            'get_filename_component(component "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)',
            'set(EXTRA_COMPONENT_DIRS "${component}")',
            "include($ENV{IDF_PATH}/tools/cmake/project.cmake)",
            f"project({library.plan.name}_example)",
        ),
        "example/main/CMakeLists.txt": script("idf_component_register(SRCS main.c)"),
        "example/main/main.c": library.example(_ESP_IDF),
    }


def _sketch(library: _Library, suffix: str) -> dict[str, str]:
    # A sketch must be named as its folder is.
    stem = f"{library.plan.name}_example"
    return {f"examples/{stem}/{stem}{suffix}": library.example(_ARDUINO)}


def _arduino(library: _Library) -> dict[str, str]:
    properties = {
        "name": library.name,
        "version": _VERSION,
        "author": "roundel export",
        "maintainer": "roundel export",
        "sentence": library.summary,
        "paragraph": origin(library.plan),
        "category": "Data Processing",
        "url": "",
        "architectures": "*",
        "includes": f"{library.plan.name}.h",
    }
    lines = (f"{key}={value}" for key, value in properties.items())
    return {"library.properties": library.script(*lines), **_sketch(library, ".ino")}


def _platformio(library: _Library) -> dict[str, str]:
    manifest = {
        "name": library.name,
        "version": _VERSION,
        "description": library.description,
        "keywords": ["neural network", "machine learning"],
        "frameworks": "*",
        "platforms": "*",
        "headers": [f"{library.plan.name}.h"],
        "build": {"srcDir": "src", "includeDir": "src", "flags": ["-O2", *TUNING["GNU"]]},
    }
    # JSON has no comments, so the seal is the last key.
    unfinished = json.dumps(manifest, indent=2).removesuffix("\n}") + ","
    return {"library.json": sealed(unfinished, '  "comment": "{}" }}'), **_sketch(library, ".cpp")}


_LAYOUTS: dict[str, Callable[[_Library], dict[str, str]]] = {
    "zephyr": _zephyr,
    "esp-idf": _esp_idf,
    "arduino": _arduino,
    "platformio": _platformio,
}
