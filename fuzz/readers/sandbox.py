"""Runs cases in a child process, so that a crash, a hang or a memory blow-up is only reported."""

import faulthandler
import multiprocessing
import resource
import signal
import sys
import traceback
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from fuzz.readers.case import Seed, attempt

MAX_SECONDS = 10
MAX_BYTES = 1 << 30
#: For a case that waits, and so uses no processor time.
_MAX_WAITING_SECONDS = 300
#: Memory that is asked for but never touched is harmless, up to a model's largest tensors.
_MAX_RESERVED_BYTES = 10 << 30
#: A fresh process now and then keeps caches from being taken for one case's memory.
_CASES_FOR_EACH_PROCESS = 2000
_STANDARD_ERROR = 2


class Result(NamedTuple):
    number: int
    #: "accepted", "refused", or one line that is the same for faults with the same cause.
    outcome: str
    details: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome not in ("accepted", "refused")


def results(seeds: Sequence[Seed], first: int, folder: Path) -> Generator[Result, None, None]:
    """Yields results without end. A result's files stay in `folder` until the next is asked for."""
    context, number = multiprocessing.get_context("fork"), first
    while True:
        near, far = context.Pipe()
        child = context.Process(target=_serve, args=(seeds, folder, far), daemon=True)
        child.start()
        far.close()
        try:
            for _ in range(_CASES_FOR_EACH_PROCESS):
                near.send(number)
                result = _awaited(near, number, child)
                yield result
                number += 1
                if result.is_fault:
                    break
        finally:
            child.kill()
            child.join()


def _awaited(near: Connection, number: int, child: multiprocessing.process.BaseProcess) -> Result:
    if not near.poll(_MAX_WAITING_SECONDS):
        return Result(number, "it waits for ever")
    try:
        result: Result = near.recv()
    except EOFError:
        child.join()
        if child.exitcode == -signal.SIGPROF:
            return Result(number, f"it takes over {MAX_SECONDS} s")
        return Result(number, f"the process ends with status {child.exitcode}")
    return result


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _serve(seeds: Sequence[Seed], folder: Path, far: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_RESERVED_BYTES, _MAX_RESERVED_BYTES))
    faulthandler.enable(_STANDARD_ERROR)
    faulthandler.register(signal.SIGPROF, _STANDARD_ERROR, chain=True)
    baseline = _peak_bytes()
    while True:
        number = far.recv()
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            result = Result(number, attempt(seeds, number, folder))
        except BaseException as error:  # A panic in a library's Rust is no Exception.
            result = Result(number, _cause(error), traceback.format_exc(-8)[-4000:])
        if not result.is_fault and _peak_bytes() - baseline > MAX_BYTES:
            result = Result(number, f"it takes over {MAX_BYTES >> 20} MiB")
        far.send(result)


def _cause(error: BaseException) -> str:
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    place = next((f for f in reversed(frames) if "/roundel/" in f.filename), frames[-1])
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
