"""Detects the kind of source that the user has given, and opens it as a `Dataset`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from roundel.compiler.program import Port
from roundel.data.dataset import Dataset, Sample, Spool
from roundel.data.decoding import DecodedImage
from roundel.data.images import fit_image, holds_pixels
from roundel.data.names import InputNames
from roundel.data.paths import PathReader
from roundel.data.records import RecordSource, item_record, named_record, stack_record
from roundel.data.request import Data, RandomSource, context_of
from roundel.data.sample_splitting import SampleRecord, SampleSplitter
from roundel.data.values import InputConverter, takes_reals
from roundel.errors import InputError, OptionError, located
from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.runtime.input_shapes import static_ports, with_given_shapes

_ITERATION = ("__iter__", "__getitem__")
_GIVE_DATA = (
    "give some inputs like those that the model will meet, with --data, "
    "or ask for random ones with --random N or roundel.Data.random()"
)


def open_data(source: object, ports: Sequence[Port], *, also: Sequence[Port] = ()) -> Dataset:
    """Opens `source` as samples in the types and shapes of `ports`. A Dataset is kept as it is.

    `also` holds the inputs of a second model that will be given the same samples.
    """
    data = source if isinstance(source, Data) else Data(source)
    if data.source is None:
        raise InputError("there is no data", remedy=_GIVE_DATA)
    if isinstance(data.source, Dataset):
        dataset = data.source
    else:
        dataset = _SourceOpener(data, ports, also).dataset()
    return dataset.first(data.limit) if data.limit else dataset


class _SourceOpener:
    def __init__(self, data: Data, ports: Sequence[Port], also: Sequence[Port]) -> None:
        self.data, self.ports = data, ports
        self.inputs = InputNames(ports, context_of(data).model)
        self.converters = [
            InputConverter([port, *also[number : number + 1]], data, number)
            for number, port in enumerate(ports)
        ]

    def dataset(self) -> Dataset:
        source = self.data.source
        if not self.ports:
            raise InputError("the model has no inputs to give data to")
        if self.data.is_scaled and not any(map(takes_reals, self.ports)):
            raise OptionError("a mean or deviation is given, but the model takes plain integers")
        if isinstance(source, RandomSource):
            given = with_given_shapes(self.ports, source.input_shapes)
            records = partial(
                _random_records, source, static_ports(given, "real inputs with --data")
            )
            return self._dataset_of([RecordSource(records, source.samples)])
        if paths := self._paths(source):
            found = PathReader(self.data, self.inputs).parts(paths)
            return self._dataset_of(
                [self._stack(p) if isinstance(p, SampleRecord) else p for p in found]
            )
        if isinstance(source, Mapping):
            return self._dataset_of([self._stack(named_record("the data", source, self.inputs))])
        if hasattr(source, "__array__"):
            return self._dataset_of([self._stack(stack_record("the data", source))])
        if callable(source) and not isinstance(source, Iterable):
            source = source()
        if isinstance(source, bytes) or not any(map(partial(hasattr, source), _ITERATION)):
            raise OptionError(
                f"expected a path, arrays or an iterable of samples, but got {source!r:.60}"
            )
        dataset = self._dataset_of([RecordSource(partial(self._items, source), None)])  # type: ignore[arg-type]
        if isinstance(source, Sequence):
            dataset.count = len(source)
            return dataset
        # Any other iterable may give different samples on a second pass, so it is spooled.
        return Dataset(Spool(iter(dataset)).read)

    def _dataset_of(self, parts: Sequence[RecordSource]) -> Dataset:
        def samples() -> Iterator[Sample]:
            for part in parts:
                for record in chain.from_iterable(map(self._resized, part.records())):
                    for sample in SampleSplitter(
                        record, self.ports, stacked=part.stacked
                    ).samples():
                        yield self._convert(sample, record.image_types)

        counts = [part.length for part in parts]
        return Dataset(samples, None if None in counts else sum(filter(None, counts)))

    def _convert(self, sample: Sample, image_types: Sequence[str | None]) -> Sample:
        types = image_types or [None] * len(self.ports)
        with located(sample.name):
            arrays = tuple(
                converter.convert(array, image_type, beside_image=any(types))
                for converter, array, image_type in zip(
                    self.converters, sample.arrays, types, strict=True
                )
            )
        return sample._replace(arrays=arrays)

    def _image_splitter(self, record: SampleRecord) -> SampleSplitter | None:
        """Returns a splitter of the array into images, if they are to be resized."""
        is_wanted = self.data.resize and not any(record.image_types) and len(record.stacks) == 1
        if not is_wanted or not holds_pixels(record.stacks[0]):
            return None
        decoded = self.ports[0]._replace(shape=(1, *record.stacks[0].shape[-3:]))
        return SampleSplitter(record, [decoded], stacked=True)

    def _resized(self, record: SampleRecord) -> Iterator[SampleRecord]:
        if not (self.data.resize and (images := self._image_splitter(record))):
            yield record
            return
        for name, (batch,), _, target, _ in images.samples():
            with located(name):
                pixels = fit_image(DecodedImage.of(batch[0]), self.ports[0], self.data.resize)
            yield SampleRecord(name, [pixels], target, image_types=["uint8"])

    def _stack(self, record: SampleRecord) -> RecordSource:
        images = self._image_splitter(record)
        splitter = images or SampleSplitter(record, self.ports, stacked=True)
        return RecordSource(lambda: [record], splitter.count, stacked=not images)

    def _items(self, items: Iterable[object]) -> Iterator[SampleRecord]:
        for number, item in enumerate(items):
            yield item_record(f"sample {number}", item, self.inputs)

    def _paths(self, source: object) -> list[Path]:
        listed: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
        takes_text = listed is source and any(port.dtype is DType.STRING for port in self.ports)
        if not all(isinstance(i, os.PathLike if takes_text else str | os.PathLike) for i in listed):
            return []
        names = list(map(os.fsdecode, listed))
        if any(not name or "\0" in name for name in names):
            raise OptionError(f"expected the path of some data, but got {source!r:.60}")
        return list(map(Path, names))


def _random_records(request: RandomSource, ports: Sequence[Port]) -> Iterator[SampleRecord]:
    generator = np.random.default_rng(request.seed)
    for number in range(request.samples):
        yield SampleRecord(f"random sample {number}", [_random_array(generator, p) for p in ports])


def _random_array(generator: np.random.Generator, port: Port) -> Array:
    shape = shape_hint(port.shape)
    if port.dtype is DType.STRING:
        return np.full(shape, b"text", object)
    if port.dtype.is_float or port.dtype is DType.COMPLEX64:
        return np.asarray(generator.uniform(-5, 5, shape))
    low, high = port.dtype.limits if port.scale else (0, 1 if port.dtype is DType.BOOL else 100)
    return np.asarray(generator.integers(low, high, shape, endpoint=True), port.dtype.numpy)
