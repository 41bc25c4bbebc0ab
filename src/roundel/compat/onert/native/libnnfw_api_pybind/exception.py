"""Mirrors onert's errors. Each is a RoundelError too, and gives the cause in its text."""

from collections.abc import Iterator
from contextlib import contextmanager

from roundel.errors import RoundelError


class OnertError(RoundelError, RuntimeError):
    """Any failure of a session."""


class OnertInvalidStateError(OnertError):
    """A call came out of order."""


class OnertOutOfMemoryError(OnertError):
    """There is no room for the model's tensors."""


class OnertUnexpectedNullError(OnertError):
    """Never raised: it is here for programs that catch it."""


class OnertInsufficientOutputError(OnertError):
    """Never raised, since outputs are allocated for each run."""


class OnertDeprecatedApiError(OnertError):
    """Never raised: it is here for programs that catch it."""


@contextmanager
def as_onert_errors() -> Iterator[None]:
    try:
        yield
    except OnertError:
        raise
    except RoundelError as error:
        raise OnertError(str(error)) from error
    except MemoryError as error:
        raise OnertOutOfMemoryError(f"out of memory: {error}") from error
