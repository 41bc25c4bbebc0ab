"""Reads a `.cfg` file, with configparser's [DEFAULT] section and `%(key)s` interpolation."""

import re
from collections.abc import Collection
from pathlib import Path

from roundel.compat.onecc.keys import misspelling, normalize_key
from roundel.errors import FileError, located, nearest_hint
from roundel.formats.documents import read_document
from roundel.formats.ini import parse_ini

#: The tools, in the order in which they run.
STEPS = (
    *("one-import-bcq", "one-import-onnx", "one-import-pytorch"),
    *("one-import-tf", "one-import-tflite"),
    *("one-optimize", "one-quantize", "one-pack", "one-codegen", "one-profile"),
    *("one-partition", "one-infer"),
)
KNOWN_SECTIONS = ("onecc", "one-build", "environment", "backend", *STEPS)
MAX_VALUE_LENGTH = 1 << 16
_MAX_NESTING = 10
_REFERENCE = re.compile(r"%%|%\(([^)]{1,200})\)s")


class Configuration:
    def __init__(self, path: Path) -> None:
        content = read_document(path)
        with located(path):
            #: Keyed by lower-case name.
            self.sections = parse_ini(content, by_hand=True, as_python=True)
        self._defaults = self.sections.pop("default", {})

    def section(self, name: str, keys: Collection[str] = ()) -> dict[str, str]:
        """Returns a section's interpolated entries.

        Defaults, and entries that others refer to, are left out unless they are among `keys`.
        """
        own = self.sections.get(name.lower())
        if own is None:
            others = [other for other in self.sections if other not in KNOWN_SECTIONS]
            raise FileError(f"it has no section [{name:.80}]", remedy=misspelling(name, others))
        entries = self._defaults | own
        auxiliary = set(self._defaults) - set(own)
        auxiliary.update(
            match[1] for text in entries.values() for match in _REFERENCE.finditer(text)
        )
        expanded: dict[str, str] = {}
        with located(f"[{name}]"):
            return {
                key: _expand(key, entries, expanded, _MAX_NESTING)
                for key in entries
                if key not in auxiliary or normalize_key(key) in keys
            }

    def optional_section(self, name: str, keys: Collection[str] = ()) -> dict[str, str]:
        return self.section(name, keys) if name in self.sections else {}

    def environment(self) -> dict[str, str]:
        """Returns the variables of [Environment], including those that others refer to."""
        own = set(map(normalize_key, self.sections.get("environment", ())))
        variables = self.optional_section("environment", own)
        for name, text in variables.items():
            if "\0" in name + text:
                raise FileError(f"[Environment]: {name!r:.80} holds a NUL character")
        return variables


def _expand(key: str, entries: dict[str, str], expanded: dict[str, str], depth: int) -> str:
    length = 0

    def replacement(match: re.Match[str]) -> str:
        nonlocal length
        if match[1] is None:
            return "%"
        if match[1] not in entries:
            hint = nearest_hint(match[1], entries)
            raise FileError(f"{key:.80} refers to {match[1]!r}, which is no key", remedy=hint)
        if not depth:
            raise FileError(f"{key:.80} refers to itself, or through over {_MAX_NESTING} others")
        text = _expand(match[1], entries, expanded, depth - 1)
        length += len(text)
        if length > MAX_VALUE_LENGTH:
            raise FileError(f"{key:.80} grows past the limit of {MAX_VALUE_LENGTH} characters")
        return text

    if key not in expanded:
        expanded[key] = _REFERENCE.sub(replacement, entries[key])
    return expanded[key]
