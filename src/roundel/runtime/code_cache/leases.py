"""Maps files so that writing to them or truncating them cannot harm this process.

A plain mapping changes with its file, and raises SIGBUS past the end of a truncated one. These hold
a Linux *read lease*: whoever opens the file for writing is made to wait, and a thread of this
process gets a signal. It puts a private copy at the same addresses, and then lets the writer go on.
Deleting the file, or renaming another over it, needs no such care.
"""

import ctypes
import mmap
import os
import signal
import struct
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np

from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ir.mapping import MappedFile

AVAILABLE = sys.platform == "linux"
if AVAILABLE:
    import fcntl

# Linux's constants that not every supported Python names.
_F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED = 15, 0, 0x10

_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)
_mappings: weakref.WeakSet["_LeasedFile"] = weakref.WeakSet()
#: The system's number for the thread that waits for leases to break, or 0 before it has started.
_watcher = 0


class _LeasedFile(MappedFile):
    lease: int
    #: Closes the lease's descriptor. It is no longer alive once the pages are private.
    close_lease: "weakref.finalize[[int], _LeasedFile]"

    def take_lease(self, descriptor: int) -> None:
        """Opens the file again, so that the lease does not live on in a child's mapping."""
        lease = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(lease, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher_thread()))
            _set_lease(lease)
        except OSError:
            os.close(lease)
            raise
        self.lease, self.close_lease = lease, weakref.finalize(self, os.close, lease)
        self.close_lease.atexit = False

    def make_private(self) -> None:
        """Replaces the pages in one step, so a run that is reading them notices nothing."""
        with open(os.memfd_create("roundel"), "wb") as copy:  # noqa: PTH123
            copy.write(self)
            copy.flush()
            libc = ctypes.CDLL(None, use_errno=True)
            libc.mmap.restype = ctypes.c_void_p
            address = np.frombuffer(self, np.uint8).ctypes.data
            pages = ctypes.c_void_p(address), ctypes.c_size_t(len(self))
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if libc.mmap(*pages, mmap.PROT_READ, flags, copy.fileno(), ctypes.c_long()) != address:
                raise OSError(ctypes.get_errno(), "cannot replace a mapping")
        _mappings.discard(self)


def map_leased(descriptor: int) -> MappedFile | None:
    """Maps a file for reading, or returns None if it cannot be leased."""
    if AVAILABLE:
        with suppress(OSError, ValueError), _lock.held():
            mapping = _LeasedFile(descriptor, 0, access=mmap.ACCESS_READ)
            mapping.take_lease(descriptor)
            if os.fstat(descriptor).st_size == len(mapping):
                _mappings.add(mapping)
                return mapping
    return None


def has_writer(path: str) -> bool:
    """Returns whether a file is known to be open for writing, which a mapping of it may be."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            _set_lease(file.fileno())
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _set_lease(descriptor: int) -> None:
    # The default signal, SIGIO, would end a process that does not handle it. This one is ignored.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def _watcher_thread() -> int:
    global _watcher
    if not _watcher:
        reader, writer = os.pipe()
        try:
            # Not through `threading`, which gevent turns into coroutines that `sigwait` would stop.
            start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
            if start(("PyThread_start_new_thread", ctypes.pythonapi))(_watch, writer) == -1:
                raise OSError("cannot start a thread")
            _watcher = int(os.read(reader, 32))
        finally:
            os.close(reader)
    return _watcher


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def _watch(pipe: int) -> None:
    """Reports this thread's number through the pipe, and then serves broken leases for ever."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.write(pipe, b"%d" % threading.get_native_id())
    os.close(pipe)
    while True:
        signal.sigwait([signal.SIGURG])
        _give_up_broken_leases()


def _give_up_broken_leases() -> None:
    with _lock.held_at_once():
        for mapping in list(_mappings):
            with suppress(OSError):
                if fcntl.fcntl(mapping.lease, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                    mapping.make_private()
                    fcntl.fcntl(mapping.lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                    mapping.close_lease()


def _renew_in_child() -> None:
    """The inherited leases signal the parent, so a child takes its own."""
    global _watcher
    _watcher = 0
    with _lock.held_at_once():
        for mapping in list(_mappings):
            close_inherited = mapping.close_lease
            try:
                mapping.take_lease(mapping.lease)
            except OSError:
                mapping.make_private()
            close_inherited()


if AVAILABLE:
    os.register_at_fork(after_in_child=_renew_in_child)
