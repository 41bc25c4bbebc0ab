"""Tells what kind of source the user has named, and opens it as a dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roundel.compiler.program import Port
from roundel.data import hdf5
from roundel.data.dataset import Dataset, Sample, Spool
from roundel.data.images import find_images, fit_pixels, holds_pixels, is_image, read_image
from roundel.data.listing import folder_entries, listed_files
from roundel.data.raw import read_raw
from roundel.data.records import item_record, named_record, stack_record
from roundel.data.request import Data, Random
from roundel.data.stacks import Cutter, Record, Stack
from roundel.data.values import Converter, takes_reals
from roundel.errors import FileError, InputError, OptionError, located
from roundel.files import reading
from roundel.formats import arrays
from roundel.ir import Array, DType
from roundel.ir.dims import example_shape

_ITERATION = ("__iter__", "__getitem__")
_GIVE_DATA = (
    "give some inputs like those that the model will meet, with --data, "
    "or ask for random ones with --random N or roundel.Data.random()"
)


class _Part(NamedTuple):
    """What one file, folder or iterable holds."""

    records: Callable[[], Iterable[Record]]
    #: Of samples, if each record is one.
    length: int | None
    stacked: bool = False


def open_data(source: object, ports: Sequence[Port], *, also: Sequence[Port] = ()) -> Dataset:
    """The samples in `source`, in the types and shapes of `ports`. A Dataset is kept as it is.

    `also` holds the inputs of a second model that will be given the same samples.
    """
    data = source if isinstance(source, Data) else Data(source)
    if data.source is None:
        raise InputError("there is no data", remedy=_GIVE_DATA)
    if isinstance(data.source, Dataset):
        dataset = data.source
    else:
        dataset = _Opener(data, ports, also).dataset()
    return dataset.first(data.limit) if data.limit else dataset


class _Opener:
    def __init__(self, data: Data, ports: Sequence[Port], also: Sequence[Port]) -> None:
        self.data, self.ports = data, ports
        self.converters = [
            Converter([port, *also[number : number + 1]], data) for number, port in enumerate(ports)
        ]

    def dataset(self) -> Dataset:
        source = self.data.source
        if not self.ports:
            raise InputError("the model has no inputs to give data to")
        if self.data.is_scaled and not any(map(takes_reals, self.ports)):
            raise OptionError("a mean or deviation is given, but the model takes plain integers")
        if isinstance(source, Random):
            return self._of([_Part(partial(self._random, source), source.samples)])
        if paths := self._paths(source):
            return self._of(self._files(paths))
        if isinstance(source, Mapping):
            return self._of([self._stack(named_record("the data", source, self.ports))])
        if hasattr(source, "__array__"):
            return self._of([self._stack(stack_record("the data", source))])
        if callable(source) and not isinstance(source, Iterable):
            source = source()
        if isinstance(source, bytes) or not any(map(partial(hasattr, source), _ITERATION)):
            raise OptionError(
                f"expected a path, arrays or an iterable of samples, but got {source!r:.60}"
            )
        dataset = self._of([_Part(partial(self._items, source), None)])  # type: ignore[arg-type]
        if isinstance(source, Sequence):
            dataset.count = len(source)
            return dataset
        # Even what can be iterated again may then give other samples.
        return Dataset(Spool(iter(dataset)).read)

    def _of(self, parts: Sequence[_Part]) -> Dataset:
        def samples() -> Iterator[Sample]:
            for part in parts:
                for record in chain.from_iterable(map(self._resized, part.records())):
                    for sample in Cutter(record, self.ports, stacked=part.stacked).samples():
                        yield self._converted(sample, record.pixels)

        counts = [part.length for part in parts]
        return Dataset(samples, None if None in counts else sum(filter(None, counts)))

    def _converted(self, sample: Sample, pixels: bool) -> Sample:
        pairs = zip(self.converters, sample.arrays, strict=True)
        with located(sample.name):
            return sample._replace(arrays=tuple(c.convert(a, pixels=pixels) for c, a in pairs))

    def _pictures(self, record: Record) -> Cutter | None:
        """Cuts an array into images, if it is to be resized."""
        is_wanted = self.data.resize and not record.pixels and len(record.stacks) == 1
        if not is_wanted or not holds_pixels(record.stacks[0]):
            return None
        picture = self.ports[0]._replace(shape=(1, *record.stacks[0].shape[-3:]))
        return Cutter(record, [picture], stacked=True)

    def _resized(self, record: Record) -> Iterator[Record]:
        if not (self.data.resize and (pictures := self._pictures(record))):
            yield record
            return
        for name, (batch,), _, target in pictures.samples():
            with located(name):
                pixels = fit_pixels(batch[0], self.ports[0], self.data.resize)
            yield Record(name, [pixels], target, pixels=True)

    def _stack(self, record: Record) -> _Part:
        pictures = self._pictures(record)
        cutter = pictures or Cutter(record, self.ports, stacked=True)
        return _Part(lambda: [record], cutter.count, stacked=not pictures)

    def _items(self, items: Iterable[object]) -> Iterator[Record]:
        for number, item in enumerate(items):
            yield item_record(f"sample {number}", item, self.ports)

    def _random(self, request: Random) -> Iterator[Record]:
        generator = np.random.default_rng(request.seed)
        for number in range(request.samples):
            yield Record(f"random sample {number}", [_drawn(generator, p) for p in self.ports])

    def _paths(self, source: object) -> list[Path]:
        listed: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
        takes_text = listed is source and any(port.dtype is DType.STRING for port in self.ports)
        if not all(isinstance(i, os.PathLike if takes_text else str | os.PathLike) for i in listed):
            return []
        names = list(map(os.fsdecode, listed))
        if any(not name or "\0" in name for name in names):
            raise OptionError(f"expected the path of some data, but got {source!r:.60}")
        return list(map(Path, names))

    def _files(self, paths: list[Path]) -> list[_Part]:
        if len(paths) == len(self.ports) > 1 and all(p.suffix.lower() == ".npy" for p in paths):
            return [self._stack(self._record(", ".join(map(str, paths)), paths))]
        return list(map(self._path, paths))

    def _path(self, path: Path) -> _Part:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if it may not be read)
        form = self.data.format or (None if is_folder else _recognized(path))
        if form == "hdf5":
            return _Part(partial(hdf5.read_records, path, self.ports), hdf5.count_records(path))
        if form == "list":
            count = sum(1 for _ in listed_files(path))
            if not count:
                raise FileError(f"{path} lists no files")
            return _Part(lambda: (self._record(*line) for line in listed_files(path)), count)
        if is_folder or form == "directory":
            return self._folder(path, form)
        if form == "images":
            return _Part(lambda: [self._image(path, None)], 1)
        return self._stack(self._arrays(path))

    def _folder(self, folder: Path, form: str | None) -> _Part:
        files = list(filter(os.path.isfile, folder_entries(folder)))
        stored = [p for p in files if _holds_arrays(p)] if form != "images" else []
        images = find_images(folder) if form in (None, "images") else []
        if stored and images:
            raise FileError(
                f"the folder {folder} has both arrays and images",
                remedy="choose with --data-format arrays or images",
            )
        if stored:
            return _Part(lambda: map(self._arrays, stored), len(stored))
        if images:
            return _Part(lambda: (self._image(*image) for image in images), len(images))
        if not files or form in ("arrays", "images"):
            wanted = form if form in ("arrays", "images") else "files of data"
            raise FileError(f"the folder {folder} has no {wanted}")
        return _Part(lambda: map(self._raw, files), len(files))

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


def _drawn(generator: np.random.Generator, port: Port) -> Array:
    shape = example_shape(port.shape)
    if port.dtype is DType.STRING:
        return np.full(shape, b"text", object)
    if port.dtype.numpy.kind in "fc":
        return np.asarray(generator.uniform(-5, 5, shape))
    low, high = port.dtype.limits if port.scale else (0, 1 if port.dtype is DType.BOOL else 100)
    return np.asarray(generator.integers(low, high, shape, endpoint=True), port.dtype.numpy)
