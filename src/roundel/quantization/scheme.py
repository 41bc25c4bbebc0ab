"""Describes the target of quantization: the types, their granularity, and per-layer overrides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.ir import DType, Tensor
from roundel.options import one_of

#: The type of the activations for each scheme that has integer ones.
FULL = {
    "int8": DType.INT8,
    "uint8": DType.UINT8,
    "int16": DType.INT16,
    "w4a8": DType.INT8,
    "w8a16": DType.INT16,
}
#: Those of them that follow TFLite's convention. The others follow ONE's.
_TFLITE = "int8", "w4a8", "w8a16"
#: Those whose weights are narrower than their convention's, with that type.
NARROW_WEIGHTS = {"w4a8": DType.INT4}
#: The type of the weights for each scheme that leaves all else float.
WEIGHTS_ONLY = {"w8": DType.INT8, "w4": DType.INT4, "w16": DType.INT16, "dynamic": DType.INT8}
GRANULARITIES = ("layer", "channel")
LAYER_TYPES = (*dict.fromkeys(FULL.values()), DType.FLOAT32)
#: What a layer may be: the type of its activations, and that of its weights if it is not the usual.
LAYER_KINDS: dict[str, tuple[DType, DType | None]] = {
    **{str(dtype): (dtype, None) for dtype in LAYER_TYPES},
    "w4a8": (DType.INT8, DType.INT4),
    "dynamic": (DType.FLOAT32, DType.INT8),
}
#: In a list of types, these hold the place of an input or output that is not float.
_UNTOUCHED_TYPES = (DType.INT32, DType.INT64, DType.BOOL)

Types: TypeAlias = str | Iterable[str] | None


@dataclass(frozen=True)
class LayerOverride:
    """A type for some layers, each of which is identified by an output tensor or its name."""

    names: tuple[str | Tensor, ...]
    dtype: DType
    granularity: str | None = None
    #: Other sets of names, for variants of the model that lack the first.
    alternates: tuple[tuple[str, ...], ...] = ()
    #: The type of the weights, if it is not the usual one for `dtype`.
    weights: DType | None = None


@dataclass(frozen=True)
class Scheme:
    to: str = "int8"
    #: Whether weights have one scale for each output `channel`, or for the whole `layer`.
    granularity: str = "channel"
    #: One type for all, or one for each. With none, they have the quantized type.
    input_type: tuple[DType, ...] = ()
    output_type: tuple[DType, ...] = ()
    layers: tuple[LayerOverride, ...] = ()
    #: Whether MAX_POOL_2D keeps its input's scale in ONE's schemes, as it always does in int8.
    tf_style_maxpool: bool = False
    #: Whether tensors keep the ranges that their scales came from.
    save_min_max: bool = False
    #: Whether the user named no type, so that what int8 cannot carry stays float, even in an input
    #: or an output. See `ptq/float_regions.py`.
    is_automatic: bool = False

    @classmethod
    def of(
        cls,
        to: str | None = None,
        *,
        granularity: str | None = None,
        input_type: Types = None,
        output_type: Types = None,
        config: PathLike | Mapping[str, object] | None = None,
        tf_style_maxpool: bool = False,
        save_min_max: bool = False,
        default: str = "int8",
    ) -> "Scheme":
        """Returns the scheme for a user's options. Those that are None come from `config`."""
        from roundel.quantization.mixed_precision.configuration import (
            Configuration,
            read_configuration,
        )

        stated = Configuration() if config is None else read_configuration(config)
        to = (stated.to or default) if to is None else to
        to = one_of("the type to quantize to", to, [*FULL, *WEIGHTS_ONLY])
        if granularity is None:
            granularity = stated.granularity or ("layer" if to == "uint8" else "channel")
        return cls(
            to,
            one_of("the granularity", granularity, GRANULARITIES),
            _types("an input type", input_type or stated.input_type),
            _types("an output type", output_type or stated.output_type),
            stated.layers,
            bool(tf_style_maxpool),
            bool(save_min_max),
        )

    def __post_init__(self) -> None:
        stated = [(self.dtype, self.granularity), *((e.dtype, e.granularity) for e in self.layers)]
        if self.to in ("uint8", "int16") and (DType.INT16, "layer") in stated:
            raise OptionError("int16 has no granularity `layer`", remedy="use `channel`")
        if self.to == "dynamic" and any(layer.dtype is not DType.FLOAT32 for layer in self.layers):
            raise OptionError("in a dynamic model, a layer can only be dynamic or float32")
        if self.weights_only and any(layer.weights is DType.INT4 for layer in self.layers):
            raise OptionError(f"{self.to} has float activations, so no layer can be w4a8")
        if not self.weights_only:
            return
        if not {*self.input_type, *self.output_type}.isdisjoint(FULL.values()):
            raise OptionError(f"{self.to} quantizes only weights, so inputs and outputs stay float")
        if any(layer.dtype is DType.UINT8 for layer in self.layers):
            raise OptionError(f"{self.to} has signed weights, so no layer can be uint8")

    @property
    def weights_only(self) -> bool:
        return self.to in WEIGHTS_ONLY

    @property
    def follows_tflite(self) -> bool:
        return self.to in _TFLITE

    @property
    def dtype(self) -> DType:
        """The type of the activations or, if they stay float, of the weights."""
        return (FULL | WEIGHTS_ONLY)[self.to]


def type_name(dtype: DType, weights: DType | None) -> str:
    """Returns what users call a layer's type, given that of its weights if they are narrow."""
    names = (name for name, types in LAYER_KINDS.items() if types == (dtype, weights))
    return next(names, str(dtype))


def _types(what: str, given: Types) -> tuple[DType, ...]:
    if given is None:
        return ()
    listed = isinstance(given, Iterable) and not isinstance(given, str)
    words = given if listed else str(given).replace(",", " ").split()
    return tuple(DType(one_of(what, word, (*LAYER_TYPES, *_UNTOUCHED_TYPES))) for word in words)
