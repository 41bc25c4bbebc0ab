"""Parses and writes a partition's equivalent connection files, `.conn.json` and `.conn.ini`."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from roundel.errors import FileError, ModelError
from roundel.formats.content import Content
from roundel.formats.documents import list_in, parse_fields
from roundel.formats.folders import folder_reader, read_listed
from roundel.formats.ini import in_lower_case, parse_ini

MAX_PARTS = 10_000
MAX_CONNECTION_BYTES = 64 << 20


class PartEntry(NamedTuple):
    """A model's file, and the names of its inputs and outputs."""

    file: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Connections(NamedTuple):
    source: PartEntry
    parts: tuple[PartEntry, ...]

    def to_json(self) -> bytes:
        fields = {"source": self.source._asdict(), "parts": [p._asdict() for p in self.parts]}
        return f"{json.dumps(fields, indent=2, ensure_ascii=False)}\n".encode()

    def to_ini(self) -> bytes:
        """Serializes as INI. Every name must be one line, with no blank at either end."""

        def numbered(letter: str, names: tuple[str, ...]) -> str:
            return "".join(f"{letter}{number}={name}\n" for number, name in enumerate(names, 1))

        def section(title: str, entry: PartEntry) -> str:
            ports = numbered("i", entry.inputs) + numbered("o", entry.outputs)
            return f"[{title}]\nfile={entry.file}\n{ports}"

        models = "[models]\n" + numbered("m", tuple(part.file for part in self.parts))
        parts = (section(part.file, part) for part in self.parts)
        return "\n".join([section("source", self.source), models, *parts]).encode()


class PartitionFiles(NamedTuple):
    connections: Connections
    #: The connection file's bytes, and then those of each part that it lists.
    parts: list[Content]


def open_connected(content: Content, folder: Path) -> PartitionFiles:
    """Reads the parts that a connection file lists, from its folder and nowhere else."""
    if len(content) > MAX_CONNECTION_BYTES:
        raise FileError(f"it passes the limit of {MAX_CONNECTION_BYTES >> 20} MiB")
    is_json = re.match(rb"(\xef\xbb\xbf)?\s*\{", content)
    connections = _from_json(content) if is_json else _from_ini(content)
    check_part_count(len(connections.parts))
    names = [part.file for part in connections.parts]
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise FileError(f"it lists {name!r:.200} {uses} times")
    parts = read_listed(folder_reader(folder, "its folder"), names, "it", "its folder")
    return PartitionFiles(connections, [content, *parts])


def check_part_count(count: int) -> None:
    if not 0 < count <= MAX_PARTS:
        raise ModelError(f"there are {count:,} parts, but there must be 1 to {MAX_PARTS:,}")


def _from_json(content: Content) -> Connections:
    def entry(fields: Any) -> PartEntry:
        # ONE writes null for an empty list.
        inputs, outputs = (tuple(list_in(fields, side)) for side in ("inputs", "outputs"))
        file = fields.get("file", "")
        for name in (file, *inputs, *outputs):
            if not isinstance(name, str):
                raise FileError(f"it should have a name in place of {name!r:.60}")
        return PartEntry(file, inputs, outputs)

    fields = parse_fields(content)
    parts = tuple(map(entry, list_in(fields, "parts", required=True)))
    if "source" not in fields:
        raise FileError("it has no `source`")
    return Connections(entry(fields["source"]), parts)


def _from_ini(content: Content) -> Connections:
    sections = parse_ini(content)

    def section(title: str) -> dict[str, str]:
        if title.lower() not in sections:
            raise FileError(f"it has no section [{title:.200}]")
        return in_lower_case(sections[title.lower()])

    def entry(title: str) -> PartEntry:
        keys = section(title)
        return PartEntry(keys.get("file", title), _numbered(keys, "i"), _numbered(keys, "o"))

    return Connections(entry("source"), tuple(map(entry, _numbered(section("models"), "m"))))


def _numbered(section: dict[str, str], letter: str) -> tuple[str, ...]:
    count = sum(bool(re.fullmatch(rf"{letter}\d+", key)) for key in section)
    keys = [f"{letter}{number}" for number in range(1, count + 1)]
    for key in keys:
        if key not in section:
            raise FileError(f"it numbers {count} entries with `{letter}`, but leaves out `{key}`")
    return tuple(section[key] for key in keys)
