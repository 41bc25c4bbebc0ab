"""Defines the int8 grid that the levels of a binary-coded (BCQ) row may lie on.

If twice each scale is a whole number of steps, and the scales add up to 127 steps, then every
signed sum of the scales is an int8 times the step. Such a row expands to int8 with no rounding.
"""

import numpy as np

from roundel.ir import Array
from roundel.ops.numerics.hybrid import INT8_PEAK

#: The steps from a row's least level to its greatest. Setting a plane's bit jumps some of them.
GRID_SPAN = 2 * INT8_PEAK
#: How far float32 rounding may leave a jump from a whole number.
_JUMP_TOLERANCE = 1e-4


def steps_and_jumps(scales: Array) -> tuple[Array, Array]:
    """Takes [row, plane] scales. Returns each row's step, and its planes' unrounded jumps."""
    steps = scales.sum(axis=1, keepdims=True, dtype=np.float64) / INT8_PEAK
    return steps, 2 * scales.astype(np.float64) / np.where(steps == 0, 1, steps)


def is_on_grid(scales: Array) -> bool:
    if not (np.isfinite(scales) & (scales >= 0)).all():
        return False
    _, jumps = steps_and_jumps(scales)
    return bool((np.abs(jumps - np.rint(jumps)) <= _JUMP_TOLERANCE).all())


def snapped_to_grid(scales: Array) -> Array:
    """Rounds [row, plane] scales by the largest remainder method, which keeps each row's sum."""
    steps, jumps = steps_and_jumps(scales)
    whole = np.floor(jumps)
    ranks = np.argsort(np.argsort(whole - jumps, axis=1, kind="stable"), axis=1)
    whole += ranks < GRID_SPAN - whole.sum(axis=1, keepdims=True)
    # A subnormal scale would have too few bits to stay on the grid.
    is_normal = steps / 2 >= np.finfo(np.float32).tiny
    return np.asarray(np.where(is_normal, whole * steps / 2, 0), np.float32)
