"""Defines the two quantization conventions, TFLite's and ONE's.

What each asks of a particular operator is a trait of that operator's declaration.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy.typing as npt

from roundel.ir import DType
from roundel.ops import Operator
from roundel.ops.core.traits import FixedScale, Forms, ScaleRule
from roundel.ops.nn.pooling import MaxPool2D
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import Scheme

_I4, _I8, _U8, _I16 = DType.INT4, DType.INT8, DType.UINT8, DType.INT16


@dataclass(frozen=True, eq=False)
class Convention:
    name: str
    #: The form that an operator needs in order to run in each type.
    forms: Mapping[DType, Forms]
    #: Whether all the inputs of a `FROM_OUTPUT` operator are converted to the output's scale.
    joins_share_scale: bool
    least_scale: Mapping[DType, float]
    #: The type of the weights, by that of the activations.
    weights: Mapping[DType, DType]
    #: Whether MAX_POOL_2D keeps its input's scale, as it does in TensorFlow.
    tf_style_maxpool: bool = False

    def runs(self, declaration: type[Operator], dtype: DType) -> bool:
        return self.forms[dtype] in declaration.quantized_forms

    def scale_rule(self, declaration: type[Operator]) -> ScaleRule | FixedScale:
        if self.tf_style_maxpool and declaration is MaxPool2D:
            return ScaleRule.FROM_INPUT
        return declaration.tflite_scale if self is TFLITE else declaration.one_scale

    def fixed_scale(self, declaration: type[Operator], dtype: DType) -> tuple[float, int] | None:
        """Returns the scale and zero point that the operator's output always has, if any."""
        rule = self.scale_rule(declaration)
        if not isinstance(rule, FixedScale) or dtype not in self.forms:
            return None
        return rule.bits16 if dtype is _I16 else rule.bits8

    def qparams(
        self, dtype: DType, low: npt.ArrayLike, high: npt.ArrayLike, least: npt.ArrayLike = 0
    ) -> QParams:
        """Returns the qparams of an activation, or a constant that stands in for one."""
        fit = QParams.symmetric if dtype is _I16 else QParams.asymmetric
        return fit(dtype, low, high, least or self.least_scale[dtype])


TFLITE = Convention(
    name="TFLite",
    forms={_I8: Forms.INT8, _I16: Forms.INT16},
    joins_share_scale=True,
    least_scale={_I4: 1e-12, _I8: 1e-12, _I16: 1e-12},
    weights={_I8: _I8, _I16: _I8},
)
ONE = Convention(
    name="ONE",
    forms={_U8: Forms.ONE, _I16: Forms.ONE},
    joins_share_scale=False,
    least_scale={_I4: 1e-5, _I8: 1e-5, _U8: 1e-5, _I16: 1e-8},
    weights={_U8: _U8, _I16: _I16},
)
_ONE_WITH_TF_MAXPOOL = replace(ONE, tf_style_maxpool=True)


def convention_for(dtype: DType, scheme: Scheme) -> Convention:
    """int8 is TFLite's and uint8 is ONE's. int16 goes with the rest of the model."""
    if not scheme.weights_only and (dtype is _I8 or (dtype is _I16 and scheme.follows_tflite)):
        return TFLITE
    return _ONE_WITH_TF_MAXPOOL if scheme.tf_style_maxpool else ONE
