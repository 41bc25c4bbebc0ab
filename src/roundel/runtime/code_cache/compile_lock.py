"""Lets one process compile a program while others wait for it, and shows progress on a terminal.

The lock is `flock` on a file, which the system releases if its holder dies. The holder also
touches the file as a heartbeat, so nobody waits for a process that has been stopped.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from roundel.ir.locks import COMPILE_WAIT_SECONDS
from roundel.runtime.code_cache import cache

_POLL_SECONDS = 0.01
_TICK_SECONDS = 0.25
#: A holder that has shown no heartbeat for so long is not waited for.
_SILENT_SECONDS = 5.0
_PROGRESS_FROM_SECONDS = 1.0


@contextmanager
def compiling_alone(key: str) -> Iterator[None]:
    """Waits for any other compile of this entry. Without a lock to be had, it only goes on."""
    with ExitStack() as stack:
        stack.enter_context(_progress_shown())
        if sys.platform != "win32":
            with suppress(OSError):
                _lock(cache.make_directory() / f"{key}{cache.LOCK}", stack)
        yield


def _lock(path: Path, stack: ExitStack) -> None:
    import fcntl

    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    stack.callback(os.close, file)
    began = heard = time.monotonic()
    heartbeat = None
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        status, now = os.fstat(file), time.monotonic()
        if status.st_mtime_ns != heartbeat:
            heartbeat, heard = status.st_mtime_ns, now
        if not status.st_nlink or now > min(heard + _SILENT_SECONDS, began + COMPILE_WAIT_SECONDS):
            return
        time.sleep(_POLL_SECONDS)
    # The holder deletes the file when it has finished, which frees all who wait.
    if os.fstat(file).st_nlink:
        stack.callback(_remove, path)
        stack.enter_context(_repeating(lambda: os.utime(file)))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _repeating(action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` from another thread several times a second, while the block runs."""
    finished = threading.Event()

    def repeat() -> None:
        with suppress(OSError, ValueError):
            while not finished.wait(_TICK_SECONDS):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    # A process at its limit of threads, or one that is exiting, does without.
    with suppress(RuntimeError):
        thread.start()
    try:
        yield
    finally:
        finished.set()
        if thread.is_alive():
            thread.join()


def _is_free_terminal(stream: object) -> bool:
    """While a command shows a progress bar of its own, Rich has replaced the stream."""
    with suppress(AttributeError, ValueError):
        return not hasattr(stream, "rich_proxied_file") and stream.isatty()  # type: ignore[attr-defined]
    return False


@contextmanager
def _progress_shown() -> Iterator[None]:
    stream, began, line = sys.stderr, time.monotonic(), ""
    if not _is_free_terminal(stream):
        yield
        return

    def show() -> None:
        nonlocal line
        if (seconds := time.monotonic() - began) >= _PROGRESS_FROM_SECONDS:
            line = f"Compiling the model: {seconds:.0f} s"
            print(f"\r{line}", end="", file=stream, flush=True)

    try:
        with _repeating(show):
            yield
    finally:
        if line:
            with suppress(OSError, ValueError):
                print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)
