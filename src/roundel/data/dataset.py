"""Samples, and a stream of them that can be gone through many times."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import IO, NamedTuple

from roundel.errors import InputError
from roundel.files import keeping_aside
from roundel.ir import Array

_GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """The inputs of one run. `name` says where it came from, for errors."""

    name: str
    arrays: tuple[Array, ...]
    #: A class for each row of the batch, or nothing.
    labels: tuple[int, ...] = ()
    #: What the labels were made from, as it was given, whether or not it stands for classes.
    target: Array | None = None


class Dataset:
    """Gives the same samples, and at least one, each time that it is iterated."""

    def __init__(self, samples: Callable[[], Iterator[Sample]], count: int | None = None) -> None:
        self._samples = samples
        #: What the source suggests, if anything, until the end has been reached.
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
        """The exact number of samples, which may take a pass over them."""
        return self.count if self._is_counted and self.count else sum(1 for _ in self)

    def spread(self, count: int) -> "Dataset":
        """At most so many samples, one from each of as many equal stretches.

        Its place in the stretch varies, or classes that take turns could all be missed but one.
        """
        total = self.counted()
        count = min(count, total)
        stretches = enumerate(pairwise(n * total // count for n in range(count + 1)))
        chosen = {start + int(n * _GOLDEN % 1 * (end - start)) for n, (start, end) in stretches}
        return Dataset(lambda: (s for n, s in enumerate(self) if n in chosen), count)

    def first(self, count: int) -> "Dataset":
        return Dataset(lambda: islice(self, count), self.count and min(self.count, count))


class Spool:
    """Keeps what an iterator gives in a temporary file, so that it can be read again."""

    def __init__(self, samples: Iterator[Sample]) -> None:
        self._samples = samples
        with keeping_aside("the samples"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this)
        weakref.finalize(self, _discard, self._file)
        self._end = 0
        #: An iterator that has failed would otherwise seem to have ended.
        self._failure: BaseException | None = None

    def read(self) -> Iterator[Sample]:
        position = 0
        while sample := self._kept(position) if position < self._end else self._next():
            position = self._file.tell()
            yield sample

    def _kept(self, position: int) -> Sample:
        self._file.seek(position)
        sample: Sample = pickle.load(self._file)
        return sample

    def _next(self) -> Sample | None:
        if self._failure:
            raise self._failure
        try:
            if sample := next(self._samples, None):
                self._keep(sample)
        except BaseException as failure:
            self._failure = failure
            raise
        return sample

    def _keep(self, sample: Sample) -> None:
        with keeping_aside("the samples"):
            self._file.seek(self._end)
            pickle.dump(sample, self._file)
            self._file.flush()
        self._end = self._file.tell()


def _discard(file: IO[bytes]) -> None:
    # Closing writes out what a full disk has refused already.
    with suppress(OSError):
        file.close()
