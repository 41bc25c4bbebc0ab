"""Registers the kinds of case, and draws their sizes, attributes and values from a seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

Shape = tuple[int, ...]
_Option = TypeVar("_Option")

#: The range of the number of elements in a case's main tensor.
SIZES = {"small": (500, 4_000), "large": (400_000, 1_500_000), "odd": (30_000, 400_000)}


@dataclass(frozen=True)
class Case:
    #: "onnx" or "tflite"
    format: str
    content: bytes
    inputs: Sequence[np.ndarray]
    #: The shapes and attributes, for the report.
    operands: str
    #: For floats, a share of the largest magnitude. For integers, its whole part is the number of
    #: steps. It is infinite for random operators, whose shapes alone are compared.
    tolerance: float = 1e-3


class Draw:
    """Draws what a case needs. Odd cases get odd dimensions, and large ones multiples of 8."""

    def __init__(self, size: str, seed: Sequence[int]) -> None:
        self.size, self.rng = size, np.random.default_rng(seed)

    def choice(self, *options: _Option) -> _Option:
        return options[self.rng.integers(len(options))]

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def by_size(self, small: _Option, large: _Option, odd: _Option) -> _Option:
        return {"small": small, "large": large, "odd": odd}[self.size]

    def _rounded(self, dim: float) -> int:
        whole = max(round(dim), 2)
        return self.by_size(whole, whole - whole % 8 or whole, whole | 1)

    def shape(self, rank: int, share: float = 1) -> Shape:
        """Returns a shape with about `share` of this size's elements, split at random."""
        elements = share * np.exp(self.rng.uniform(*np.log(SIZES[self.size])))
        return tuple(self._rounded(elements**part) for part in self.rng.dirichlet([6] * rank))

    def channels(self) -> int:
        return self.choice(*self.by_size((4, 8, 16), (32, 64, 96, 128), (5, 17, 35, 67)))

    def width(self) -> int:
        """Returns a number of features, as of a dense layer."""
        return self.choice(*self.by_size((16, 32, 64), (384, 512, 768), (77, 131, 301, 515)))

    def tokens(self) -> int:
        return self.choice(*self.by_size((1, 4, 8), (64, 128, 256), (7, 37, 101)))

    def image(
        self, channels: int | None = None, axes: int = 2, share: float = 1, least: int = 7
    ) -> Shape:
        """Returns the shape of one image, channels first, whose sides are at least `least`."""
        channels = channels or self.channels()
        (pixels,) = self.shape(1, share / channels)
        sides = pixels ** (1 / axes) * self.rng.uniform(0.75, 1.33, axes)
        return (1, channels, *(max(self._rounded(side), least) for side in sides))

    def normal(self, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(shape, np.float32))

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
        """Returns integers from `low` to short of `high`."""
        return np.asarray(self.rng.integers(low, high, shape, dtype))

    def values(self, dtype: Any, *shape: int) -> np.ndarray:
        kind = np.dtype(dtype).kind
        if kind in "iu":
            return self.integers(-100 if kind == "i" else 0, 100, *shape, dtype=dtype)
        return self.normal(*shape) > 0 if kind == "b" else self.normal(*shape).astype(dtype)

    def boxes(self, count: int, side: int) -> np.ndarray:
        starts = self.uniform(0, 0.7 * side, count, 2)
        return np.hstack([starts, starts + self.uniform(0.05 * side, 0.3 * side, count, 2)])


#: By operator and variant, as in "MaxPool/few_channels".
CASES: dict[str, Callable[[Draw], Case]] = {}
_Maker = TypeVar("_Maker", bound=Callable[..., Case])


def cases(operators: str, variants: str = "") -> Callable[[_Maker], _Maker]:
    """Registers a function of a `Draw`, the operator's name and, if there are any, the variant."""

    def register(make: _Maker) -> _Maker:
        for op in operators.split():
            if not variants:
                CASES[op] = partial(make, op=op)
            for variant in variants.split():
                CASES[f"{op}/{variant}"] = partial(make, op=op, variant=variant)
        return make

    return register


def draw_case(name: str, seed: int) -> Case:
    """Returns a case that depends only on its name and the seed, whichever others are run."""
    kind, _, size = name.rpartition("/")
    return CASES[kind](Draw(size, [seed, *name.encode()]))


def describe(arrays: Sequence[np.ndarray], attributes: dict[str, Any]) -> str:
    """Shows short integer vectors by their values, and other arrays by their shapes."""

    def shown(x: np.ndarray) -> str:
        if x.dtype.kind == "i" and x.ndim <= 1 and x.size <= 8:
            return str(x.tolist())
        return "×".join(map(str, x.shape)) + ("" if x.dtype == np.float32 else f" {x.dtype}")

    settings = [f"{name}={value}" for name, value in attributes.items()]
    return ", ".join(filter(None, [*map(shown, arrays[:4]), *settings]))
