"""The kernel language: an embedded DSL that traces Python code into loops, loads and arithmetic.

A kernel generator is a Python function. Its operators on a `Value` record arithmetic, `with
builder.loop(...)` records a loop, and Python's own `for` unrolls. A number stays a Python number
for as long as it is known. Only `print_llvm` and `print_c` turn the record into program text, and
no name from a model reaches either. Start with `builder.py` and `values.py`.
"""

from roundel.lang.builder import Builder, Variable
from roundel.lang.pointers import Pointer
from roundel.lang.shuffles import concatenate
from roundel.lang.syntax import Function, Intrinsic
from roundel.lang.types import (
    BOOL,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    U8,
    U16,
    U32,
    U64,
    Kind,
    Type,
)
from roundel.lang.values import Index, Value, maximum, minimum, select

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "INDEX",
    "U8",
    "U16",
    "U32",
    "U64",
    "Builder",
    "Function",
    "Index",
    "Intrinsic",
    "Kind",
    "Pointer",
    "Type",
    "Value",
    "Variable",
    "concatenate",
    "maximum",
    "minimum",
    "select",
]
