"""Describes QEMU's boards: their memory maps, and the compiler flags for their cores."""

from typing import NamedTuple

#: Each instruction moves QEMU's clock on by 2**7 ns, which is several ticks of any board's.
CLOCK_SHIFT = 7
STACK_BYTES = 256 << 10


class Board(NamedTuple):
    name: str
    emulator: str
    #: Debian's name for the package with the emulator.
    package: str
    options: tuple[str, ...]
    #: Where the core starts, and the one memory that holds all the rest.
    vectors: int
    origin: int
    size: int
    #: The rate of the slower of its two counters.
    coarse_hertz: float
    clang: tuple[str, ...]
    zig: tuple[str, ...]
    gcc: tuple[str, ...]
    defines: tuple[str, ...] = ()
    #: The usual name of GCC for the core, and how the names of the machines that it serves begin.
    gcc_name: str = "arm-none-eabi-gcc"
    gcc_machine: str = "arm-"
    #: Whether `timings` describes its core.
    has_timings: bool = False

    @property
    def command(self) -> list[str]:
        quiet = "-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"
        semihosting = "-semihosting-config", "enable=on,target=native"
        return [self.emulator, "-machine", self.name, *self.options, *quiet, *semihosting]

    @property
    def linker_script(self) -> str:
        # Writes to a page that holds code are slow in QEMU, so the data begins another.
        start = "" if self.vectors == self.origin else f". = {self.origin:#x};"
        return f"""\
SECTIONS {{
  . = {self.vectors:#x};
  .vectors : {{ KEEP(*(.vectors)) }}
  {start}
  .text : {{ text_start = .; *(.text .text.*) text_end = .; }}
  .rodata : {{ *(.rodata .rodata.* .srodata .srodata.*) }}
  .init_array : {{ *(.init_array* .fini_array*) }}
  . = ALIGN(4096);
  data_start = .;
  .got : {{ got_start = .; *(.got.plt .got) }}
  .data : {{ *(.data .data.* .sdata .sdata.*) }}
  .bss : {{ *(.bss .bss.* .sbss .sbss.* COMMON) }}
  heap_start = ALIGN(16);
  stack_top = {self.origin + self.size:#x};
  /DISCARD/ : {{ *(.eh_frame .eh_frame_hdr .ARM.exidx* .ARM.extab*) }}
}}
"""


_ARM = "qemu-system-arm", "qemu-system-arm"
_M4 = "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"
_M55 = "-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"
_M0 = "-mcpu=cortex-m0", "-mthumb", "-mfloat-abi=soft"

#: The board that runs each target.
BOARDS = {
    "cortex-m0": Board(
        "microbit",
        *_ARM,
        ("-global", f"nrf51-soc.sram-size={64 << 20}"),
        vectors=0,
        origin=0x2000_0000,
        size=64 << 20,
        coarse_hertz=31250,
        clang=("--target=thumbv6m-none-eabi", *_M0),
        zig=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m0"),
        gcc=_M0,
    ),
    "cortex-m4": Board(
        "mps2-an386",
        *_ARM,
        (),
        vectors=0,
        origin=0x2100_0000,
        size=16 << 20,
        coarse_hertz=100,
        clang=("--target=thumbv7em-none-eabihf", *_M4),
        zig=("-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"),
        gcc=_M4,
        defines=("-DBOARD_FPGAIO=0x40028000", "-DBOARD_PMSA=7"),
        has_timings=True,
    ),
    "cortex-m55": Board(
        "mps3-an547",
        *_ARM,
        (),
        vectors=0,
        origin=0x6000_0000,
        size=256 << 20,
        coarse_hertz=100,
        clang=("--target=thumbv8.1m.main-none-eabihf", *_M55),
        zig=("-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m55+mve_fp"),
        gcc=_M55,
        defines=("-DBOARD_FPGAIO=0x49302000", "-DBOARD_PMSA=8"),
    ),
    "rv32imc": Board(
        "virt",
        "qemu-system-riscv32",
        "qemu-system-misc",
        ("-bios", "none", "-m", "512M"),
        vectors=0x8000_0000,
        origin=0x8000_0000,
        size=256 << 20,
        coarse_hertz=1e9 / 2**24,
        clang=("--target=riscv32-none-elf", "-march=rv32imc_zicsr", "-mabi=ilp32"),
        zig=("-target", "riscv32-freestanding-none", "-mcpu=generic_rv32+m+c+zicsr"),
        # With Zicsr named apart, GCC 12 would not find its library for this core.
        gcc=("-march=rv32imc", "-misa-spec=2.2", "-mabi=ilp32"),
        gcc_name="riscv64-unknown-elf-gcc",
        gcc_machine="riscv",
    ),
}
