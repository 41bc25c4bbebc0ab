"""Reads and writes ONE's JSON file of default types and per-layer overrides."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from roundel.errors import OptionError, located, nearest_hint
from roundel.files import PathLike
from roundel.formats.documents import parse_json, read_document, without_repeats
from roundel.ir import DType, Tensor
from roundel.options import one_of
from roundel.quantization.scheme import (
    FULL,
    GRANULARITIES,
    LAYER_KINDS,
    WEIGHTS_ONLY,
    LayerOverride,
    Scheme,
    type_name,
)

_DTYPE, _GRANULARITY = "default_quantization_dtype", "default_granularity"
_INTERFACE = ("input_type", "output_type")
#: circle-mpqsolver notes the model's path, which nothing reads.
_KEYS = (_DTYPE, _GRANULARITY, "layers", "model_path", *_INTERFACE)
_LAYER_KEYS = ("name", "names", "dtype", "granularity", "alternate")


class Configuration(NamedTuple):
    to: str | None = None
    granularity: str | None = None
    layers: tuple[LayerOverride, ...] = ()
    input_type: tuple[str, ...] = ()
    output_type: tuple[str, ...] = ()


def read_configuration(source: PathLike | Mapping[str, object]) -> Configuration:
    """Reads a configuration from a file, or from a mapping of the same form."""
    if isinstance(source, Mapping):
        with located("the configuration"):
            return _configuration(source)
    if not isinstance(source, str | os.PathLike) or "\0" in str(source):
        raise OptionError(f"expected the path of a configuration, but got {source!r:.40}")
    content = read_document(source)
    with located(source):
        return _configuration(parse_json(content))


def configuration_of(scheme: Scheme) -> dict[str, Any]:
    """Returns a scheme in the form that `read_configuration` takes, ready to be written as JSON."""
    layers = []
    for layer in scheme.layers:
        names = [name.name if isinstance(name, Tensor) else name for name in layer.names]
        granularity = "channel" if layer.dtype is DType.INT16 else scheme.granularity
        entry: dict[str, Any] = {"names": names, "dtype": type_name(layer.dtype, layer.weights)}
        entry["granularity"] = layer.granularity or granularity
        if layer.alternates:
            entry["alternate"] = {str(n): list(other) for n, other in enumerate(layer.alternates)}
        layers.append(entry)
    interface = {
        key: list(map(str, types)) for key in _INTERFACE if (types := getattr(scheme, key))
    }
    return {_DTYPE: scheme.to, _GRANULARITY: scheme.granularity, **interface, "layers": layers}


def _fields(owner: object, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(owner, Mapping):
        raise OptionError(f"it should be an object, but is {owner!r:.60}")
    pairs = [(str(key).strip().lower().replace("-", "_"), value) for key, value in owner.items()]
    for key, _ in pairs:
        if key not in known:
            remedy = nearest_hint(key, known) or f"the keys are {', '.join(known)}"
            raise OptionError(f"there is no key {key!r:.60}", remedy=remedy)
    return without_repeats(pairs)


def _keyword(fields: Mapping[str, Any], key: str, known: Sequence[str]) -> str | None:
    return None if fields.get(key) is None else one_of(f"`{key}`", fields[key], known)


def _configuration(document: object) -> Configuration:
    fields = _fields(document, _KEYS)
    entries = fields.get("layers", ())
    if not isinstance(entries, list | tuple | None):
        raise OptionError(f"`layers` should be a list, but is {entries!r:.60}")
    layers = []
    for number, entry in enumerate(entries or (), 1):
        with located(f"entry {number} of `layers`"):
            layers.append(_layer(_fields(entry, _LAYER_KEYS)))
    to = _keyword(fields, _DTYPE, [*FULL, *WEIGHTS_ONLY])
    interface = (_names(key, fields.get(key, ())) for key in _INTERFACE)
    granularity = _keyword(fields, _GRANULARITY, GRANULARITIES)
    return Configuration(to, granularity, tuple(layers), *interface)


def _layer(fields: Mapping[str, Any]) -> LayerOverride:
    if "name" not in fields and "names" not in fields:
        raise OptionError("it has neither `name` nor `names`")
    if (dtype := _keyword(fields, "dtype", list(LAYER_KINDS))) is None:
        raise OptionError("it has no `dtype`")
    alternates = fields.get("alternate", {})
    if not isinstance(alternates, Mapping):
        raise OptionError(f"`alternate` should hold lists of names, but is {alternates!r:.60}")
    return LayerOverride(
        (*_names("name", fields.get("name", ())), *_names("names", fields.get("names", ()))),
        LAYER_KINDS[dtype][0],
        _keyword(fields, "granularity", GRANULARITIES),
        tuple(_names("alternate", names) for names in alternates.values()),
        LAYER_KINDS[dtype][1],
    )


def _names(key: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"`{key}` should hold names in quotes, but is {given!r:.60}")
    return names
