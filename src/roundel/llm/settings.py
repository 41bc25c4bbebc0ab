"""Reads the entries of a JSON object, and checks the type of each."""

from collections.abc import Mapping
from typing import Any, NoReturn

from roundel.errors import FileError, ModelError, UnsupportedError, located
from roundel.formats.documents import parse_json

_LARGEST_COUNT = 2**31 - 1
_LARGEST_NUMBER = 1e30


def _is_positive(value: Any) -> bool:
    """Whether it is above 0, and both it and its reciprocal are within the limit."""
    return type(value) in (int, float) and 1 / _LARGEST_NUMBER < value < _LARGEST_NUMBER


class JsonSettings:
    """A JSON object with a name for error messages. A null entry counts as left out."""

    def __init__(self, name: str, entries: Mapping[str, Any]) -> None:
        self.name, self.entries = name, entries

    @classmethod
    def parse(cls, name: str, content: bytes) -> "JsonSettings":
        with located(name):
            entries = parse_json(content)
        if not isinstance(entries, dict):
            raise FileError(f"{name} does not hold a JSON object")
        return cls(name, entries)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.entries.get(key)
        return default if value is None else value

    def updated(self, entries: Mapping[str, Any]) -> "JsonSettings":
        return JsonSettings(self.name, {**self.entries, **entries})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "JsonSettings":
        return self.updated({key: self.get(key, value) for key, value in defaults.items()})

    def reject(self, key: str, expected: str) -> NoReturn:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.40}"
        raise ModelError(f"{self.name}: {key} is {found}, but must be {expected}")

    def refuse_unless(self, implemented: Mapping[str, Any]) -> None:
        """Checks that each of these entries is left out, or has the one supported value."""
        for key, only in implemented.items():
            if (value := self.get(key, only)) != only:
                raise UnsupportedError(
                    f"{self.name}: {key} is {value!r:.40}, but only {only!r} is supported"
                )

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= _LARGEST_COUNT:
            self.reject(key, f"a whole number from {least} up")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            self.reject(key, "a number above 0")
        return float(value)

    def positives(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not (isinstance(values, list) and len(values) == length) or not all(
            map(_is_positive, values)
        ):
            self.reject(key, f"a list of {length} numbers above 0")
        return values

    def flag(self, key: str, *, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.reject(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.reject(key, "text")
        return value

    def tokens(self, key: str) -> list[int]:
        """Reads an entry that is one token ID or a list of them."""
        value = self.get(key, [])
        listed = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in listed):
            self.reject(key, "a token's number, or a list of them")
        return listed

    def section(self, key: str) -> "JsonSettings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.reject(key, "an object")
        return JsonSettings(f"{self.name}: {key}", value)
