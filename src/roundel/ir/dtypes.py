"""Defines the element types of tensors, and their sizes in storage."""

from enum import StrEnum
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from roundel.extras import require
from roundel.ir.dims import ceil_div

Array: TypeAlias = npt.NDArray[Any]


class DType(StrEnum):
    """Circle's tensor types, and more of GGML's. Those that NumPy lacks are kept as raw bytes."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    BFLOAT16 = "bfloat16"
    INT2 = "int2"
    INT4 = "int4"
    UINT4 = "uint4"
    GGML_Q4_0 = "ggml_q4_0"
    GGML_Q4_1 = "ggml_q4_1"
    GGML_Q8_0 = "ggml_q8_0"
    GGML_Q8_1 = "ggml_q8_1"
    GGML_Q5_0 = "ggml_q5_0"
    GGML_Q5_1 = "ggml_q5_1"
    GGML_Q2_K = "ggml_q2_k"
    GGML_Q3_K = "ggml_q3_k"
    GGML_Q4_K = "ggml_q4_k"
    GGML_Q5_K = "ggml_q5_k"
    GGML_Q6_K = "ggml_q6_k"
    GGML_IQ4_NL = "ggml_iq4_nl"
    GGML_IQ4_XS = "ggml_iq4_xs"
    MXFP4 = "mxfp4"
    MXINT8 = "mxint8"
    STRING = "string"
    RESOURCE = "resource"
    VARIANT = "variant"

    @property
    def in_numpy(self) -> bool:
        return self is DType.STRING or (self not in _BLOCKS and self not in _UNSIZED)

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type. Strings are arrays of `bytes` objects."""
        if self is DType.BFLOAT16:
            # Importing this package adds the type to NumPy.
            require("an input or output of type bfloat16", "ml_dtypes")
            import_module("ml_dtypes")
        return np.dtype(object if self is DType.STRING else self.value)

    @property
    def is_float(self) -> bool:
        return self in (DType.FLOAT16, DType.FLOAT32, *INTERFACE_TYPES)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        info = np.iinfo(self.numpy)
        return info.min, info.max

    def bytes_for(self, count: int) -> int | None:
        """The bytes that `count` elements take, or None if the type does not fix it."""
        if self in _UNSIZED:
            return None
        elements, size = _BLOCKS.get(self) or (1, self.numpy.itemsize)
        return ceil_div(count, elements) * size


#: Inputs and outputs may have these types, but only CAST takes them.
INTERFACE_TYPES = (DType.FLOAT64, DType.BFLOAT16)
# Elements per block, and bytes per block.
_BLOCKS = {
    DType.BFLOAT16: (1, 2),
    DType.INT2: (4, 1),
    DType.INT4: (2, 1),
    DType.UINT4: (2, 1),
    DType.GGML_Q4_0: (32, 18),
    DType.GGML_Q4_1: (32, 20),
    DType.GGML_Q8_0: (32, 34),
    DType.GGML_Q8_1: (32, 36),
    DType.GGML_Q5_0: (32, 22),
    DType.GGML_Q5_1: (32, 24),
    DType.GGML_Q2_K: (256, 84),
    DType.GGML_Q3_K: (256, 110),
    DType.GGML_Q4_K: (256, 144),
    DType.GGML_Q5_K: (256, 176),
    DType.GGML_Q6_K: (256, 210),
    DType.GGML_IQ4_NL: (32, 18),
    DType.GGML_IQ4_XS: (256, 136),
}
_UNSIZED = {DType.MXFP4, DType.MXINT8, DType.STRING, DType.RESOURCE, DType.VARIANT}
