"""Wraps the functions of `lang.libm` as formulas, so that expressions can use them."""

from collections.abc import Callable

from roundel.kernels.arithmetic import scalar_splines
from roundel.kernels.expression import Formula
from roundel.lang import Value
from roundel.lang.libm import exponential, trigonometric
from roundel.lang.targets import Isa


def _formula(function: Callable[[Value], Value]) -> Formula:
    return Formula(lambda _, x: function(x))


exp = Formula(lambda isa, x: exponential.exp(x, isa))
log = _formula(exponential.log)
log1p = _formula(exponential.log1p)
erf = _formula(exponential.erf)
elu = _formula(exponential.elu)
gelu = _formula(exponential.gelu)
gelu_by_tanh = _formula(exponential.gelu_by_tanh)
sin = Formula(trigonometric.sin)
cos = Formula(trigonometric.cos)


@Formula
def logistic(isa: Isa, x: Value) -> Value:
    if scalar_splines.uses_splines(isa, x):
        return scalar_splines.logistic(isa, x)
    return exponential.logistic(x)


@Formula
def tanh(isa: Isa, x: Value) -> Value:
    if scalar_splines.uses_splines(isa, x):
        return scalar_splines.tanh(isa, x)
    return exponential.tanh(x)
