"""Builds the C library with Zig's cross compiler, and writes it with its headers and example."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from roundel.deploy.platforms import Platform
from roundel.deploy.web_sdk import write_module
from roundel.files import PathLike, write_files
from roundel.firmware.verify.toolchains import Linker, Toolchain, require_zig

SOURCES = Path(__file__).with_name("c")
SHARED, STATIC = "libnnfw-dev.so", "libnnfw-dev.a"
_FLAGS = "-std=c11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffunction-sections"
_LINK_FLAGS = "-shared", f"-Wl,-soname,{SHARED}", "-Wl,--gc-sections", "-Wl,-z,defs", "-s"
#: Android's loader needs this alignment on devices with 16 KB pages.
_ANDROID_PAGE_BYTES = 16384


def write_sdk(folder: PathLike, platform: Platform) -> list[str]:
    """Writes all the files or none, and returns their paths within the folder."""
    if not platform.has_c_library:
        return write_module(folder)
    with TemporaryDirectory() as scratch:
        shared, static = _build(Path(scratch), platform)
    files = {
        f"lib/{SHARED}": shared,
        # Later releases of ONE give the library this name.
        "lib/libonert.so": shared,
        f"lib/{STATIC}": static,
        "lib/cmake/nnfw/nnfw-config.cmake": (SOURCES / "nnfw-config.cmake").read_bytes(),
        "lib/pkgconfig/nnfw.pc": (SOURCES / "nnfw.pc").read_bytes(),
    }
    for source, destination in (("include", "include/nnfw"), ("example", "example")):
        for path in sorted((SOURCES / source).iterdir()):
            files[f"{destination}/{path.name}"] = path.read_bytes()
    write_files(folder, {name: [content] for name, content in files.items()})
    return list(files)


def source_arguments(platform: Platform) -> list[str]:
    """Returns the library's sources, after the flags that any C compiler needs for them."""
    flags = f"-I{SOURCES / 'include'}", f'-DROUNDEL_PLATFORM="{platform.name}"', *platform.c_flags
    return [*flags, *map(str, sorted((SOURCES / "src").rglob("*.c")))]


def _build(scratch: Path, platform: Platform) -> tuple[bytes, bytes]:
    """Returns the shared library and the static one."""
    zig = require_zig("building the C library")
    command = zig, "cc", "-target", platform.zig_target, *platform.zig_flags
    compiler = Toolchain("zig", command, (Linker(command, ("-lm", "-lpthread")),))
    # Given several sources, Zig merges their objects.
    compiler.run(scratch, [*command, *_FLAGS, *source_arguments(platform), "-c", "-o", "nnfw.o"])
    if platform.name.endswith("-android"):
        _link_for_android(scratch, zig, compiler)
    else:
        compiler.link(scratch, SHARED, ["nnfw.o", *_LINK_FLAGS], platform.c_flags)
    compiler.run(scratch, [zig, "ar", "rcsD", STATIC, "nnfw.o"])
    return (scratch / SHARED).read_bytes(), (scratch / STATIC).read_bytes()


def _link_for_android(scratch: Path, zig: str, compiler: Toolchain) -> None:
    """Links against empty stand-ins for Android's libraries, which only have to give their names.

    The library uses nothing in which Bionic's ABI for AArch64 differs from musl's, but for the name
    of errno, and for types that musl makes larger. Bionic has no `bcmp`, so a flag avoids that.
    """

    def link(output: str, arguments: Sequence[str]) -> None:
        compiler.run(
            scratch, [zig, "ld.lld", "-shared", "-soname", output, "-o", output, *arguments]
        )

    (scratch / "empty.c").write_text("")
    compiler.compile(scratch, ["empty.c"], _FLAGS)
    system = "libc.so", "libm.so"
    for name in system:
        link(name, ["empty.o"])
    hardening = "-z", "now", "-z", f"max-page-size={_ANDROID_PAGE_BYTES}"
    link(SHARED, ["nnfw.o", *system, *hardening, "--eh-frame-hdr", "--gc-sections", "-s"])
