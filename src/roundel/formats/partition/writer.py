"""Writes the parts of a model and their connection files, under ONE's names for them."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from roundel.files import write_files
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.formats.partition.connections import Connections, PartEntry
from roundel.ir import Graph, Model


def as_one_line(name: str) -> str:
    """Returns the name as an INI file can hold it: printable, with no blank at either end."""
    return "".join(c if c.isprintable() else "_" for c in name).strip()


def write_parts(
    source: Graph, source_name: str, parts: Sequence[tuple[str, Model]], folder: Path
) -> tuple[Path, Connections]:
    """Writes each (backend, part) pair. Returns the path of `.conn.json`, and its content."""
    # Readers take a backslash for a separator, and a colon may end a drive's letter.
    source_name = re.sub(r"[\\:]", "_", as_one_line(source_name))
    stem = PurePath(source_name).stem
    entries = tuple(
        _entry(f"{stem}.{number:05}_{backend}.circle", model.main)
        for number, (backend, model) in enumerate(parts, 1)
    )
    connections = Connections(_entry(source_name, source), entries)
    files = {
        entry.file: file_pieces(model, Dialect.CIRCLE)
        for entry, (_, model) in zip(entries, parts, strict=True)
    }
    files[f"{stem}.conn.ini"] = [connections.to_ini()]
    files[f"{stem}.conn.json"] = [connections.to_json()]
    write_files(folder, files)
    return folder / f"{stem}.conn.json", connections


def _entry(file: str, graph: Graph) -> PartEntry:
    return PartEntry(
        file, tuple(t.name for t in graph.inputs), tuple(t.name for t in graph.outputs)
    )
