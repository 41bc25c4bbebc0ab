"""Makes a program a Python builtin, since ctypes would cost more than a small model does.

The generated function takes arrays that are exactly what the program expects, allocates the
outputs and runs. Anything else goes to a Python function, which converts it or raises an error.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from roundel.compiler.program import INTERRUPTED
from roundel.ir import Array
from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Pointer, Value

BUILTIN = "roundel_builtin"
PYTHON_IMPORTS = (
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyList_New",
    "PyList_SetItem",
    "PyObject_Vectorcall",
    "PyTuple_GetItem",
    "Py_DecRef",
)
_OBJECT = U8.pointer
_METH_FASTCALL_WITH_KEYWORDS = 0x82
_CONTIGUOUS_AND_ALIGNED = 0x101
#: Whether this build of CPython can run without the GIL. Before 3.14, Windows has no `abiflags`.
_FREE_THREADED = "t" in getattr(sys, "abiflags", "") or "free-threading" in sys.version


class _Array(IntEnum):
    """The words of an ndarray after its object header, which NumPy's ABI fixes.

    The header is larger in free-threaded builds, but ends with the type in all.
    """

    TYPE = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


class _State(IntEnum):
    """The 64-bit words of a builtin's state.

    Each input's dtype, rank and dimensions follow them, then each output's shape and dtype.
    """

    BUSY = 0
    RELEASES_GIL = 1
    TABLE = 2
    FALLBACK = 3
    RAISE_FAULT = 4
    ARRAY_TYPE = 5
    EMPTY = 6
    STATUS = 7
    INPUTS = 8
    OUTPUTS = 9
    PORTS = 10


def _field(array: Value, word: _Array) -> Pointer:
    return Pointer(array).to(I64) + (object.__basicsize__ // 8 + word)


def _object_at(word: Pointer) -> Value:
    return word.to(_OBJECT).load()


def builtin_function(entry: str) -> Function:
    """Generates the builtin's code, which is the same for every program."""
    f = Builder(BUILTIN, _OBJECT, exported=True)
    owner, arguments = f.parameter("self", _OBJECT), Pointer(f.parameter("arguments", I64.pointer))
    count, keywords = f.parameter("count", I64), f.parameter("keywords", _OBJECT)
    null = f.constant(_OBJECT, 0)

    def call(callee: _State, words: Pointer, length: Value | int, names: Value = null) -> Value:
        length = f.index(length).to(I64)
        return f.call(
            "PyObject_Vectorcall", _OBJECT, _object_at(state + callee), words.value, length, names
        )

    state_array = f.call("PyTuple_GetItem", _OBJECT, owner, f.constant(I64, 0))
    state = Pointer(_object_at(_field(state_array, _Array.DATA))).to(I64)
    table = Pointer(_object_at(state + _State.TABLE)).to(I64)
    busy = state + _State.BUSY
    inputs, outputs = ((state + word).load() for word in (_State.INPUTS, _State.OUTPUTS))

    def fall_back_if(condition: Value) -> None:
        with f.when(condition):
            f.return_(call(_State.FALLBACK, arguments, count, keywords))

    fall_back_if(count.not_equal(inputs) | keywords.not_equal(null))
    word = f.variable(f.index(int(_State.PORTS)))
    with f.loop(0, inputs.to(INDEX)) as number:
        port = state + word.value
        array = _object_at(arguments + number)
        fall_back_if(
            _field(array, _Array.TYPE).load().not_equal((state + _State.ARRAY_TYPE).load())
        )
        rank, flags = (_field(array, word).to(I32).load() for word in (_Array.RANK, _Array.FLAGS))
        fall_back_if(
            _field(array, _Array.DTYPE).load().not_equal(port.load())
            | rank.to(I64).not_equal((port + 1).load())
            | (flags & _CONTIGUOUS_AND_ALIGNED).not_equal(_CONTIGUOUS_AND_ALIGNED)
        )
        shape = Pointer(_object_at(_field(array, _Array.SHAPE))).to(I64)
        with f.loop(0, rank.to(INDEX)) as axis:
            fall_back_if((shape + axis).load().not_equal((port + 2 + axis).load()))
        word.value += 2 + rank.to(INDEX)

    # The table and the arena serve one run at a time, so only the flag's owner may touch them.
    if _FREE_THREADED:
        fall_back_if(~busy.compare_exchange(0, 1))
        set_busy = busy.atomic_store
    else:
        # The GIL makes these two steps atomic, at less cost than a compare-and-swap.
        fall_back_if(busy.load().not_equal(0))
        busy.store(1)
        set_busy = busy.store
    with f.loop(0, inputs.to(INDEX)) as number:
        (table + number).store(_field(_object_at(arguments + number), _Array.DATA).load())
    results = f.call("PyList_New", _OBJECT, outputs)

    def give_up_if(condition: Value, raise_fault: bool = False) -> None:
        with f.when(condition):
            f.call_void("Py_DecRef", results)
            if raise_fault:
                call(_State.RAISE_FAULT, arguments, 0)
            set_busy(0)
            f.return_(null)

    give_up_if(results.equals(null))
    with f.loop(0, outputs.to(INDEX)) as number:
        array = call(_State.EMPTY, state + word.value + 2 * number, 2)
        give_up_if(array.equals(null))
        f.call("PyList_SetItem", I32, results, f.index(number).to(I64), array)
        (table + inputs + number).store(_field(array, _Array.DATA).load())

    releases = (state + _State.RELEASES_GIL).load().not_equal(0)
    thread = f.variable(null)
    with f.when(releases):
        thread.value = f.call("PyEval_SaveThread", _OBJECT)
    status = f.call(entry, I32, table.value)
    with f.when(releases):
        f.call_void("PyEval_RestoreThread", thread.value)
    (state + _State.STATUS).store(status.to(I64))
    give_up_if(status.equals(INTERRUPTED))
    give_up_if(status.not_equal(0), raise_fault=True)
    set_busy(0)
    f.return_(results)
    return f.function


