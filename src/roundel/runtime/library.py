"""Links machine code for the cache and loads it: as an image on Linux, and by LLVM elsewhere."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from roundel.ir.locks import importing
from roundel.runtime import image


class Library(Protocol):
    """Code that is executable for as long as this lives."""

    def address(self, name: str) -> int: ...


def prelink(objects: Sequence[bytes], exports: Iterable[str]) -> list[bytes]:
    """Returns one image if this system can load that, and otherwise the object files."""
    with importing():
        from roundel.runtime.codegen.linker import LinkError, link_image

    if sys.platform == "linux":
        with suppress(LinkError):
            return [link_image(objects, exports)]
    return list(objects)


def load_library(
    code: Sequence[bytes], exports: Iterable[str], python_imports: Iterable[str]
) -> Library:
    """Loads what `prelink` returned, or any object files."""
    if code[0].startswith(image.MAGIC):
        return image.LoadedImage(code[0])
    with importing():
        from roundel.runtime.codegen import jit

    return jit.Library(code, exports, python_imports)
