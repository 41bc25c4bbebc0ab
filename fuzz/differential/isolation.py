"""Runs a function in a child process, so that a crash or a hang becomes an exception."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
#: In CPU time, so that a busy machine raises no false alarm.
_MAX_SECONDS = 60
#: In wall-clock time, for a child that deadlocks.
_MAX_SECONDS_WAITING = 600


class ChildError(Exception):
    """Holds the child's traceback, or how it died."""


def isolated(function: Callable[[], _T]) -> _T:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def serve() -> None:
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MAX_SECONDS_WAITING)
        try:
            sender.send((function(), None))
        except Exception:
            sender.send((None, traceback.format_exc()))

    child = context.Process(target=serve)
    child.start()
    sender.close()
    try:
        result, failure = receiver.recv()
    except EOFError:
        child.join()
        code = child.exitcode or 0
        raise ChildError(f"died: {signal.strsignal(-code) if code < 0 else code}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if failure:
        raise ChildError(failure)
    return result  # type: ignore[no-any-return]
