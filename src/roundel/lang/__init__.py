"""The kernel language: Python code that records loops, loads and arithmetic as it runs.

Two printers turn the record into LLVM IR or C. Nothing else builds program text.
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
