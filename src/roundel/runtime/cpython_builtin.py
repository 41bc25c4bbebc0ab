"""Makes a program a Python builtin, since ctypes would cost more than a small model does.

The generated function takes arrays of exactly the types that the program expects, prepares it if
their shapes are new, allocates the outputs and runs. Anything else goes to a Python function,
which converts or complains. `builtin_code` generates it, and this module binds it to a program.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from roundel.compiler.program import TableLayout
from roundel.ir import Array

Builtin = Callable[..., list[Array]]

BUILTIN = "roundel_builtin"
PYTHON_IMPORTS = (
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyList_New",
    "PyList_SetItem",
    "PyObject_CallNoArgs",
    "PyObject_Vectorcall",
    "PyTuple_GetItem",
    "Py_DecRef",
    "Py_IncRef",
)
_METH_FASTCALL_WITH_KEYWORDS = 0x82
#: The place of `PyArray_NewFromDescr` in NumPy's C API, which its ABI fixes.
_NEW_FROM_DESCR = 94


class StateWord(IntEnum):
    """The words that the builtins of one table share. A `PortWord` for each array follows."""

    BUSY = 0
    #: Whether the table is ready for the input shapes that it holds.
    PREPARED = 1
    TABLE = 2
    TOTAL_WORK_SLOT = 3
    ARRAY_TYPE = 4
    NEW_ARRAY = 5
    STATUS = 6
    INPUTS = 7
    OUTPUTS = 8
    COPIES_OUTPUTS = 9
    #: For the `large_output` handler, the number of the port that it is to return.
    LARGE_PORT = 10
    #: Scratch for the shape of the array that an aligned output is a view of.
    PADDED_LENGTH = 11
    PORTS = 12


class PortWord(IntEnum):
    DTYPE = 0
    RANK = 1
    FIRST_DIM_SLOT = 2
    #: For an output whose shape depends on data, the size of an element. Otherwise 0.
    COPIED_ITEM_BYTES = 3


class Handlers(NamedTuple):
    """The Python functions to which a builtin passes its arguments when it cannot go on."""

    #: For arguments of other types, or shapes that the program refuses.
    mismatch: Builtin
    #: For a call that comes while another one has the table.
    busy: Builtin
    #: For a run that has failed. The table is still the caller's.
    fault: Builtin
    #: For an output in the program's memory that is cheaper to give away than to copy.
    large_output: Callable[..., Array]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _builtin_constructor() -> Callable[..., Builtin]:
    """Not looked up at import, since the reference engine also serves Pythons that lack it."""
    signature = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    return ctypes.PYFUNCTYPE(*signature)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _array_constructor() -> int:
    signature = ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    contents = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    return int(contents(capsule, None)[_NEW_FROM_DESCR])


class BuiltinState:
    """What the generated function needs to know of one program and one table."""

    def __init__(self, manifest: TableLayout, table: Array) -> None:
        words = [0] * StateWord.PORTS
        slot = manifest.first_input_dim_slot
        copied = [False] * len(manifest.inputs)
        copied += manifest.data_sized_outputs
        for port, is_copied in zip((*manifest.inputs, *manifest.outputs), copied, strict=True):
            dtype = port.dtype.numpy
            words += [id(dtype), len(port.shape), slot, dtype.itemsize if is_copied else 0]
            slot += len(port.shape)
        words[StateWord.TABLE] = table.ctypes.data
        words[StateWord.TOTAL_WORK_SLOT] = manifest.total_work_slot
        words[StateWord.ARRAY_TYPE], words[StateWord.NEW_ARRAY] = (
            id(np.ndarray),
            _array_constructor(),
        )
        words[StateWord.INPUTS], words[StateWord.OUTPUTS] = (
            len(manifest.inputs),
            len(manifest.outputs),
        )
        words[StateWord.COPIES_OUTPUTS] = any(copied)
        self._words = np.array(words, np.int64)

    @property
    def status(self) -> int:
        """What the last run that failed returned."""
        return int(self._words[StateWord.STATUS])

    def large_output(self, table: Array) -> tuple[int, list[int]]:
        """Returns the number and the shape of the port that `Handlers.large_output` is for."""
        words = self._words.data
        number = words[StateWord.LARGE_PORT]
        port = words[StateWord.PORTS + number * len(PortWord) :]
        first = port[PortWord.FIRST_DIM_SLOT]
        return number, table.data[first : first + port[PortWord.RANK]].tolist()

    def make_builtin(self, address: int, handlers: Handlers, keeping: Sequence[object]) -> Builtin:
        """Binds the function at `address` to this state. `keeping` lives as long as the result."""
        doc = b"Runs the model on one array for each input, and returns a list of new arrays."
        definition = _MethodDefinition(b"run", address, _METH_FASTCALL_WITH_KEYWORDS, doc)
        owner = (*handlers, self._words, definition, *keeping)
        return _builtin_constructor()(ctypes.addressof(definition), owner, None)
