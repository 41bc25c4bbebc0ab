"""Wraps the functions of `lang.libm` as formulas, so that expressions can use them."""

from collections.abc import Callable

from roundel.kernels.expression import Formula
from roundel.lang import Value
from roundel.lang.libm import exponential, trigonometric


def _formula(function: Callable[[Value], Value]) -> Formula:
    return Formula(lambda _, x: function(x))


exp = Formula(lambda isa, x: exponential.exp(x, isa))
log = _formula(exponential.log)
log1p = _formula(exponential.log1p)
logistic = _formula(exponential.logistic)
tanh = _formula(exponential.tanh)
erf = _formula(exponential.erf)
elu = _formula(exponential.elu)
gelu = _formula(exponential.gelu)
gelu_by_tanh = _formula(exponential.gelu_by_tanh)
sin = Formula(trigonometric.sin)
cos = Formula(trigonometric.cos)
