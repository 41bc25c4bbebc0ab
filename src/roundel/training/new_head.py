"""Decides whether the training data needs a new head, and how many classes that has."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from roundel.data import Data, Description
from roundel.data.classes import MissingClassesError
from roundel.errors import InputError, OptionError, UnsupportedError
from roundel.ir import Model
from roundel.options import whole_number
from roundel.training.examples import Examples
from roundel.training.head_surgery import ClassifierHead
from roundel.training.network import Network
from roundel.training.objectives import without_axis
from roundel.training.reading import read_examples
from roundel.training.settings import CROSS_ENTROPIES, Settings
from roundel.training.weights.parameters import ModelWeights

#: A word, or the number of classes of a new head.
HeadChoice: TypeAlias = Literal["auto", "keep", "new"] | int
MAX_CLASSES = 100_000


class Fitted(NamedTuple):
    """A network with the head that its examples need."""

    network: Network
    examples: Examples
    #: The number of classes, if the head is new.
    new_classes: int | None = None


class _WithoutClasses(Description):
    """Describes a model whose classes are yet to come from the data."""

    @property
    def class_counts(self) -> list[int]:
        return []


def parse_head(head: object) -> HeadChoice:
    word = str(head).strip().lower()
    if word in ("auto", "keep", "new"):
        return word  # type: ignore[return-value]
    if isinstance(head, Integral) or (word.isdecimal() and len(word) < 20):
        return whole_number("head", int(word) if word.isdecimal() else head, 2, MAX_CLASSES)
    raise OptionError(f"head is {head!r:.60}", remedy="give auto, keep, new or a number of classes")


def fit_head(
    model: Model, choice: HeadChoice, settings: Settings, data: Data, targets: object
) -> Fitted:
    """Reads the data. "auto" replaces only a head that could not be trained on it."""
    if choice == "new" or isinstance(choice, int):
        return _with_new_head(model, settings, data, targets, None if choice == "new" else choice)
    network = Network(model, settings.layers)
    try:
        examples = read_examples(network, data, targets)
    except MissingClassesError as error:
        if choice == "keep" or not (head := _replaceable_head(model, settings)):
            error.remedy += "; --head new trains a new head for them" if choice == "keep" else ""
            raise
        fitted = _with_new_head(model, settings, data, targets, None)
    else:
        head = _replaceable_head(model, settings) if choice == "auto" else None
        # A single output may as well be a regression's, with whole numbers as targets.
        if not head or head.classes == 1 or not (found := _classes_in(examples, network)):
            return Fitted(network, examples)
        is_too_wide = found.is_one_hot and found.count < head.classes
        if not found.is_complete or not (found.count > head.classes or is_too_wide):
            if found.is_complete and 2 * found.count < head.classes:
                warnings.warn(
                    f"the data has only {found.count} of the model's {head.classes} classes; "
                    "if they are other ones, give --head new, and if not, --head keep",
                    stacklevel=1,
                )
            return Fitted(network, examples)
        fitted = Fitted(_network(model, settings, found.count, data), examples, found.count)
    warnings.warn(
        f"the data has {fitted.new_classes} classes and the model {head.classes}, so the trained "
        "model gets a new head; to keep the old one, give --head keep and the classes' numbers",
        stacklevel=1,
    )
    return fitted


def _replaceable_head(model: Model, settings: Settings) -> ClassifierHead | None:
    if settings.loss not in (None, *CROSS_ENTROPIES):
        return None
    try:
        return ClassifierHead(model)
    except UnsupportedError:
        return None


def _with_new_head(
    model: Model, settings: Settings, data: Data, targets: object, count: int | None
) -> Fitted:
    # Reading needs a network, and any number of classes will do for that.
    network = _network(model, settings, count or 2, Data(()))
    examples = read_examples(network, data, targets, _WithoutClasses(network.model))
    if count is None and data.class_numbers:
        count = max(data.class_numbers.values()) + 1
    elif count is None and (found := _classes_in(examples, network)):
        count = found.count
    if count is None or not 2 <= count <= MAX_CLASSES:
        raise InputError(
            "the targets do not show how many classes the new head needs",
            remedy="give class numbers or one-hot rows of two or more classes, or --head NUMBER",
        )
    return Fitted(_network(model, settings, count, data), examples, count)


def _network(model: Model, settings: Settings, count: int, data: Data) -> Network:
    """Returns a network with a new head, which is trained along with the chosen layers."""
    layers = settings.layers
    names = {number: name for name, number in data.class_numbers.items()}
    labels = [names.get(number, str(number)) for number in range(count)]
    changed = ClassifierHead(model).replaced(labels)
    *body, head = ModelWeights(changed).layers
    if isinstance(layers, frozenset):
        kept = {p.name for layer in body for p in layer.parameters}
        layers = tuple(p.name for p in ModelWeights(model).chosen(layers) if p.name in kept)
    if isinstance(layers, tuple):
        layers = (*layers, *(parameter.name for parameter in head.parameters))
    return Network(changed, layers)


@dataclass(frozen=True)
class _Classes:
    count: int
    is_one_hot: bool
    #: Whether each class has several samples, so that the count is not due to a stray number.
    is_complete: bool


def _classes_in(examples: Examples, network: Network) -> _Classes | None:
    """Counts the classes of targets that are class numbers or one-hot rows."""
    group = examples.groups[0]
    head, stacks = network.heads(group.shapes)[0], [g.targets[0] for g in examples.groups]
    if (axis := head.channel_axis) is None:
        return None
    positions = [n for n in without_axis(head.shape, axis) if n != 1]
    given = [n for n in stacks[0].shape[1:] if n != 1]
    if given == positions:
        numbers, counts = np.unique(np.concatenate([s.ravel() for s in stacks]), return_counts=True)
        if not np.isfinite(numbers).all() or (numbers != np.floor(numbers)).any():
            return None
        count = int(numbers[-1]) + 1
        return _Classes(count, False, int((counts[numbers >= 0] > 1).sum()) == count > 1)
    place = sum(n != 1 for n in head.shape[:axis])
    if len(given) != len(positions) + 1 or [*given[:place], *given[place + 1 :]] != positions:
        return None
    rows = stacks[0].reshape(-1, *given)
    is_one_hot = bool(np.isin(rows, (0, 1)).all() and (rows.sum(place + 1) == 1).all())
    return _Classes(given[place], is_one_hot, is_one_hot)
