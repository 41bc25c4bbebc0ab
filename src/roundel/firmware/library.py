"""Builds an export as a shared library, for a desktop or a server."""

import sys
from collections.abc import Sequence

from roundel.firmware.code import ExportedCode
from roundel.firmware.verify.runner import scratch_folder
from roundel.firmware.verify.toolchains import Toolchain

_FILE_NAMES = {"darwin": "lib{}.dylib", "win32": "{}.dll"}


def shared_library(
    code: ExportedCode, toolchain: Toolchain, flags: Sequence[str] = ()
) -> dict[str, bytes]:
    """Returns the library's content, keyed by its file name."""
    name = code.plan.name
    file_name = _FILE_NAMES.get(sys.platform, "lib{}.so").format(name)
    with scratch_folder() as folder:
        for source in (f"{name}.c", f"{name}.h"):
            (folder / source).write_bytes(code.files[source])
        toolchain.compile(folder, [f"{name}.c"], ["-std=c99", "-O2", *flags, "-fPIC"])
        library = toolchain.link(folder, file_name, ["-shared", f"{name}.o"], flags)
        return {file_name: library.read_bytes()}
