"""Finds a GGUF model's files: one or several parts, on disk or on the Hugging Face hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from roundel.formats.recognition import GGUF_MAGIC
from roundel.llm import hub

_ON_HUB = re.compile(r"((\w[\w.-]*)/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.+-]*\.gguf)", re.ASCII)
_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def names_gguf(location: str) -> bool:
    """Whether this is a GGUF file, whatever its name, or OWNER/REPOSITORY/FILE.gguf."""
    with suppress(OSError):
        # Reading from a pipe would use up its first bytes.
        if Path(location).is_file():
            with Path(location).open("rb") as file:
                return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    return _on_hub(location) is not None


def find_parts(location: str) -> list[Path]:
    """Returns the paths of all the parts in order, which it fetches if they are on the hub."""
    if on_hub := _on_hub(location):
        repository, file = on_hub
        return [hub.fetch_file(repository, name) for name in _part_names(file)]
    return list(map(Path, _part_names(location)))


def _on_hub(location: str) -> tuple[str, str] | None:
    found = _ON_HUB.fullmatch(location.replace(os.sep, "/"))
    # If the first folder exists, this is a local path, though perhaps a mistyped one.
    return (found[1], found[3]) if found and not os.path.lexists(found[2]) else None


def _part_names(name: str) -> list[str]:
    if not (found := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = found.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]
