"""Makes seeded inputs for each model, at the sizes that it meets in use."""

import random
from collections.abc import Callable
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

#: The lengths of a model's varying axes.
Size = tuple[int, ...]
Inputs = list[np.ndarray]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _tokens(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 30_000, (1, length))


def _prompt(length: int) -> Inputs:
    return [_tokens(length), np.ones((1, length), np.int64)]


def _image(height: int = 224, width: int = 224) -> Inputs:
    return [_normal(1, 3, height, width)]


def _page(height: int, width: int) -> Inputs:
    """Returns lines of dark marks on white, since a text detector answers noise with zeros."""
    marks = _normal(height // 2 + 1, width // 2 + 1).repeat(2, 0).repeat(2, 1)[:height, :width] > 0
    rows, columns = np.ogrid[:height, :width]
    is_ink = marks & (rows % 48 >= 16) & (rows % 48 < 32) & (columns % 12 < 8)
    return [np.tile(np.where(is_ink, np.float32(-1), np.float32(1)), (1, 3, 1, 1))]


def _sound(batch: int) -> Inputs:
    return [_normal(batch, 576) / 10, _normal(2, batch, 128) / 10, np.array(16_000, np.int64)]


def _decoder_step(past: int) -> Inputs:
    own, encoder = _normal(4, 2, 1, 6, past, 64), _normal(4, 2, 1, 6, 1500, 64)
    return [_tokens(1), *(x for layer in range(4) for x in (*own[layer], *encoder[layer]))]


class Workload(NamedTuple):
    inputs: Callable[..., Inputs]
    #: The size of the first call.
    typical: Size = ()
    axes: tuple[range, ...] = ()
    #: Narrower ranges for timing, where `axes` had to be widened to hold 200 sizes.
    usual_axes: tuple[range, ...] = ()

    def unseen_sizes(self, count: int, *, usual: bool) -> list[Size]:
        """Returns different sizes in a seeded random order, without the typical one."""
        axes = self.usual_axes if usual and self.usual_axes else self.axes
        sizes = [size for size in product(*axes) if size != self.typical]
        return random.Random(0).sample(sizes, count)

    def sizes_up_to_largest(self, count: int) -> tuple[list[Size], Size]:
        """Returns different sizes and the largest, which no other exceeds on any axis."""
        sizes = self.unseen_sizes(count, usual=False)
        largest = tuple(map(max, zip(*sizes, strict=True)))
        sizes[sizes.index(max(sizes, key=prod))] = largest
        return sizes, largest


_PHOTOS = Workload(_image, (224, 224), (range(160, 385),) * 2)
WORKLOADS = {
    "silero_vad": Workload(_sound, (1,), (range(1, 202),), (range(1, 17),)),
    "ppocr_det": Workload(_page, (480, 640), (range(256, 737, 32),) * 2),
    "ppocr_rec": Workload(lambda width: _page(48, width), (320,), (range(48, 801),)),
    "mobilenet_v3_large_dynamic": _PHOTOS,
    "resnet18_dynamic": _PHOTOS,
    "whisper_decoder": Workload(_decoder_step, (4,), (range(1, 225),)),
    "gpt2": Workload(_prompt, (16,), (range(1, 202),), (range(4, 129),)),
    **dict.fromkeys(
        ("mobilenet_v3_large", "efficientnet_b0", "deit_tiny", "resnet50", "convnext_tiny"),
        Workload(_image),
    ),
    "whisper_encoder": Workload(lambda: [_normal(1, 80, 3000)]),
    "distilbert": Workload(lambda: [_tokens(128)]),
}
