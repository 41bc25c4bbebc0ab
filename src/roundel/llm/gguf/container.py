"""Reads the metadata and the list of tensors of GGUF files, by the `gguf` library.

The library trusts a file's counts and offsets, and makes NumPy arrays for each entry of a list. A
subclass of its reader checks the former, and reads lists in bulk.
"""

import struct
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from roundel.errors import FileError, UnsupportedError
from roundel.files import failing_as, reading
from roundel.formats.recognition import GGUF_MAGIC
from roundel.ir import Array
from roundel.llm.settings import JsonSettings

MAX_HEADER_BYTES = 128 << 20
#: The most tensors in a file, and the most keys.
MAX_ENTRIES = 16_384
MAX_LIST_LENGTH = 1 << 21
_MAX_RANK = 4
_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    name: str
    #: GGML's name for its type, such as Q4_K.
    type: str
    #: The outermost axis comes first, which is the reverse of the file's order.
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int

    def rows(self, start: int, stop: int) -> Array:
        """Reads a range of the first axis as bytes [row, byte]."""
        rows = np.empty((stop - start, self.size // self.shape[0]), np.uint8)
        with reading(self.path) as file:
            file.seek(self.offset + start * rows.shape[1])
            if file.readinto(rows) != rows.size:  # type: ignore[attr-defined]
                raise FileError(f"{self.path} changed while it was being read")
        return rows


class Container(NamedTuple):
    metadata: JsonSettings
    tensors: dict[str, StoredTensor]


def read_container(paths: Sequence[Path]) -> Container:
    """Reads a model's only file, or all its parts. The first has the metadata."""
    parts = [_read_part(path, is_alone=len(paths) == 1) for path in paths]
    for number, (part, _) in enumerate(parts):
        found = part.count("split.no", 0, least=0), max(part.count("split.count", 1, least=0), 1)
        if found != (number, len(paths)):
            raise FileError(
                f"{paths[number].name} is part {found[0] + 1} of {found[1]}",
                remedy="keep all the parts together, with names such as NAME-00001-of-00002.gguf",
            )
    listed = [tensor for _, tensors in parts for tensor in tensors]
    metadata, tensors = parts[0][0], {tensor.name: tensor for tensor in listed}
    if not len(tensors) == len(listed) == metadata.get("split.tensors.count", len(listed)):
        raise FileError("its parts do not belong together: they have the wrong tensors")
    return Container(metadata, tensors)


def _read_part(path: Path, *, is_alone: bool) -> tuple[JsonSettings, list[StoredTensor]]:
    subject = "the GGUF file" if is_alone else f"its part {path.name}"
    with reading(path) as file:
        start = file.read(8)
    try:
        if not start.startswith(GGUF_MAGIC) or len(start) < 8:
            raise ValueError(f"it starts with {start!r}")
        _check_version(start[4:], subject)
        with failing_as(f"cannot read {path}"):
            reader = _CheckedReader(path)
        entries = {name: reader.value_of(field) for name, field in reader.fields.items()}
    # The library raises KeyError for a key that comes twice.
    except (ValueError, KeyError) as error:
        raise FileError(
            f"{subject} is damaged or cut short: {error!s:.200}", remedy="download it again"
        ) from error
    return JsonSettings("the GGUF metadata", entries), reader.stored_tensors


def _check_version(stored: bytes, subject: str) -> None:
    if int.from_bytes(stored, "big") in _VERSIONS:
        raise UnsupportedError(f"{subject} is big-endian, which is not supported")
    if (version := int.from_bytes(stored, "little")) not in _VERSIONS:
        raise UnsupportedError(f"{subject} has version {version}, but Roundel reads 2 and 3")


def _expect_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it claims {count:,} {what}, but the limit is {limit:,}")


class _CheckedReader(GGUFReader):
    """Raises ValueError for anything that does not fit the file or the limits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        #: The value of each list, by its offset.
        self._lists: dict[int, list[Any]] = {}
        self.stored_tensors: list[StoredTensor] = []
        super().__init__(path)

    def value_of(self, field: ReaderField) -> Any:
        if field.types[0] != GGUFValueType.ARRAY:
            return field.contents()
        return self._lists[field.offset + sum(part.nbytes for part in field.parts[:3])]

    def _expect_bytes(self, end: int, what: str) -> None:
        if end > self.data.size:
            raise ValueError(f"{what} needs {end:,} bytes, but there are {self.data.size:,}")

    def _expect_header_bytes(self, end: int) -> None:
        self._expect_bytes(end, "its header")
        _expect_at_most(end, MAX_HEADER_BYTES, "bytes of header")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        self._expect_header_bytes(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        _expect_at_most(int(count), MAX_ENTRIES, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _expect_at_most(int(count), MAX_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind = GGUFValueType(self._get(orig_offs, np.uint32).item())
        count, first = self._get(orig_offs + 4, np.uint64).item(), orig_offs + 12
        _expect_at_most(count, MAX_LIST_LENGTH, "entries in a list")
        if kind is GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists, which llama.cpp does not read either")
        if kind is GGUFValueType.STRING:
            self._lists[orig_offs], end = self._strings(first, count)
        else:
            numbers = self._get(first, self.gguf_scalar_to_np[kind], count)
            self._lists[orig_offs], end = numbers.tolist(), first + numbers.nbytes
        return end - orig_offs, [], [], [GGUFValueType.ARRAY, kind]

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        content, strings = self.data.data[:MAX_HEADER_BYTES], []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + (_LENGTH.unpack_from(content, end)[0] if start <= len(content) else 0)
            if end > len(content):
                self._expect_header_bytes(end)
            strings.append(str(content[start:end], "utf-8"))
        return strings, end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.stored_tensors = [self._tensor(int(start_offs), field) for field in fields]
        if len({tensor.name for tensor in self.stored_tensors}) < len(fields):
            raise ValueError("two tensors have one name")
        for a, b in pairwise(sorted(self.stored_tensors, key=lambda tensor: tensor.offset)):
            if a.offset + a.size > b.offset:
                raise ValueError(f"the tensors {a.name!r:.60} and {b.name!r:.60} overlap")

    def _tensor(self, data_start: int, field: ReaderField) -> StoredTensor:
        *_, dims, code, offset = field.parts
        what = f"tensor {field.name!r:.60}"
        if code.item() not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{what} has the unknown type {code.item()}")
        kind = GGMLQuantizationType(code.item())
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if not 1 <= dims.size <= _MAX_RANK or not dims.all() or dims[0] % block:
            raise ValueError(f"{what} has a shape that {kind.name} cannot have")
        if offset.item() % int(self.alignment):
            raise ValueError(f"{what} is not aligned")
        shape, start = tuple(dims.tolist()[::-1]), data_start + offset.item()
        size = prod(shape) // block * block_bytes
        self._expect_bytes(start + size, what)
        return StoredTensor(field.name, kind.name, shape, self._path, start, size)
