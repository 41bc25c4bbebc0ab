"""Reads and writes NumPy's `.npy` and `.npz` files, streaming them in blocks of rows."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from roundel.errors import FileError, located
from roundel.files import PathLike, reading, replacing, temporary_file_errors
from roundel.formats.archives import ZIP_DAMAGE, open_entry
from roundel.ir import Array

SUFFIXES = (".npy", ".npz")
MAGIC = (npy.MAGIC_PREFIX, b"PK\x03\x04")
#: Strings are objects, which only a pickle could hold, and the format has no name for bfloat16.
_STORED_AS: dict[str, type] = {"object": bytes, "bfloat16": np.float32}
# NumPy evaluates a header as Python, and passes on most of what that raises.
_DAMAGE = (*ZIP_DAMAGE, LookupError, MemoryError, SyntaxError, TokenError, TypeError)


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its file, and is read a part at a time."""

    path: PathLike
    #: Its file in a `.npz` archive.
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    #: Where its elements are, after the header.
    start: int

    @property
    def name(self) -> str:
        """The array's key in a `.npz` archive, or "" for a `.npy` file."""
        return (self.member or "").removesuffix(".npy")

    def blocks(self, rows: int) -> Iterator[Array]:
        """Yields each full block of `rows` entries of the first axis, or the whole array for 0."""
        with _opened(self.path) as file, _member(file, self.member) as stream:
            yield from self._blocks_in(stream, rows)

    def _blocks_in(self, stream: IO[bytes], rows: int) -> Iterator[Array]:
        shape = (rows, *self.shape[1:]) if rows else self.shape
        size = prod(shape) * self.dtype.itemsize
        stream.seek(self.start)
        if self.fortran_order and rows and size:
            yield from self._fortran_order_blocks(stream, rows)
            return
        for _ in range(self.shape[0] // rows if rows else 1):
            block = np.frombuffer(content := stream.read(size), self.dtype)
            if self.dtype.kind == "U":
                # NumPy would crash on a number that is no character.
                order = "be" if self.dtype.str[0] == ">" else "le"
                content.decode(f"utf-32-{order}", "surrogatepass")
            yield block.reshape(shape, order="F" if self.fortran_order else "C")

    def _fortran_order_blocks(self, stream: IO[bytes], rows: int) -> Iterator[Array]:
        """Yields blocks from a mapped copy, since Fortran order spreads each row over the array."""
        with temporary_file_errors(f"a copy of {self.path}"), tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            array = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
            for start in range(0, len(array) - rows + 1, rows):
                yield np.array(array[start : start + rows], order="C")


@contextmanager
def _opened(path: PathLike) -> Iterator[IO[bytes]]:
    with reading(path) as file:
        try:
            yield file
        except _DAMAGE as error:
            raise FileError(
                f"{path} is not a whole .npy or .npz file of numbers",
                remedy="write it with numpy.save",
            ) from error


def _member(file: IO[bytes], name: str | None) -> AbstractContextManager[IO[bytes]]:
    return nullcontext(file) if name is None else zipfile.ZipFile(file).open(name)


def _contents(path: PathLike, file: IO[bytes]) -> Iterator[tuple[StoredArray, IO[bytes]]]:
    """Yields each array in the file, with the stream that holds it."""
    if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield _read_header(path, None, file, size), file
        return
    archive = zipfile.ZipFile(file)
    for entry in archive.infolist():
        with located(path):
            stream = open_entry(archive, entry)
        with stream:
            yield _read_header(path, entry.filename, stream, entry.file_size), stream


def _read_header(path: PathLike, member: str | None, stream: IO[bytes], size: int) -> StoredArray:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    # Objects are pickled, in any number of bytes. They are refused only if they are read.
    is_truncated = stream.tell() + prod(shape) * dtype.itemsize > size and not dtype.hasobject
    if min(shape, default=0) < 0 or is_truncated:
        raise ValueError("the header promises more than there is")
    return StoredArray(path, member, shape, dtype, fortran_order, stream.tell())


def find_arrays(path: PathLike) -> dict[str, StoredArray]:
    """Like `read_arrays`, but reads only the headers."""
    with _opened(path) as file:
        return {stored.name: stored for stored, _ in _contents(path, file)}


def read_arrays(path: PathLike) -> dict[str, Array]:
    """Returns the read-only arrays in a file, by name and in order."""
    with _opened(path) as file:
        contents = _contents(path, file)
        return {stored.name: next(stored._blocks_in(stream, 0)) for stored, stream in contents}


def write_arrays(path: PathLike, named: Iterable[tuple[str, Array]]) -> None:
    """Writes a `.npz` file as the arrays come, so that they need not all be in memory."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in named:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(
                    entry, array.astype(_STORED_AS.get(array.dtype.name, array.dtype), copy=False)
                )
