"""Compiles and links a model's C into position-independent machine code that needs no relocation.

All that the code calls is linked in, and it reaches its constants relative to the program counter.
It is linked at two addresses, and equal results prove that it holds no absolute address.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path

from roundel.errors import OptionError, UnsupportedError
from roundel.firmware.code import ExportedCode
from roundel.firmware.header import prototypes
from roundel.firmware.relocatable.image import LOADER, MachineCode, loader_files
from roundel.firmware.verify.boards import BOARDS
from roundel.firmware.verify.elf import code_segments, flash_bytes
from roundel.firmware.verify.flags import for_harness
from roundel.firmware.verify.runner import scratch_folder
from roundel.firmware.verify.toolchains import Toolchain, cross_toolchain
from roundel.lang.targets import Target

#: They differ in every byte, so any part of an address that the code holds would differ too.
_ADDRESSES = 0x2000_0000, 0x1357_9BC0
#: Without errno, a square root needs no variable.
_FLAGS = "-fPIE", "-fvisibility=hidden", "-fno-math-errno"
_CHOOSING_THE_CORE = "-mcpu=", "-march=", "-mfpu=", "-mabi="
#: The linker script puts these words first: the offsets of two functions, and the features.
_TABLE = struct.Struct("<3I4x")
_FEATURES = f"""
#include "{LOADER}.h"
__attribute__((section(".features"), used)) static const uint32_t features = ROUNDEL_IMAGE_FEATURES;
"""


def check_image_options(target: Target, flags: Sequence[str], *, blob: bool) -> None:
    """Raises if no image can be built with these options."""
    if blob:
        raise OptionError(
            "an image holds its own weights", remedy="choose either --relocatable or --blob"
        )
    if not (board := BOARDS.get(target.isa.name)):
        raise OptionError(
            f"an image holds machine code for a microcontroller, and {target.isa.name} is none",
            remedy=f"choose the target from {', '.join(BOARDS)}",
        )
    for flag in flags:
        # The loader could not tell all that such a flag allows, such as FPv5's instructions.
        if flag.startswith(_CHOOSING_THE_CORE) and flag not in (*board.clang, *board.gcc):
            raise OptionError(
                f"an image for {target.isa.name} cannot be built with {flag}",
                remedy="leave it out, since the image also runs on the cores above its own",
            )


def link_image(code: ExportedCode, compiler: str | None, flags: Sequence[str]) -> MachineCode:
    plan, name = code.plan, code.plan.name
    if plan.callees:
        needed = "the Ethos-U driver" if plan.uses_npu else "your function for a custom operator"
        raise UnsupportedError(
            f"an image calls nothing outside itself, and this model calls {needed}",
            remedy="export it with --blob instead, which lets its weights be replaced",
        )
    if plan.lengths:
        raise UnsupportedError(
            "an image has fixed shapes, and cannot be given a length at each run",
            remedy="give --input-shapes instead of --max-shapes, or use --blob",
        )
    board = BOARDS[plan.target.isa.name]
    # Without floats, the image should also run where the FPU is off or missing. Helium needs it.
    is_soft = plan.target.isa.name == "cortex-m4" and not code.uses_floats
    flags = ["-O2", *(["-mfloat-abi=soft"] if is_soft else []), *flags, *_FLAGS]
    toolchain = _with_independent_libraries(cross_toolchain(board, compiler, flags))
    with scratch_folder() as folder:
        for source in (f"{name}.c", f"{name}.h"):
            (folder / source).write_bytes(code.files[source])
        # No model's name has a hyphen.
        (folder / "image-library.o").write_bytes(_library(toolchain, for_harness(flags)))
        toolchain.compile(folder, [f"{name}.c"], flags)
        first, second = (_link(code, toolchain, folder, at, flags) for at in _ADDRESSES)
    if first is None or first != second:
        cause = "variables" if first is None else "absolute addresses"
        raise UnsupportedError(
            f"{toolchain.name} built code with {cause}, which an image cannot have",
            remedy="use the compiler zig, whose libraries have none, and no instrumenting flags",
        )
    run, reset, features = _TABLE.unpack_from(first)
    # Linkers differ on whether a symbol has the bit that marks Thumb code.
    run, reset = (offset // 2 * 2 - _TABLE.size for offset in (run, reset))
    return MachineCode(first[_TABLE.size :], features, run, reset if plan.state else None)


def _with_independent_libraries(toolchain: Toolchain) -> Toolchain:
    """Has zig, which builds its runtime library on demand, build it position-independent."""
    linkers = (
        linker if linker.is_direct else linker._replace(command=(*linker.command, "-fPIC"))
        for linker in toolchain.linkers
    )
    return replace(toolchain, linkers=tuple(linkers))


@cache
def _library(toolchain: Toolchain, flags: tuple[str, ...]) -> bytes:
    """Builds memcpy and its kin, and the word that records what this build may use."""
    source = (files("roundel.firmware") / "harness" / "library.c").read_text()
    with scratch_folder() as folder:
        (folder / f"{LOADER}.h").write_bytes(loader_files()[f"{LOADER}.h"])
        (folder / "library.c").write_text(source + _FEATURES)
        toolchain.compile(folder, ["library.c"], ["-O2", *flags, *_FLAGS, "-fno-builtin"])
        return (folder / "library.o").read_bytes()


def _link(
    code: ExportedCode, toolchain: Toolchain, folder: Path, address: int, flags: Sequence[str]
) -> bytes | None:
    """Returns the linked bytes, or None if some of the program could not be in read-only memory."""
    name = code.plan.name
    roots = [f"{name}_{function}" for function in prototypes(code.plan)]
    (folder / "image-layout.ld").write_text(f"""\
SECTIONS {{
  . = {address:#x};
  .text : {{
    LONG(ABSOLUTE({name}_run) - {address:#x})
    LONG(ABSOLUTE({name}_{"reset" if code.plan.state else "run"}) - {address:#x})
    KEEP(*(.features))
    LONG(0)
    *(.text .text.*) *(.rodata .rodata.* .srodata .srodata.* .data.rel.ro*)
  }}
  .variables : {{ LONG(0) *(.got* .data* .sdata* .bss* .sbss* COMMON) }}
  /DISCARD/ : {{ *(.eh_frame .eh_frame_hdr .ARM.exidx* .ARM.extab*) }}
}}
""")
    options = ["-T", "image-layout.ld", "-Wl,--gc-sections", f"-Wl,--entry={name}_run"]
    options += [f"-Wl,-u,{root}" for root in roots]
    linked = toolchain.link(
        folder, "image-linked", [*options, f"{name}.o", "image-library.o"], flags
    )
    content = bytes(dict(code_segments(linked))[address])
    # The word at the start of .variables makes that section count, even if it holds only zeros.
    return content if flash_bytes(linked) == len(content) + 4 else None
