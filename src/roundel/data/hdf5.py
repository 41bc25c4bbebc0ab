"""Reads and writes ONE's HDF5 format: a dataset /value/RECORD/INPUT for each sample's input."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from roundel.data.listing import listed_files
from roundel.data.names import InputNames
from roundel.data.raw import expect_size, from_raw
from roundel.data.sample_splitting import SampleRecord
from roundel.errors import FileError, InputError, located
from roundel.extras import require
from roundel.files import PathLike, reading, replacing
from roundel.formats.arrays import read_arrays
from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.ir.tensor import MAX_TENSOR_BYTES

MAGIC = b"\x89HDF\r\n\x1a\n"
_LAYOUT = "it should have the datasets /value/RECORD/INPUT, each numbered from 0"
#: The file is reopened this often, since HDF5's metadata cache grows with each record read.
_RECORDS_FOR_EACH_OPENING = 256


def _h5py() -> Any:
    require("HDF5", "h5py")
    import h5py

    return h5py


@contextmanager
def _values(path: PathLike) -> Iterator[Any]:
    h5py = _h5py()
    with reading(path) as file:
        try:
            with h5py.File(file, "r") as root:
                if not isinstance(root.get("value"), h5py.Group):
                    raise FileError(f"{path} has no group named value", remedy=_LAYOUT)
                yield root["value"]
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise FileError(f"{path} is not a whole HDF5 file: {error}") from error


def count_records(path: PathLike) -> int:
    with _values(path) as values:
        return len(values)


def read_records(path: PathLike, inputs: InputNames) -> Iterator[SampleRecord]:
    count = count_records(path)
    for start in range(0, count, _RECORDS_FOR_EACH_OPENING):
        with _values(path) as values:
            is_raw = "rawData" in values.attrs
            for number in range(start, min(start + _RECORDS_FOR_EACH_OPENING, count)):
                name = f"{path}, record {number}"
                with located(name):
                    arrays = _arrays(values.get(str(number)), inputs, is_raw)
                yield SampleRecord(name, arrays)


def _arrays(group: Any, inputs: InputNames, is_raw: bool) -> list[Array]:
    h5py, ports = _h5py(), inputs.ports
    if not isinstance(group, h5py.Group):
        raise FileError("there is no such group", remedy=_LAYOUT)
    if len(group) != len(ports):
        raise InputError(f"it has {len(group)} inputs, but the model takes {len(ports)}")
    arrays = []
    # A record that was packed from a list remembers the names of its files.
    files = str(group.attrs.get("desc", "")).split(",") if len(ports) > 1 else []
    order = inputs.order(list(map(Path, files))) if len(files) == len(ports) else range(len(ports))
    for number, port in zip(order, ports, strict=True):
        stored = group.get(str(number))
        if not isinstance(stored, h5py.Dataset) or stored.shape is None:
            raise FileError(f"it has no dataset {number}", remedy=_LAYOUT)
        if is_raw:
            expect_size(stored.nbytes, [port])
        if stored.nbytes > MAX_TENSOR_BYTES:
            raise InputError(f"input {number} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")
        _expect_within_file(stored, number)
        array = np.asarray(stored[()])
        arrays += from_raw(array.tobytes(), [port]) if is_raw else [array]
    return arrays


def _expect_within_file(stored: Any, number: int) -> None:
    """Refuses external or partly written datasets, which HDF5 would fetch or fill in silently."""
    if stored.external or stored.is_virtual:
        raise FileError(f"dataset {number} lies in another file", remedy="copy it into this one")
    if stored.chunks:
        counts = (ceil_div(n, step) for n, step in zip(stored.shape, stored.chunks, strict=True))
        is_whole = stored.id.get_num_chunks() >= prod(counts)
    else:
        is_whole = stored.id.get_storage_size() or not stored.size
    if not is_whole:
        raise FileError(f"dataset {number} was not written in full")


def pack_list(list_path: PathLike, path: PathLike, *, raw: bool) -> int:
    """Writes the raw or `.npy` files that a list names as one HDF5 file. Returns its records."""
    h5py = _h5py()
    with replacing(path) as file, h5py.File(file, "w") as root:
        values = root.create_group("value")
        if raw:
            values.attrs["rawData"] = "1"
        for number, (_, files) in enumerate(listed_files(list_path)):
            record = values.create_group(str(number))
            for position, listed in enumerate(files):
                record.create_dataset(str(position), data=_content(listed, raw))
            record.attrs["desc"] = ",".join(listed.name for listed in files)
        if not values.keys():
            raise FileError(f"{list_path} lists no files")
        return len(values)


def _content(path: Path, raw: bool) -> Array:
    if raw:
        with reading(path) as file:
            return np.frombuffer(file.read(), np.uint8)
    array = read_arrays(path).get("")
    if array is None or array.dtype.kind not in "biufc":
        raise FileError(f"{path} is not a .npy file of numbers")
    return array
