"""Generates the CPython builtin that `cpython_builtin` describes, and its calls back to Python."""

import sys
from enum import IntEnum

from roundel.compiler.program import ALIGNMENT, HOST_FAILED
from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Index, Pointer, Value
from roundel.runtime.cpython_builtin import BUILTIN, Handlers, PortWord, StateWord

_OBJECT = U8.pointer
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400
#: Winning the GIL back can take longer than a smaller program does.
_RELEASE_GIL_FROM_WORK = 20_000_000
#: Whether this build of CPython can run without the GIL. Before 3.14, Windows has no `abiflags`.
_FREE_THREADED = "t" in getattr(sys, "abiflags", "") or "free-threading" in sys.version
#: From this size on, copying an output takes longer than a call to Python.
_LARGE_OUTPUT_BYTES = 1 << 19
#: NumPy aligns to 16 bytes, so a vector's store would straddle two cache lines. From this size on
#: that costs more than making the output an aligned view of a longer array.
_ALIGNED_FROM_ELEMENTS = 1 << 15


class _Array(IntEnum):
    """The words of an ndarray after its object header, which NumPy's ABI fixes.

    The header is larger in free-threaded builds, but ends with the type in all.
    """

    TYPE = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    BASE = 4
    DTYPE = 5
    FLAGS = 6


