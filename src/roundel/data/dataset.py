"""Defines samples, the re-iterable `Dataset`, and a spool that makes an iterator re-iterable."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import IO, NamedTuple

from roundel.errors import InputError
from roundel.files import temporary_file_errors
from roundel.ir import Array

_GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """The inputs of one run. `name` says where it came from, for errors."""

    name: str
    arrays: tuple[Array, ...]
    #: A class for each row of the batch, or nothing.
    labels: tuple[int, ...] = ()
    #: The raw label array, whether or not it holds classes.
    target: Array | None = None
    #: For a model with several signatures, a call of each in order: its key and its inputs. The
    #: main graph's inputs are `arrays`, and None here.
    calls: tuple[tuple[str, tuple[Array, ...] | None], ...] = ()


class Dataset:
    """A stream that yields the same samples, at least one, each time that it is iterated."""

    def __init__(self, samples: Callable[[], Iterator[Sample]], count: int | None = None) -> None:
        self._samples = samples
        #: The source's estimate, if any, until a full pass has made it exact.
        self.count = count
        self._is_counted = False

    def __iter__(self) -> Iterator[Sample]:
        count = 0
        for sample in self._samples():
            count += 1
            yield sample
        if not count:
            raise InputError(
                "the data has no samples", remedy="give inputs like those that the model will meet"
            )
        self.count, self._is_counted = count, True

    def counted(self) -> int:
        """Returns the exact number of samples, which may take a pass over them."""
        return self.count if self._is_counted and self.count else sum(1 for _ in self)

    def spread(self, count: int) -> "Dataset":
        """Returns a stratified subset: one sample from each of at most `count` equal intervals."""
        return self.only(self.spread_indices(count))

    def spread_indices(self, count: int) -> set[int]:
        """Returns the indices of `spread`'s samples.

        The position within each interval follows a golden-ratio sequence, since a fixed stride
        through interleaved classes could select only one of them.
        """
        total = self.counted()
        count = min(count, total)
        intervals = enumerate(pairwise(n * total // max(count, 1) for n in range(count + 1)))
        return {start + int(n * _GOLDEN % 1 * (end - start)) for n, (start, end) in intervals}

    def only(self, indices: set[int]) -> "Dataset":
        return self._subset(indices.__contains__, len(indices))

    def without(self, indices: set[int]) -> "Dataset":
        return self._subset(lambda index: index not in indices, self.counted() - len(indices))

    def _subset(self, keeps: Callable[[int], bool], count: int) -> "Dataset":
        subset = Dataset(lambda: (s for index, s in enumerate(self) if keeps(index)), count)
        subset._is_counted = True
        return subset

    def first(self, count: int) -> "Dataset":
        return Dataset(lambda: islice(self, count), self.count and min(self.count, count))


class Spool:
    """Caches an iterator's samples in a temporary file, so that they can be read again."""

    def __init__(self, samples: Iterator[Sample]) -> None:
        self._samples = samples
        with temporary_file_errors("the samples"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this)
        weakref.finalize(self, _discard, self._file)
        self._end = 0
        #: An iterator that has failed would otherwise seem to have ended.
        self._failure: BaseException | None = None

    def read(self) -> Iterator[Sample]:
        position = 0
        while True:
            sample = self._load(position) if position < self._end else self._next()
            if sample is None:
                return
            position = self._file.tell()
            yield sample

    def _load(self, position: int) -> Sample:
        self._file.seek(position)
        sample: Sample = pickle.load(self._file)
        return sample

    def _next(self) -> Sample | None:
        if self._failure:
            raise self._failure
        try:
            if sample := next(self._samples, None):
                self._store(sample)
        except BaseException as failure:
            self._failure = failure
            raise
        return sample

    def _store(self, sample: Sample) -> None:
        with temporary_file_errors("the samples"):
            self._file.seek(self._end)
            pickle.dump(sample, self._file)
            self._file.flush()
        self._end = self._file.tell()


def _discard(file: IO[bytes]) -> None:
    # Closing writes out what a full disk has refused already.
    with suppress(OSError):
        file.close()