def signal_check(name: str) -> Function:
    """Generates a function that runs Python's signal handlers and says whether one raised."""
    f = Builder(name, exported=True)
    held = f.call("PyGILState_Ensure", I32)
    raised = f.call("PyErr_CheckSignals", I32)
    f.call_void("PyGILState_Release", held)
    f.return_(raised)
    return f.function


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_ArrayTypes = Sequence[tuple[tuple[int, ...], np.dtype[Any]]]


@cache
def _builtin_constructor() -> Callable[..., Callable[..., list[Array]]]:
    """Looks up PyCFunction_NewEx late, since the reference engine serves Pythons that lack it."""
    signature = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    return ctypes.PYFUNCTYPE(*signature)(("PyCFunction_NewEx", ctypes.pythonapi))


def make_builtin(
    address: int,
    table: Array,
    inputs: _ArrayTypes,
    outputs: _ArrayTypes,
    *,
    releases_gil: bool,
    fallback: Callable[..., list[Array]],
    fault_for: Callable[[int], Exception],
    keep_alive: object,
) -> Callable[..., list[Array]]:
    """Returns the builtin at `address`, bound to one table and to fixed shapes.

    It keeps `keep_alive` from being freed for as long as it lives.
    """
    ports = [word for shape, dtype in inputs for word in (id(dtype), len(shape), *shape)]
    ports += [id(part) for output in outputs for part in output]
    state = np.array([0] * _State.PORTS + ports, np.int64)

    def raise_fault() -> None:
        raise fault_for(int(state[_State.STATUS]))

    state[_State.RELEASES_GIL] = releases_gil
    state[_State.INPUTS], state[_State.OUTPUTS] = len(inputs), len(outputs)
    state[_State.TABLE] = table.ctypes.data
    state[_State.FALLBACK], state[_State.RAISE_FAULT] = id(fallback), id(raise_fault)
    state[_State.ARRAY_TYPE], state[_State.EMPTY] = id(np.ndarray), id(np.empty)
    doc = b"Runs the model on one array for each input, and returns a list of new arrays."
    definition = _MethodDefinition(b"run", address, _METH_FASTCALL_WITH_KEYWORDS, doc)
    # The builtin's `self`: everything whose address the state holds lives as long as it does.
    owner = (state, definition, table, inputs, outputs, fallback, raise_fault, np.empty, keep_alive)
    return _builtin_constructor()(ctypes.addressof(definition), owner, None)