def _field(array: Value, word: _Array) -> Pointer:
    return Pointer(array).to(I64) + (object.__basicsize__ // 8 + word)


def _object_at(word: Pointer) -> Value:
    return word.to(_OBJECT).load()


def builtin_function(prepare: str, entry: str) -> Function:
    """Returns the builtin's code, which is the same for every program."""
    code = _BuiltinCode()
    code.check_arguments()
    code.take_table()
    code.prepare(prepare)
    code.run(entry)
    return code.builder.function


class _BuiltinCode:
    def __init__(self) -> None:
        builder = self.builder = Builder(BUILTIN, _OBJECT, exported=True)
        self.owner = builder.parameter("self", _OBJECT)
        self.arguments = Pointer(builder.parameter("arguments", I64.pointer))
        self.count = builder.parameter("count", I64)
        self.keywords = builder.parameter("keywords", _OBJECT)
        self.null = builder.constant(_OBJECT, 0)
        state_array = self._owned(len(Handlers._fields))
        self.state = Pointer(_object_at(_field(state_array, _Array.DATA))).to(I64)
        self.table = Pointer(_object_at(self.state + StateWord.TABLE)).to(I64)
        self.inputs, self.outputs = map(self._number, (StateWord.INPUTS, StateWord.OUTPUTS))

    def _number(self, word: StateWord) -> Value:
        return (self.state + word).load().to(INDEX)

    def _owned(self, number: int) -> Value:
        place = self.builder.constant(I64, number)
        return self.builder.call("PyTuple_GetItem", _OBJECT, self.owner, place)

    def _port(self, number: Index, word: PortWord) -> Pointer:
        return self.state + (StateWord.PORTS + word) + number * len(PortWord)

    def _dims(self, number: Index) -> Pointer:
        return self.table + self._port(number, PortWord.FIRST_DIM_SLOT).load().to(INDEX)

    def _handle(self, name: str) -> Value:
        handler = self._owned(Handlers._fields.index(name))
        arguments = self.arguments.value, self.count, self.keywords
        return self.builder.call("PyObject_Vectorcall", _OBJECT, handler, *arguments)

    def _hand_over_if(self, condition: Value, name: str) -> None:
        with self.builder.when(condition):
            self.builder.return_(self._handle(name))

    def check_arguments(self) -> None:
        is_positional = self.keywords.equals(self.null)
        self._hand_over_if(self.count.to(INDEX).not_equal(self.inputs) | ~is_positional, "mismatch")
        with self.builder.loop(0, self.inputs) as number:
            array = _object_at(self.arguments + number)
            array_type = (self.state + StateWord.ARRAY_TYPE).load()
            self._hand_over_if(_field(array, _Array.TYPE).load().not_equal(array_type), "mismatch")
            rank, flags = (_field(array, w).to(I32).load() for w in (_Array.RANK, _Array.FLAGS))
            self._hand_over_if(
                _field(array, _Array.DTYPE)
                .load()
                .not_equal(self._port(number, PortWord.DTYPE).load())
                | rank.to(I64).not_equal(self._port(number, PortWord.RANK).load())
                | (flags & _CONTIGUOUS_AND_ALIGNED).not_equal(_CONTIGUOUS_AND_ALIGNED),
                "mismatch",
            )

    def take_table(self) -> None:
        """The table and the arena serve one run at a time, so only the flag's owner uses them."""
        busy = self.state + StateWord.BUSY
        if _FREE_THREADED:
            self._hand_over_if(~busy.compare_exchange(0, 1), "busy")
        else:
            # The GIL makes these two steps atomic, at less cost than a compare-and-swap.
            self._hand_over_if(busy.load().not_equal(0), "busy")
            busy.store(1)

    def _release_table(self) -> None:
        busy = self.state + StateWord.BUSY
        (busy.atomic_store if _FREE_THREADED else busy.store)(0)

    def prepare(self, function: str) -> None:
        builder, prepared = self.builder, self.state + StateWord.PREPARED
        with builder.loop(0, self.inputs) as number:
            array, dims = _object_at(self.arguments + number), self._dims(number)
            (self.table + number).store(_field(array, _Array.DATA).load())
            shape = Pointer(_object_at(_field(array, _Array.SHAPE))).to(I64)
            with builder.loop(0, self._port(number, PortWord.RANK).load().to(INDEX)) as axis:
                size = (shape + axis).load()
                with builder.when(size.not_equal((dims + axis).load())):
                    (dims + axis).store(size)
                    prepared.store(0)
        with builder.when(prepared.load().equals(0)):
            status = builder.call(function, I32, self.table.value)
            with builder.when(status.not_equal(0)):
                self._release_table()
                self._hand_over_if(status.not_equal(HOST_FAILED), "mismatch")
                builder.return_(self.null)
            prepared.store(1)

    def run(self, function: str) -> None:
        builder, null = self.builder, self.null
        results = builder.call("PyList_New", _OBJECT, self.outputs.to(I64))
        self._give_up_if(results.equals(null), results)
        with builder.loop(self.inputs, self.inputs + self.outputs) as number:
            is_copied = self._port(number, PortWord.COPIED_ITEM_BYTES).load().not_equal(0)
            with builder.when(~is_copied):
                (self.table + number).store(self._new_output(number, results).load())

        work = (self.table + self._number(StateWord.TOTAL_WORK_SLOT)).load()
        releases, thread = work >= _RELEASE_GIL_FROM_WORK, builder.variable(null)
        with builder.when(releases):
            thread.value = builder.call("PyEval_SaveThread", _OBJECT)
        status = builder.call(function, I32, self.table.value)
        with builder.when(releases):
            builder.call_void("PyEval_RestoreThread", thread.value)

        self._give_up_if(status.equals(HOST_FAILED), results)
        with builder.when(status.not_equal(0)):
            (self.state + StateWord.STATUS).store(status.to(I64))
            builder.call_void("Py_DecRef", results)
            answer = self._handle("fault")
            self._release_table()
            builder.return_(answer)
        with builder.when(self._number(StateWord.COPIES_OUTPUTS).not_equal(0)):
            self._copy_outputs(results)
        self._release_table()
        builder.return_(results)

    def _copy_outputs(self, results: Value) -> None:
        """Outputs whose shapes depend on data are made in the program's own memory."""
        builder = self.builder
        with builder.loop(self.inputs, self.inputs + self.outputs) as number:
            size = builder.variable(self._port(number, PortWord.COPIED_ITEM_BYTES).load())
            with builder.when(size.value.not_equal(0)):
                with builder.loop(0, self._port(number, PortWord.RANK).load().to(INDEX)) as axis:
                    size.value *= (self._dims(number) + axis).load()
                with builder.when(size.value < _LARGE_OUTPUT_BYTES):
                    destination = _object_at(self._new_output(number, results))
                    source = _object_at(self.table + number)
                    builder.call("memcpy", _OBJECT, destination, source, size.value)
                with builder.otherwise():
                    (self.state + StateWord.LARGE_PORT).store(builder.index(number).to(I64))
                    self._put_output(number, self._handle("large_output"), results)

    def _new_output(self, number: Index, results: Value) -> Pointer:
        """Puts a new array into the results, and returns where the address of its data is."""
        builder, dims = self.builder, self._dims(number)
        rank = self._port(number, PortWord.RANK).load()
        elements = builder.variable(builder.constant(I64, 1))
        with builder.loop(0, rank.to(INDEX)) as axis:
            elements.value *= (dims + axis).load()
        array = builder.variable(self.null)
        with builder.when(elements.value < _ALIGNED_FROM_ELEMENTS):
            array.value = self._new_array(number, rank, dims)
        with builder.otherwise():
            length = self.state + StateWord.PADDED_LENGTH
            length.store(elements.value + ALIGNMENT)
            padded = self._new_array(number, builder.constant(I64, 1), length)
            self._give_up_if(padded.equals(self.null), results)
            start = _field(padded, _Array.DATA)
            data = Pointer(_object_at(start)) + (-start.load() & (ALIGNMENT - 1))
            array.value = self._new_array(number, rank, dims, data.value)
            with builder.when(array.value.equals(self.null)):
                builder.call_void("Py_DecRef", padded)
            with builder.otherwise():
                _field(array.value, _Array.BASE).to(_OBJECT).store(padded)
        self._put_output(number, array.value, results)
        return _field(array.value, _Array.DATA)

    def _new_array(
        self, number: Index, rank: Value, dims: Pointer, data: Value | None = None
    ) -> Value:
        """Returns an array of a port's type, or null. Without `data` it has memory of its own."""
        builder, null = self.builder, self.null
        dtype = _object_at(self._port(number, PortWord.DTYPE))
        builder.call_void("Py_IncRef", dtype)
        return builder.call_through(
            _object_at(self.state + StateWord.NEW_ARRAY),
            _OBJECT,
            _object_at(self.state + StateWord.ARRAY_TYPE),
            dtype,
            rank.to(I32),
            dims.value,
            null,  # No strides.
            null if data is None else data,
            builder.constant(I32, 0 if data is None else _WRITEABLE),
            null,  # No parent.
        )

    def _put_output(self, number: Index, array: Value, results: Value) -> None:
        self._give_up_if(array.equals(self.null), results)
        self.builder.call("PyList_SetItem", I32, results, (number - self.inputs).to(I64), array)

    def _give_up_if(self, condition: Value, results: Value) -> None:
        """For failures that have already set a Python exception."""
        with self.builder.when(condition):
            self.builder.call_void("Py_DecRef", results)
            self._release_table()
            self.builder.return_(self.null)


def signal_check(name: str) -> Function:
    """Returns a function that runs Python's signal handlers, and says whether one raised."""
    builder = Builder(name, exported=True)
    held = builder.call("PyGILState_Ensure", I32)
    raised = builder.call("PyErr_CheckSignals", I32)
    builder.call_void("PyGILState_Release", held)
    builder.return_(raised)
    return builder.function


def python_call(name: str) -> Function:
    """Returns a function that calls the Python object that it is given, and says if that raised."""
    builder = Builder(name, exported=True)
    callee = builder.parameter("callee", _OBJECT)
    held = builder.call("PyGILState_Ensure", I32)
    result = builder.call("PyObject_CallNoArgs", _OBJECT, callee)
    builder.call_void("Py_DecRef", result)
    builder.call_void("PyGILState_Release", held)
    builder.return_(result.equals(builder.constant(_OBJECT, 0)).to(I32))
    return builder.function
