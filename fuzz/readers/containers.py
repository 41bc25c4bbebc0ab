"""Picks the damage that suits a file, and reaches into the files that hold others."""

import io
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from random import Random
from typing import Any

import numpy as np

from fuzz.readers.models import damaged_flatbuffer, damaged_onnx, damaged_recipe
from fuzz.readers.plain import NAMES, WIDE_INTEGERS, damaged_bytes, damaged_json, damaged_text
from roundel.ir import Array

_TYPES = ["|O", "<U0", "<U3", "|S0", "|V0", "|V4", ">f4", "<f2", "<f16", "<c8", "|b1", "<M8[s]"]
_ODD_TYPES = [[("a", "<f4")], [], ("<f4", (2,)), ("<f4",), "(0,)f4", "<U999999999", "f4,f4", None]
#: Where the contents of a `.npy` file start, as NumPy writes one.
_NPY_HEADER_BYTES = 128


def damaged(name: str, content: bytes, rng: Random) -> bytes:
    path = PurePath(name)
    damage = _BY_SUFFIX.get(path.suffix or path.name, damaged_bytes)
    if damage is damaged_json and rng.random() < 0.15:
        damage = damaged_text
    return (damage if rng.random() < 0.8 else damaged_bytes)(content, rng)


def _damaged_zip(content: bytes, rng: Random) -> bytes:
    """The checksums are made anew, so that the damage gets past them."""
    written = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(written, "w") as new:
        chosen = rng.choice(old.infolist())
        for entry in old.infolist():
            stored = old.read(entry)
            if entry is chosen and rng.random() < 0.9:
                stored = damaged(entry.filename, stored, rng)
            elif entry is chosen:
                entry.filename = rng.choice(NAMES).encode(errors="replace").decode() or "x/"
                entry.compress_type = rng.choice([0, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
            new.writestr(entry, stored)
    whole = written.getvalue()
    return damaged_bytes(whole, rng) if rng.random() < 0.1 else whole


def _damaged_npy(content: bytes, rng: Random) -> bytes:
    array: Array = np.load(io.BytesIO(content))
    written = io.BytesIO()
    if array.tobytes().startswith(b'{"'):
        np.save(written, np.frombuffer(damaged_json(array.tobytes(), rng), np.uint8))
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
            text = damaged_text(content[10:_NPY_HEADER_BYTES], rng)
            return content[:8] + len(text).to_bytes(2, "little") + text + array.tobytes()
    np.lib.format.write_array_header_1_0(written, header)
    return written.getvalue() + array.tobytes() * rng.choice([1, 4])


def _other_shape(shape: tuple[int, ...], rng: Random) -> tuple[int, ...]:
    lengths = list(shape)
    for _ in range(rng.choice([1, 1, 2])):
        place = rng.randrange(len(lengths) + 1)
        lengths[place : place + rng.randrange(2)] = rng.choices(WIDE_INTEGERS, k=rng.randrange(2))
    return tuple(lengths)


def _damaged_hdf5(content: bytes, rng: Random) -> bytes:
    import h5py

    if rng.random() < 0.6:
        return damaged_bytes(content, rng)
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


def _damaged_safetensors(content: bytes, rng: Random) -> bytes:
    end = 8 + int.from_bytes(content[:8], "little")
    if rng.random() < 0.2:
        header = re.sub(rb'"F32"', rng.choice([b'"I32"', b'"U32"']), content[8:end], count=1)
    else:
        header = damaged_json(content[8:end], rng)
    return len(header).to_bytes(8, "little") + header + content[end:]


_BY_SUFFIX: dict[str, Callable[[bytes, Random], bytes]] = {
    **dict.fromkeys([".circle", ".tflite"], damaged_flatbuffer),
    **dict.fromkeys([".json", "MANIFEST", ".language"], damaged_json),
    **dict.fromkeys([".cfg", ".ini", ".part", ".txt", ".jinja"], damaged_text),
    **dict.fromkeys([".zip", ".npz"], _damaged_zip),
    ".onnx": damaged_onnx,
    ".recipe": damaged_recipe,
    ".npy": _damaged_npy,
    ".h5": _damaged_hdf5,
    ".safetensors": _damaged_safetensors,
}
