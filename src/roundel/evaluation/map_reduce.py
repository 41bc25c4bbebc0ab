"""Runs map-reduce over chunks of samples, in this process or on any `Executor`.

The data alone decides the chunks and their results are merged in order, so the result does not
depend on the executor.
"""

import os
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Generic, TypeAlias, TypeVar

from roundel.data import Dataset, Sample
from roundel.errors import OptionError
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.progress import Progress
from roundel.runtime.cores import usable_cores

Result = TypeVar("Result")
Job: TypeAlias = Callable[[list[Sample]], Result]

CHUNK_SAMPLES = 16
_CHUNK_BYTES = 8 << 20
#: An executor does not say how many workers it has, so this goes by the processors here.
CHUNKS_IN_FLIGHT = min(max(2 * usable_cores(), 16), 64)
_JOBS_KEPT = 2

#: The jobs that this process has started, which its threads can use without pickling.
_own_jobs: dict[str, Job[Any]] = {}
#: The last few jobs that this process received as a worker.
_sent_jobs: dict[str, Job[Any]] = {}
_sent_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)


def map_merge(
    job: Job[Result],
    merge: Callable[[Result, Result], Result],
    dataset: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
    chunk_size: int = CHUNK_SAMPLES,
) -> Result:
    with closing(map_chunks(job, dataset, executor, progress, chunk_size)) as results:
        return reduce(merge, results)


def map_chunks(
    job: Job[Result],
    dataset: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
    chunk_size: int = CHUNK_SAMPLES,
) -> Generator[Result, None, None]:
    """Yields each chunk's result in order. `job` must be picklable and thread-safe."""
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(
            f"expected a concurrent.futures.Executor, but got {executor!r:.60}",
            remedy="a Dask client gives one with get_executor()",
        )
    chunks, done = _chunks(dataset, chunk_size), 0
    if executor is None:
        results = ((len(chunk), job(chunk)) for chunk in chunks)
    else:
        results = _Dispatcher(job, executor).results(chunks)
    with closing(results):
        for samples, result in results:
            done += samples
            if progress and dataset.count:
                progress(min(done / dataset.count, 1))
            yield result


def _chunks(samples: Iterable[Sample], max_samples: int) -> Iterator[list[Sample]]:
    chunk, size = [], 0
    for sample in samples:
        chunk.append(sample)
        size += sum(array.nbytes for array in sample.arrays)
        if len(chunk) == max_samples or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


@dataclass(frozen=True)
class _Task:
    """A chunk to run. It is one object, since Dask searches lists and tuples for its own tasks."""

    key: str
    samples: list[Sample]
    pickled_job: bytes | None = None


def _work(task: _Task) -> list[Any]:
    """Returns the result in a list, or an empty list if this worker has yet to receive the job."""
    job = _own_jobs.get(task.key)
    if job is None:
        with _sent_lock.held():
            if task.key not in _sent_jobs and task.pickled_job:
                _sent_jobs[task.key] = pickle.loads(task.pickled_job)
                for key in list(_sent_jobs)[:-_JOBS_KEPT]:
                    del _sent_jobs[key]
            job = _sent_jobs.get(task.key)
    return [] if job is None else [job(task.samples)]


@dataclass
class _PendingTask:
    task: _Task
    future: Future[list[Any]]


class _Dispatcher(Generic[Result]):
    """Submits chunks to an executor, and yields their results in order.

    An executor cannot broadcast, so a chunk is sent without the job, and sent again with the
    pickled job if its worker lacks that.
    """

    def __init__(self, job: Job[Result], executor: Executor) -> None:
        self._job, self._executor = job, executor
        self._key = os.urandom(16).hex()
        self._pending: deque[_PendingTask] = deque()

    @cached_property
    def _pickled_job(self) -> bytes:
        return pickle.dumps(self._job, pickle.HIGHEST_PROTOCOL)

    def results(self, chunks: Iterable[list[Sample]]) -> Generator[tuple[int, Result], None, None]:
        _own_jobs[self._key] = self._job
        try:
            for chunk in chunks:
                task = _Task(self._key, chunk)
                self._pending.append(_PendingTask(task, self._submit(task)))
                if len(self._pending) == CHUNKS_IN_FLIGHT:
                    yield self._oldest()
            while self._pending:
                yield self._oldest()
        finally:
            for pending in self._pending:
                pending.future.cancel()
            del _own_jobs[self._key]

    def _submit(self, task: _Task) -> Future[list[Any]]:
        try:
            return self._executor.submit(_work, task)
        except RuntimeError as error:
            raise OptionError(f"the executor takes no work: {error}") from error

    def _oldest(self) -> tuple[int, Result]:
        oldest = self._pending[0]
        while not (oldest.future.done() and oldest.future.result()):
            running = []
            for pending in self._pending:
                future = pending.future
                if future.done() and not future.exception() and not future.result():
                    future = self._submit(replace(pending.task, pickled_job=self._pickled_job))
                if future is not pending.future or not future.done():
                    running.append(future)
                pending.future = future
            if oldest.future in running:
                wait(running, return_when=FIRST_COMPLETED)
        self._pending.popleft()
        return len(oldest.task.samples), oldest.future.result()[0]
