"""NumPy's `.npy` and `.npz` files, as the inputs and outputs of runs."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from roundel.errors import FileError
from roundel.files import PathLike, reading, replacing
from roundel.ir import Array

SUFFIXES = (".npy", ".npz")
MAGIC = (npy.MAGIC_PREFIX, b"PK\x03\x04")
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its file, and is read a part at a time."""

    path: PathLike
    #: Its file in a `.npz` archive.
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def blocks(self, rows: int) -> Iterator[Array]:
        """Each whole run of so many entries of the first axis or, given 0, the whole array."""
        shape = (rows, *self.shape[1:]) if rows else self.shape
        size = prod(shape) * self.dtype.itemsize
        with _opened(self.path) as file, _member(file, self.member) as stream:
            _, by_columns, _ = _header(stream)
            if by_columns and rows and size:
                yield from self._across_columns(stream, rows)
                return
            for _ in range(self.shape[0] // rows if rows else 1):
                block = np.frombuffer(stream.read(size), self.dtype)
                yield block.reshape(shape, order="F" if by_columns else "C")

    def _across_columns(self, stream: IO[bytes], rows: int) -> Iterator[Array]:
        """In Fortran order each row is spread over the whole array, so a copy of it is mapped."""
        with tempfile.TemporaryFile() as copy:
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


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    return npy.read_array_header_2_0(stream)


def find_arrays(path: PathLike) -> dict[str, StoredArray]:
    """Like `read_arrays`, but reads only the headers."""

    def found(stream: IO[bytes], member: str | None, size: int) -> StoredArray:
        shape, _, dtype = _header(stream)
        lacking = stream.tell() + prod(shape) * dtype.itemsize > size
        if min(shape, default=0) < 0 or (lacking and not dtype.hasobject):
            raise ValueError("the header promises more than there is")
        return StoredArray(path, member, shape, dtype)

    with _opened(path) as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return {"": found(file, None, size)}
        arrays = {}
        archive = zipfile.ZipFile(file)
        for entry in archive.infolist():
            with archive.open(entry) as stream:
                name = entry.filename
                arrays[name.removesuffix(".npy")] = found(stream, name, entry.file_size)
        return arrays


def read_arrays(path: PathLike) -> dict[str, Array]:
    """The arrays in a file, by name and in order. That of a `.npy` file has no name."""
    with _opened(path) as file:
        loaded = np.load(file, allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def write_arrays(path: PathLike, named: Iterable[tuple[str, Array]]) -> None:
    """Writes a `.npz` file as the arrays come, so that they need not all be in memory."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in named:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # Strings are objects, which only a pickle could hold.
                np.save(entry, array.astype(bytes) if array.dtype == object else array)
