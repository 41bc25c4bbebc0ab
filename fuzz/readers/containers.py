"""Picks the mutator for a file's format, and mutates the entries of container formats."""

import io
import re
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from random import Random
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from fuzz.readers.generic_mutators import (
    INTEGERS,
    NAMES,
    REALS,
    WIDE_INTEGERS,
    a_few,
    mutate_bytes,
    mutate_json,
    mutate_text,
)
from fuzz.readers.model_mutators import mutate_flatbuffer, mutate_onnx, mutate_recipe
from roundel.formats.package.compiled import checksum
from roundel.ir import Array

_TYPES = ["|O", "<U0", "<U3", "|S0", "|V0", "|V4", ">f4", "<f2", "<f16", "<c8", "|b1", "<M8[s]"]
_ODD_TYPES = [[("a", "<f4")], [], ("<f4", (2,)), ("<f4",), "(0,)f4", "<U999999999", "f4,f4", None]
#: Where the contents of a `.npy` file start, as NumPy writes one.
_NPY_HEADER_BYTES = 128
_PACKAGE_TRAILER = struct.Struct("<3q8s")


def mutate(name: str, content: bytes, rng: Random) -> bytes:
    path = PurePath(name)
    mutator = _BY_SUFFIX.get(path.suffix or path.name, mutate_bytes)
    if mutator is mutate_json and rng.random() < 0.15:
        mutator = mutate_text
    return (mutator if rng.random() < 0.8 else mutate_bytes)(content, rng)


def _mutate_zip(content: bytes, rng: Random) -> bytes:
    """Mutates one entry, and recomputes the checksums so that the mutation gets past them."""
    written = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(written, "w") as new:
        # A program's JSON has far more to it than the other entries of a .pt2 file.
        programs = [entry for entry in old.infolist() if entry.filename.endswith("/model.json")]
        chosen = rng.choice(old.infolist() + programs * 20)
        for entry in old.infolist():
            stored = old.read(entry)
            if entry is chosen and rng.random() < 0.9:
                stored = mutate(entry.filename, stored, rng)
            elif entry is chosen:
                entry.filename = rng.choice(NAMES).encode(errors="replace").decode() or "x/"
                entry.compress_type = rng.choice([0, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
            new.writestr(entry, stored)
    whole = written.getvalue()
    return mutate_bytes(whole, rng) if rng.random() < 0.1 else whole


def _mutate_npy(content: bytes, rng: Random) -> bytes:
    array: Array = np.load(io.BytesIO(content))
    written = io.BytesIO()
    if array.tobytes().startswith(b'{"'):
        np.save(written, np.frombuffer(mutate_json(array.tobytes(), rng), np.uint8))
        return written.getvalue()
    header: dict[str, Any] = dict(np.lib.format.header_data_from_array_1_0(array))
    match rng.choice(["type", "shape", "shape", "order", "text"]):
        case "type":
            header["descr"] = rng.choice([*_TYPES, *_TYPES, *_ODD_TYPES])
        case "shape":
            header["shape"] = _other_shape(array.shape, rng)
        case "order":
            header["fortran_order"] = not header["fortran_order"]
        case "text":
            text = mutate_text(content[10:_NPY_HEADER_BYTES], rng)
            return content[:8] + len(text).to_bytes(2, "little") + text + array.tobytes()
    np.lib.format.write_array_header_1_0(written, header)
    return written.getvalue() + array.tobytes() * rng.choice([1, 4])


def _other_shape(shape: tuple[int, ...], rng: Random) -> tuple[int, ...]:
    dims = list(shape)
    for _ in range(rng.choice([1, 1, 2])):
        place = rng.randrange(len(dims) + 1)
        dims[place : place + rng.randrange(2)] = rng.choices(WIDE_INTEGERS, k=rng.randrange(2))
    return tuple(dims)


def _mutate_hdf5(content: bytes, rng: Random) -> bytes:
    import h5py

    if rng.random() < 0.6:
        return mutate_bytes(content, rng)
    stored = io.BytesIO(content)
    with h5py.File(stored, "r+") as root:
        names: list[str] = []
        root.visit(names.append)
        name = rng.choice(names)
        shape = _other_shape(getattr(root[name], "shape", ()), rng)
        del root[name]
        with suppress(TypeError, ValueError, OverflowError, OSError, RuntimeError):
            match rng.choice(["dataset", "dataset", "dataset", "link", "group", "nothing"]):
                case "dataset":
                    types = [*_TYPES, *_ODD_TYPES, h5py.string_dtype(), *["<f4"] * 10]
                    chunks = (1,) * len(shape) if rng.random() < 0.5 else None
                    root.create_dataset(name, shape, rng.choice(types) or "f4", chunks=chunks)
                case "link":
                    root[name] = h5py.SoftLink(rng.choice([f"/{name}", "/", "/absent"]))
                case "group":
                    root.create_group(name)
    return stored.getvalue()


def _mutate_safetensors(content: bytes, rng: Random) -> bytes:
    end = 8 + int.from_bytes(content[:8], "little")
    if rng.random() < 0.2:
        header = re.sub(rb'"F32"', rng.choice([b'"I32"', b'"U32"']), content[8:end], count=1)
    else:
        header = mutate_json(content[8:end], rng)
    return len(header).to_bytes(8, "little") + header + content[end:]


def _mutate_gguf(content: bytes, rng: Random) -> bytes:
    """Changes numbers of the header in place: a length, a type, a value, a letter or an offset."""
    changed = bytearray(content)
    for _ in a_few(rng):
        parts = rng.choice(_gguf_fields(content))
        # The last part is the value. Most changes to the others only break the framing.
        dtype, count, offset = rng.choice([parts[-1]] * 4 + [rng.choice(parts)])
        part, place = np.frombuffer(changed, dtype, count, offset), rng.randrange(count)
        near = [part[place].item() + step for step in (-1, 1)]
        choices = REALS if dtype.kind == "f" else rng.choice([near, WIDE_INTEGERS])
        part[place] = np.array(rng.choice(choices)).astype(dtype)
    return bytes(changed)


@cache
def _gguf_fields(content: bytes) -> list[list[tuple[np.dtype[Any], int, int]]]:
    """Returns the type, count and offset of each part of each key, and of some tensors' entries."""
    from gguf import GGUFReader

    with NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        reader = GGUFReader(file.name)
    start = reader.data.ctypes.data
    return [
        [(part.dtype, part.size, part.ctypes.data - start) for part in field.parts if part.size]
        for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors[::4]))
    ]


