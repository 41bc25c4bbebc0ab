"""Declares a tool's options (keys) as dataclass fields, and parses their values from text."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, field, fields
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin, get_type_hints

from roundel.errors import OptionError, located, nearest_hint

#: Only a key that may be repeated has a list.
Text: TypeAlias = str | list[str]
Entries: TypeAlias = Mapping[str, Text]

_ON = ("true", "yes", "on", "1", "y")
_OFF = ("false", "no", "off", "0", "n", "")


def key(
    about: str,
    default: object = MISSING,
    *,
    short: str = "",
    spelling: str = "",
    bare_choices: bool = False,
) -> Any:
    """Declares a field as a key. With `bare_choices`, each choice is also a flag, like `--v2`."""
    return field(default=default, metadata={"key": (about, short, spelling, bare_choices)})


def normalize_key(name: str) -> str:
    """Normalizes a key's name: lower case, `_` for `-`, and no leading dashes."""
    return name.strip().lstrip("-").lower().replace("-", "_")


def is_on(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise OptionError(f"{text!r:.80} is neither on nor off", remedy="write True or False")
    return text.lower() in _ON


def split_list(text: str, separator: str = ",") -> list[str]:
    return [item.strip() for item in text.split(separator) if item.strip()]


def whole_numbers(text: str) -> list[int]:
    return [_number(item, int) for item in split_list(text)]


def unknown(what: str, name: str, known: Collection[str]) -> OptionError:
    listing = f"choose from {', '.join(known):.300}" if 0 < len(known) <= 20 else ""
    return OptionError(
        f"there is no {what} {name!r:.80}", remedy=nearest_hint(name, known) or listing
    )


def misspelling(missing: str, present: Collection[str]) -> str:
    """Returns a remedy if one of the present names looks like the missing one."""
    close = get_close_matches(missing[:200], [name for name in present if len(name) < 200], n=1)
    return f"is {close[0]!r} meant to be {missing!r:.80}?" if close else ""


class Key(NamedTuple):
    #: The name as ONE spells it.
    name: str
    #: The type of one value.
    kind: Any
    about: str = ""
    short: str = ""
    bare_choices: bool = False
    required: bool = False
    repeats: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def value(self, raw: Text) -> object:
        with located(self.name):
            if self.repeats:
                return tuple(map(self._read, [raw] if isinstance(raw, str) else raw))
            if not isinstance(raw, str):
                raise OptionError("it takes one value, not a list")
            return self._read(raw)

    def _read(self, text: str) -> object:
        if "\0" in text:
            raise OptionError("it holds a NUL character")
        if self.kind is str:
            return text
        if self.kind is bool:
            return is_on(text)
        if self.kind is Path:
            return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
        if not self.choices:
            return _number(text, self.kind)
        if normalize_key(text) not in self.choices:
            raise unknown("choice", text, self.choices)
        return normalize_key(text)


def _number(text: str, kind: type[int] | type[float]) -> Any:
    try:
        if math.isfinite(number := kind(text)):
            return number
    except (ValueError, OverflowError):
        pass
    example = "a whole number" if kind is int else "a number, such as 0.5"
    raise OptionError(f"{text!r:.80} is not {example}")


def keys_of(tool: type[Any]) -> dict[str, Key]:
    """Returns a tool's keys, by the names of their fields."""
    types, keys = get_type_hints(tool), {}
    for declared in (declared for declared in fields(tool) if "key" in declared.metadata):
        about, short, spelling, bare_choices = declared.metadata["key"]
        kind = types[declared.name]
        repeats = get_origin(kind) is tuple
        if repeats or get_origin(kind) in (Union, UnionType):
            kind = next(member for member in get_args(kind) if member is not NoneType)
        if declared.default not in (MISSING, None, False, "", ()):
            about += f" Default: {declared.default}."
        required = declared.default is MISSING
        keys[declared.name] = Key(
            spelling or declared.name, kind, about, short, bare_choices, required, repeats
        )
    return keys
