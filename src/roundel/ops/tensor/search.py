"""Declares WHERE, UNIQUE and HASHTABLE_LOOKUP, which search a tensor, and a sort of rows."""

from typing import ClassVar

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.guards import must_be_at_most
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import CARRIED_TYPES, expect, expect_equal, expect_rank
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Support
from roundel.ops.tensor.base import DATA, INDEX, each_type, filled, scalar_like

ARGSORT_ROWS_CODE = "RoundelArgsortRows"
_COMPARABLE = tuple(t for t in CARRIED_TYPES if t not in (DType.FLOAT16, DType.COMPLEX64))


@operator("WHERE", options="WhereOptions")
class Where(Operator):
    """The position of each element that does not store 0, one to a row, in row-major order."""

    x: Tensor

    signatures = ((tuple(t for t in _COMPARABLE if t is not DType.STRING), INDEX),)
    sized_by_data = True
    ignores_scales = True
    litert = Support("float32 8 u8 int32 int64 uint32 bool", ranks=(1, 8), output_indices="int64")

    def infer(self) -> InferredShape:
        return [None, self.x.rank]

    def capacity(self) -> Dim:
        return self.x.size

    def evaluate(self, x: Array) -> Array:
        return np.argwhere(x).astype(self.output.dtype.numpy)


@operator("UNIQUE", options="UniqueOptions")
class Unique(Operator):
    """The distinct values as they first appear, and each element's place among them.

    Every NaN is distinct, and the two zeros are one value.
    """

    x: Tensor

    signatures = each_type(DATA, DATA, INDEX, among=_COMPARABLE)
    output_count: ClassVar[int | None] = 2
    sized_by_data = True
    litert = Support("numbers")

    def check(self) -> None:
        expect_rank(self.x, 1)

    def infer_all(self) -> list[InferredShape]:
        return [[None], self.x.shape]

    def capacity(self) -> Dim:
        return self.x.size

    def evaluate(self, x: Array) -> list[Array]:
        _, firsts, sorted_places = np.unique(x, True, True, equal_nan=False)
        order = np.argsort(firsts)
        places = np.argsort(order)[sorted_places]
        return [x[firsts[order]], places.astype(self.outputs[1].dtype.numpy)]


@custom_operator(ARGSORT_ROWS_CODE)
class ArgsortRows(Operator):
    """The indices of a matrix's rows in lexicographic order. It is stable, and NaN is greatest."""

    x: Tensor

    signatures = (((DType.FLOAT32, *INDEX), DType.INT32),)

    def check(self) -> None:
        expect_rank(self.x, 2)
        expect(must_be_at_most(1, self.x.shape[1]), f"tensor {self.x} has no columns")

    def infer(self) -> InferredShape:
        return self.x.shape[:1]

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.lexsort(x.T[::-1]), np.int32)


@operator("HASHTABLE_LOOKUP")
class HashtableLookup(Operator):
    """The row of `values` for each key asked for, or stored zeros, and whether it was found.

    The keys must not decrease.
    """

    asked: Tensor
    keys: Tensor
    values: Tensor

    signatures = each_type(INDEX, INDEX, DATA, DATA, (DType.UINT8, DType.BOOL))
    output_count: ClassVar[int | None] = 2
    ignores_scales = True
    litert = Support()

    @property
    def fault(self) -> Fault:
        """The error for unsorted keys. It takes two neighbouring keys."""
        return Fault(f"tensor {quoted(self.keys)} holds {{0}} before {{1}}", remedy="sort the keys")

    def check(self) -> None:
        expect_rank(self.asked, 1)
        expect_rank(self.keys, 1)
        expect_rank(self.values, 1, MAX_RANK)
        rows = self.values.shape[0]
        expect_equal("the number of rows", self.keys, self.keys.size, self.values, rows)

    def infer_all(self) -> list[InferredShape]:
        return [[self.asked.size, *self.values.shape[1:]], self.asked.shape]

    def evaluate(self, asked: Array, keys: Array, values: Array) -> list[Array]:
        for place in np.flatnonzero(keys[:-1] > keys[1:])[: len(asked)]:
            raise self.fault.error(*keys[place : place + 2])
        found = np.isin(asked, keys)
        rows = filled(self.output, scalar_like(self.output))
        rows[found] = values[np.searchsorted(keys, asked[found])]
        return [rows, found.astype(self.outputs[1].dtype.numpy)]
