"""Tells what a file or a folder of data holds, and reads its records."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from roundel.compiler.program import Port
from roundel.data import hdf5
from roundel.data.images import find_images, is_image, read_image
from roundel.data.listing import folder_entries, listed_files
from roundel.data.raw import read_raw
from roundel.data.records import Part, named_record
from roundel.data.request import Data
from roundel.data.stacks import Record, Stack
from roundel.errors import FileError, InputError, located
from roundel.files import reading
from roundel.formats import arrays


class PathReader:
    def __init__(self, data: Data, ports: Sequence[Port]) -> None:
        self.data, self.ports = data, ports

    def parts(self, paths: list[Path]) -> list[Part | Record]:
        """A Record is of arrays that may each be a stack of samples."""
        if len(paths) == len(self.ports) > 1 and all(p.suffix.lower() == ".npy" for p in paths):
            return [self._record(", ".join(map(str, paths)), paths)]
        return list(map(self._path, paths))

    def _path(self, path: Path) -> Part | Record:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if it may not be read)
        form = self.data.format or (None if is_folder else _recognized(path))
        if form == "hdf5":
            return Part(partial(hdf5.read_records, path, self.ports), hdf5.count_records(path))
        if form == "list":
            count = sum(1 for _ in listed_files(path))
            if not count:
                raise FileError(f"{path} lists no files")
            return Part(lambda: (self._record(*line) for line in listed_files(path)), count)
        if is_folder or form == "directory":
            return self._folder(path, form)
        if form == "images":
            return Part(lambda: [self._image(path, None)], 1)
        return self._arrays(path)

    def _folder(self, folder: Path, form: str | None) -> Part:
        files = list(filter(os.path.isfile, folder_entries(folder)))
        stored = [p for p in files if _holds_arrays(p)] if form != "images" else []
        images = find_images(folder) if form in (None, "images") else []
        if stored and images:
            raise FileError(
                f"the folder {folder} has both arrays and images",
                remedy="choose with --data-format arrays or images",
            )
        if stored:
            return Part(lambda: map(self._arrays, stored), len(stored))
        if images:
            return Part(lambda: (self._image(*image) for image in images), len(images))
        if not files or form in ("arrays", "images"):
            wanted = form if form in ("arrays", "images") else "files of data"
            raise FileError(f"the folder {folder} has no {wanted}")
        return Part(lambda: map(self._raw, files), len(files))

    def _arrays(self, path: Path) -> Record:
        return named_record(str(path), arrays.find_arrays(path), self.ports)

    def _image(self, path: Path, label: int | None) -> Record:
        pixels = read_image(path, self.ports[0], self.data.resize)
        return Record(str(path), [pixels], None if label is None else np.array(label), pixels=True)

    def _raw(self, path: Path) -> Record:
        with located(path):
            return Record(str(path), read_raw(path, self.ports))

    def _record(self, place: str, files: list[Path]) -> Record:
        """From a file for each input, or one with them all."""
        if len(files) == 1 and not is_image(files[0]):
            with located(place):
                record = self._arrays(files[0]) if _holds_arrays(files[0]) else self._raw(files[0])
            return record._replace(name=f"{place}: {record.name}")
        with located(place):
            if len(files) != len(self.ports):
                raise InputError(
                    f"it names {len(files)} files, but the model takes {len(self.ports)} inputs"
                )
            stacks = list(map(self._input, files, self.ports))
        return Record(place, stacks, pixels=any(map(is_image, files)))

    def _input(self, path: Path, port: Port) -> Stack:
        if is_image(path):
            return read_image(path, port, self.data.resize)
        if _holds_arrays(path):
            return named_record(str(path), arrays.find_arrays(path), [port]).stacks[0]
        with located(path):
            return read_raw(path, [port])[0]


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in arrays.SUFFIXES


def _recognized(path: Path) -> str:
    with reading(path) as file:
        start = file.read(len(hdf5.MAGIC))
    if start.startswith(arrays.MAGIC) or _holds_arrays(path):
        return "arrays"
    if start == hdf5.MAGIC or path.suffix.lower() in (".h5", ".hdf5"):
        return "hdf5"
    return "images" if is_image(path) else "list"
