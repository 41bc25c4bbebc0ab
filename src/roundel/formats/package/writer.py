"""Writes a package atomically, as a folder or a zip archive."""

import re
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TypeAlias

from roundel.errors import FileError, OptionError, RoundelError
from roundel.files import UNFINISHED_PREFIX, PathLike, failing_as, replacing, write_files
from roundel.formats.content import Content
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.formats.package.detection import compiled_file_of
from roundel.formats.package.manifest import (
    COMPILED_NAME,
    MANIFEST_PATH,
    MAX_MODELS,
    Endpoint,
    Manifest,
)
from roundel.formats.package.members import open_folder
from roundel.formats.package.wiring import ModelConnections
from roundel.formats.source import ModelFile
from roundel.ir import Model

#: The pieces of each file, by its path in the package.
_Files: TypeAlias = Mapping[str, Sequence[Content]]

_ALIGNMENT = 16
# The kind of extra field that Android's zipalign pads with, and its header.
_PADDING_ID = 0xD935
_EXTRA_HEADER = struct.Struct("<HH")


def write_package(
    sources: Sequence[Model | ModelFile],
    path: PathLike,
    *,
    connections: Sequence[tuple[Endpoint, Endpoint]] = (),
    inputs: Sequence[Endpoint] = (),
    outputs: Sequence[Endpoint] = (),
) -> None:
    """Writes the models and a manifest. Circle and TFLite files are copied, others converted."""
    if not 0 < len(sources) <= MAX_MODELS:
        raise OptionError(f"a package holds 1 to {MAX_MODELS} models, but got {len(sources)}")
    manifest = Manifest(_file_names(sources), tuple(inputs), tuple(outputs), tuple(connections))
    models = [source.model if isinstance(source, ModelFile) else source for source in sources]
    wiring = ModelConnections(manifest, [model.main for model in models])
    if len(models) > 1:
        manifest = manifest._replace(inputs=wiring.inputs, outputs=wiring.outputs)
    elif manifest.is_wired:
        # onert would ignore them, and so run something else.
        raise OptionError("only a package of several models can choose its inputs and outputs")
    files: dict[str, Sequence[Content]] = {MANIFEST_PATH: [manifest.to_json()]}
    files.update(zip(manifest.models, map(_pieces, sources), strict=True))
    write = _write_zip if PurePath(path).suffix.lower() == ".zip" else write_folder
    write(files, path)


def _file_names(sources: Sequence[Model | ModelFile]) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for number, source in enumerate(sources):
        stem, dialect = "model", Dialect.CIRCLE
        if isinstance(source, ModelFile):
            stem = re.sub(r"[^\w.-]", "_", PurePath(source.name).stem)[:60] or stem
            dialect = source.dialect or dialect
        while (name := f"{stem}.{dialect.name.lower()}").casefold() in names:
            stem += f"_{number}"
        names[name.casefold()] = name
    return tuple(names.values())


def _pieces(source: Model | ModelFile) -> Sequence[Content]:
    if not isinstance(source, ModelFile):
        return file_pieces(source, Dialect.CIRCLE)
    if source.dialect:
        return [source.content]
    return file_pieces(source.model, Dialect.CIRCLE, external_buffers=source.external_buffers)


def _write_zip(files: _Files, path: PathLike) -> None:
    """Stores the files uncompressed and aligned, so that a large model can be mapped in place."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, pieces in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            entry.file_size, entry.CRC = sum(map(len, pieces)), 0
            large = entry.file_size > zipfile.ZIP64_LIMIT // 2
            start = file.tell() + len(entry.FileHeader(large)) + _EXTRA_HEADER.size
            padding = -start % _ALIGNMENT
            entry.extra = _EXTRA_HEADER.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=large) as member:
                member.writelines(pieces)


def write_folder(files: Mapping[str, Iterable[Content]], path: PathLike) -> None:
    """Replaces nothing but a package. Compiled code never replaces models, of which it has none."""
    with failing_as(f"cannot write {path}"):
        earlier = _earlier_files(Path(path))
    if COMPILED_NAME in files and earlier - files.keys():
        raise FileError(f"cannot write {path}: it holds models", remedy="choose another name")
    write_files(path, files)
    for stale in (Path(path, name) for name in earlier - files.keys()):
        with suppress(OSError):
            # On a case-insensitive file system, an earlier name may now refer to a new file.
            if not any(stale.samefile(Path(path, name)) for name in files):
                stale.unlink()


def _earlier_files(folder: Path) -> set[str]:
    """Returns the files of the package to be replaced, and refuses a folder with any others."""
    if not folder.exists():
        return set()
    listed = {MANIFEST_PATH, COMPILED_NAME} if compiled_file_of(str(folder)) else set()
    with suppress(RoundelError):
        listed = {MANIFEST_PATH, *open_folder(folder).manifest.models}
    paths = (path for path in folder.rglob("*") if not path.name.startswith(UNFINISHED_PREFIX))
    found = {path.relative_to(folder).as_posix() for path in paths}
    if not folder.is_dir() or found - listed - {"metadata"}:
        raise FileError(
            f"cannot write {folder}: it exists, and holds more than a manifest and its models",
            remedy="remove it, or choose another name",
        )
    return found & listed
