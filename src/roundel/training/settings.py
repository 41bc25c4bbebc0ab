"""What a run of training is asked to do, from its arguments and the model's own metadata."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from math import cos, inf, pi
from numbers import Integral, Real
from typing import Any

from roundel.errors import OptionError, nearest_hint
from roundel.formats.training import stored_settings
from roundel.ir import Model

MSE, MAE = "mean_squared_error", "mean_absolute_error"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
BINARY = "binary_crossentropy"
LOSSES = (MSE, MAE, CATEGORICAL, SPARSE, BINARY)
_SHORT = {"mse": MSE, "mae": MAE, "categorical": CATEGORICAL, "sparse": SPARSE, "binary": BINARY}
_CHOICES = {
    "optimizer": ("adam", "sgd"),
    "loss": LOSSES,
    "reduction": ("mean", "sum"),
    "schedule": ("constant", "cosine"),
}
#: The least that each may be, and what it must stay below.
_WHOLE = {"epochs": (1, 2**31), "batch_size": (1, 2**16 + 1), "seed": (0, 2**32)}
_REAL = {
    "learning_rate": (0, inf),
    "momentum": (0, 1),
    "beta1": (0, 1),
    "beta2": (0, 1),
    "epsilon": (1e-30, inf),
}


@dataclass(frozen=True)
class Settings:
    epochs: int = 1
    batch_size: int = 32
    optimizer: str = "adam"
    learning_rate: float = 0.001
    schedule: str = "constant"
    momentum: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    #: None until the model and the targets have suggested one.
    loss: str | None = None
    #: None means unless the model ends in SOFTMAX or LOGISTIC.
    from_logits: bool | None = None
    reduction: str = "mean"
    #: All of them, the last so many, those with some names, or those at some positions.
    layers: int | tuple[str, ...] | frozenset[int] | None = None
    shuffle: bool = True
    seed: int = 0

    @classmethod
    def of(cls, model: Model, given: Mapping[str, Any]) -> "Settings":
        """What is given, and not None, overrides the model's CIRCLE_TRAINING metadata."""
        names = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - names):
            raise OptionError(f"there is no setting {name!r:.40}", remedy=nearest_hint(name, names))
        stated = {name: value for name, value in given.items() if value is not None}
        stored = stored_settings(model)
        if "loss" in stated:
            stored.pop("from_logits", None)
        settings = cls(**{name: _checked(name, v) for name, v in (stored | stated).items()})
        if settings.momentum and settings.optimizer != "sgd":
            raise OptionError(
                "momentum is a setting of sgd", remedy="choose that optimizer, or set beta1"
            )
        return settings

    def rate_at(self, share_done: float) -> float:
        factor = (1 + cos(pi * share_done)) / 2 if self.schedule == "cosine" else 1
        return self.learning_rate * factor


def choice(what: str, given: object, known: Iterable[str]) -> str:
    name = str(given).strip().lower().replace("-", "_").replace("cross_entropy", "crossentropy")
    name = _SHORT.get(name, name)
    if name not in known:
        remedy = nearest_hint(name, known) or f"choose from {', '.join(known)}"
        raise OptionError(f"there is no {what} {given!r:.60}", remedy=remedy)
    return name


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES:
        return choice(name, value, _CHOICES[name])
    if name == "layers":
        return _layers(value)
    if name not in _WHOLE | _REAL:
        return bool(value)
    (least, limit), is_whole = (_WHOLE | _REAL)[name], name in _WHOLE
    if not isinstance(value, Integral if is_whole else Real) or not least <= float(value) < limit:
        kind = "a whole number" if is_whole else "a number"
        end = "up" if limit == inf else f"to {limit - 1}" if is_whole else f"to below {limit}"
        raise OptionError(f"{name} is {value!r:.40}, but must be {kind} from {least} {end}")
    return int(float(value)) if is_whole else float(value)


def _layers(given: object) -> int | tuple[str, ...] | frozenset[int] | None:
    if isinstance(given, frozenset):
        return given
    if isinstance(given, Integral) and int(given) > 0:
        return int(given)
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(
            f"layers is {given!r:.60}",
            remedy="give 'all', how many of the last ones to train, or their names",
        )
    return None if names == ["all"] else tuple(map(str, names))