def _mutate_compiled(content: bytes, rng: Random) -> bytes:
    """Mutates the index, and recomputes its checksum so that the mutation gets past that."""
    offset, size, _, magic = _PACKAGE_TRAILER.unpack(content[-_PACKAGE_TRAILER.size :])
    index = bytearray(content[offset : offset + size])
    numbers = [n for n in range(size - 8) if index[n] and not any(index[n + 2 : n + 8])]
    struct.pack_into("<q", index, rng.choice(numbers), rng.choice(INTEGERS))
    changed = mutate_bytes(bytes(index), rng) if rng.random() < 0.3 else bytes(index)
    trailer = _PACKAGE_TRAILER.pack(offset, len(changed), checksum(changed), magic)
    return content[:offset] + changed + content[offset + size : -len(trailer)] + trailer


_BY_SUFFIX: dict[str, Callable[[bytes, Random], bytes]] = {
    **dict.fromkeys([".circle", ".tflite"], mutate_flatbuffer),
    **dict.fromkeys([".json", "MANIFEST", ".language"], mutate_json),
    **dict.fromkeys([".cfg", ".ini", ".part", ".txt", ".jinja", ".csv", ".tsv"], mutate_text),
    **dict.fromkeys([".zip", ".npz", ".pt2"], _mutate_zip),
    ".onnx": mutate_onnx,
    ".recipe": mutate_recipe,
    ".npy": _mutate_npy,
    ".gguf": _mutate_gguf,
    ".roundel": _mutate_compiled,
    ".h5": _mutate_hdf5,
    ".safetensors": _mutate_safetensors,
}
