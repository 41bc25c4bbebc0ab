"""Validates training's hyperparameters, from its arguments and from the model's metadata."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from math import cos, pi
from numbers import Integral
from typing import Any

from roundel.errors import OptionError, nearest_hint
from roundel.formats.flatbuffer.training_metadata import stored_settings
from roundel.ir import Model
from roundel.ir.tensor import MAX_RANK
from roundel.options import boolean, one_of, real_number, whole_number

MSE, MAE = "mean_squared_error", "mean_absolute_error"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
BINARY = "binary_crossentropy"
CROSS_ENTROPIES = (CATEGORICAL, SPARSE, BINARY)
LOSSES = (MSE, MAE, *CROSS_ENTROPIES)
_SHORT = {"mse": MSE, "mae": MAE, "categorical": CATEGORICAL, "sparse": SPARSE, "binary": BINARY}
#: The settings that only one optimizer reads.
_OWNERS = {"momentum": "sgd", "beta1": "adam", "beta2": "adam", "epsilon": "adam"}
_CHOICES = {
    "optimizer": ("adam", "sgd"),
    "reduction": ("mean", "sum"),
    "schedule": ("constant", "cosine"),
}
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "epochs": partial(whole_number, least=1, most=2**31 - 1),
    "batch_size": partial(whole_number, least=1, most=2**16),
    "seed": partial(whole_number, least=0, most=2**32 - 1),
    "learning_rate": partial(real_number, least=0),
    **dict.fromkeys(
        ["momentum", "beta1", "beta2"], partial(real_number, least=0, most=1, below=True)
    ),
    "epsilon": partial(real_number, least=1e-30),
    "from_logits": boolean,
    "shuffle": boolean,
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
    #: One for all outputs, or one for each with commas. None until the targets have suggested it.
    loss: str | None = None
    #: None means unless the model ends in SOFTMAX or LOGISTIC.
    from_logits: bool | None = None
    #: An axis of the outputs, or one for each. None until the model or the targets have shown it.
    class_axis: int | tuple[int, ...] | None = None
    reduction: str = "mean"
    #: All of them, the last so many, those with some names, or those at some positions.
    layers: int | tuple[str, ...] | frozenset[int] | None = None
    shuffle: bool = True
    seed: int = 0

    @classmethod
    def of(cls, model: Model, given: Mapping[str, Any]) -> "Settings":
        """Returns the model's CIRCLE_TRAINING settings, overridden by those given and not None."""
        names = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - names):
            raise OptionError(f"there is no setting {name!r:.40}", remedy=nearest_hint(name, names))
        stated = {name: value for name, value in given.items() if value is not None}
        stored = stored_settings(model)
        if "loss" in stated:
            stored.pop("from_logits", None)
        settings = cls(**{name: _checked(name, v) for name, v in (stored | stated).items()})
        for name, optimizer in _OWNERS.items():
            is_set = name in stated and getattr(settings, name) != getattr(cls, name)
            if is_set and settings.optimizer != optimizer:
                raise OptionError(
                    f"{name} is a setting of {optimizer}", remedy="choose that optimizer"
                )
        return settings

    def losses(self, outputs: int) -> list[str]:
        """Returns the loss of each output."""
        assert self.loss is not None
        named = self.loss.split(",")
        if len(named) not in (1, outputs):
            raise OptionError(
                f"there are {len(named)} losses for {outputs} outputs",
                remedy="give one for all, or one for each",
            )
        return named * (outputs // len(named))

    def class_axes(self, outputs: int) -> list[int | None]:
        """Returns the class axis of each output."""
        if not isinstance(self.class_axis, tuple):
            return [self.class_axis] * outputs
        if len(self.class_axis) != outputs:
            raise OptionError(
                f"there are {len(self.class_axis)} class axes for {outputs} outputs",
                remedy="give one for all, or one for each",
            )
        return list(self.class_axis)

    def rate_at(self, progress: float) -> float:
        factor = (1 + cos(pi * progress)) / 2 if self.schedule == "cosine" else 1
        return self.learning_rate * factor


def choice(what: str, given: object, known: Collection[str]) -> str:
    """Validates a choice, and accepts the short names of losses and of metrics."""
    name = re.sub("cross[-_]entropy", "crossentropy", str(given).strip().lower())
    return one_of(f"the {what}", _SHORT[name] if _SHORT.get(name) in known else name, known)


def _checked(name: str, value: Any) -> Any:
    if name == "loss":
        listed = value if isinstance(value, list | tuple) and value else str(value).split(",")
        return ",".join(choice(name, loss, LOSSES) for loss in listed)
    if name == "class_axis":
        given = value if isinstance(value, list | tuple) else [value]
        axes = tuple(whole_number(name, axis, -MAX_RANK, MAX_RANK - 1) for axis in given)
        return axes[0] if len(axes) == 1 else axes
    if name in _CHOICES:
        return choice(name, value, _CHOICES[name])
    return _layers(value) if name == "layers" else _CHECKS[name](name, value)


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
