"""Reads hand-written JSON objects, with errors that point at the likely mistake."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from roundel.compat.onecc.keys import misspelling, normalize_key, unknown
from roundel.errors import FileError, located
from roundel.formats.documents import parse_json, read_document


class JsonObject:
    """A JSON object. A lookup tries the exact key, then ignores case and `-` versus `_`."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise FileError(f"it should be an object in braces, but is {value!r:.60}")
        self.entries: dict[str, Any] = value
        self._normalized = {normalize_key(name): member for name, member in value.items()}

    @classmethod
    def read(cls, path: Path) -> "JsonObject":
        content = read_document(path)
        with located(path):
            return cls(parse_json(content))

    def __contains__(self, name: str) -> bool:
        return normalize_key(name) in self._normalized

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise FileError(f"it has no key {name!r:.80}", remedy=misspelling(name, self.entries))
        return self.entries.get(name, self._normalized[normalize_key(name)])

    def member(self, name: str) -> "JsonObject":
        value = self[name]
        with located(f"{name:.80}"):
            return JsonObject(value)

    def names(self, name: str) -> list[str]:
        names = self[name]
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(item, str) for item in names):
            raise FileError(f"`{name}` should be a list of names, but is {names!r:.60}")
        return names

    def check_keys(self, known: Collection[str], *, allow_objects: bool = False) -> None:
        spellings = set(map(normalize_key, known))
        for name, value in self.entries.items():
            if normalize_key(name) not in spellings and not (
                allow_objects and isinstance(value, dict)
            ):
                raise unknown("key", name, known)
