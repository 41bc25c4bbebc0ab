"""Small float graphs written as formulas: `s.RELU(s.x(2, 3) * 2 + s.c(3))`."""

from collections import Counter
from functools import partial, partialmethod

import numpy as np

from roundel.ir import Tensor
from tests.support.sketch import F32, Sketch


class Term:
    __array_ufunc__ = None

    def __init__(self, formulas, tensor):
        self.formulas, self.tensor = formulas, tensor

    def _left(self, op, other):
        return self.formulas.apply(op, self, other)

    def _right(self, op, other):
        return self.formulas.apply(op, other, self)

    __add__, __radd__ = partialmethod(_left, "ADD"), partialmethod(_right, "ADD")
    __sub__, __rsub__ = partialmethod(_left, "SUB"), partialmethod(_right, "SUB")
    __mul__, __rmul__ = partialmethod(_left, "MUL"), partialmethod(_right, "MUL")
    __truediv__, __rtruediv__ = partialmethod(_left, "DIV"), partialmethod(_right, "DIV")
    __pow__, __matmul__ = partialmethod(_left, "POW"), partialmethod(_left, "BATCH_MATMUL")


class Formulas:
    """An attribute with a capital adds that operator. A list is an int32 constant."""

    def __init__(self):
        self.sketch = Sketch(dtype=F32)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.apply, op)

    def _operand(self, given):
        if isinstance(given, Term):
            return given.tensor
        if isinstance(given, list | int | float):
            return np.array(given, np.int32 if isinstance(given, list) else np.float32)
        return given

    def apply(self, op, *inputs, **options):
        return Term(self, self.sketch.add(op, *map(self._operand, inputs), **options))

    def several(self, op, dtypes, *inputs, **options):
        outputs = [Tensor(f"{op}{n}", dtype, ()) for n, dtype in enumerate(dtypes)]
        made = self.sketch.add_all(op, list(map(self._operand, inputs)), outputs, **options)
        return tuple(Term(self, tensor) for tensor in made)

    def x(self, *shape, dtype=F32):
        return Term(self, self.sketch.operand(shape, dtype))

    def given(self, value):
        return Term(self, self.sketch.given(value))

    def c(self, *shape):
        return self.sketch.random(F32, shape)

    def mean(self, x, *axes):
        return self.MEAN(x, list(axes), keep_dims=True)

    def dense(self, x, units, **options):
        weights = self.c(units, x.tensor.shape[-1])
        return self.FULLY_CONNECTED(x, weights, self.c(units), keep_num_dims=True, **options)

    def conv(self, x=None, **options):
        """Its height, width and channel count are all 3, so a constant fits any of them."""
        return self.CONV_2D(x or self.x(1, 3, 3, 3), self.c(3, 3, 3, 3), self.c(3), **options)


def case_of(formula):
    formulas = Formulas()
    made = formula(formulas)
    return formulas.sketch.case(*(t.tensor for t in (made if isinstance(made, tuple) else [made])))


def counted(names):
    return Counter(names.split())
