"""Evaluates unary operators on 8 or 16 bits by a lookup table (LUT) of the reference's results."""

from collections.abc import Callable

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.arithmetic.piecewise_tables import by_small_table
from roundel.kernels.arithmetic.requantize import bounded, parameters
from roundel.kernels.expression import Apply, Expression, Formula, Table
from roundel.lang import Value
from roundel.lang.targets import Isa


def every_value(dtype: DType) -> Array:
    """Returns all values of an integer type, in the order of their bit patterns."""
    return np.arange(256**dtype.numpy.itemsize).astype(dtype.numpy)


@Formula
def translate(isa: Isa, x: Value, table: Table, is_signed: bool) -> Value:
    """Looks up x by its low bits. `is_signed` is of x's type, for `Narrowing` to pack it."""
    return isa.translate(table.pointer(x.builder), x)


def by_table(function: Callable[[Array], Array], x: Expression, dtype: DType) -> Expression:
    """Tabulates a function whose operand is of type `dtype`, and whose results are as wide."""
    values = every_value(dtype)
    with np.errstate(all="ignore"):
        results = function(values)
    # Many tables only move the zero point and clamp.
    bounds = int(results.min()), int(results.max())
    offsets = results.astype(np.int32) - values
    offset = offsets[np.argmax((results > bounds[0]) & (results < bounds[1]))]
    if (np.clip(values + offset, *bounds) == results).all():
        return bounded(add(x, *parameters(np.int32, offset)) if offset else x, bounds)
    return translate(x, Table.of(results), bool(values.min() < 0))


def with_small_table(expression: Expression) -> Expression | None:
    """If the expression looks up int16, returns a slower one whose table is not 128 KiB."""
    if not isinstance(expression, Apply) or expression.formula is not translate:
        return None
    x, table, _ = expression.arguments
    assert isinstance(table, Table)
    results = table.first.restrided([table.length], [1]).value
    assert results is not None
    return by_small_table(np.roll(results, 2**15), x) if results.itemsize == 2 else None
