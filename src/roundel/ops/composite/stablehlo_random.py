"""Declares STABLEHLO_RNG_BIT_GENERATOR, by the counter-based generators Philox and Threefry.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". Each 32-bit word is held
in an int64, so that sums and products keep their carries.
"""

from collections.abc import Sequence
from enum import IntEnum
from math import prod

from roundel.ir import DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ops.composite.base import Composite
from roundel.ops.core.checks import INDEX_TYPES, expect
from roundel.ops.core.declaration import require_static
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, stack
from roundel.ops.math.bitwise import AND_CODE
from roundel.ops.math.random import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_THREEFRY_ROTATIONS, _THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


class Algorithm(IntEnum):
    #: Philox too.
    DEFAULT = 0
    PHILOX = 1
    THREEFRY = 2


def _low(x: Value) -> Value:
    return x.apply(AND_CODE, 2**32 - 1)


def _high(x: Value) -> Value:
    return _low(x.apply("RIGHT_SHIFT", 32))


def _xor(a: Value, b: Value | int) -> Value:
    return a.apply("BITWISE_XOR", b)


def _philox(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Philox4x32 with ten rounds."""
    a, b, c, d = counter
    for _ in range(PHILOX_ROUNDS):
        first, second = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, c = _xor(_xor(_high(second), b), key[0]), _xor(_xor(_high(first), d), key[1])
        b, d = _low(second), _low(first)
        key = [_low(word + step) for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _threefry(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Threefry2x32 with twenty rounds."""
    schedule = *key, _xor(_xor(key[0], key[1]), _THREEFRY_PARITY)
    a, b = _low(counter[0] + key[0]), _low(counter[1] + key[1])
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a, shifted = _low(a + b), b * (1 << rotation)
            b = _xor(_low(shifted) + _high(shifted), a)
        a, b = _low(a + schedule[group % 3]), _low(b + schedule[(group + 1) % 3] + group)
    return [a, b]


def _packed(words: Value, dtype: DType, shape: Sequence[int]) -> Value:
    """Returns the first words of a vector as a tensor of 32-bit or 64-bit integers."""
    if dtype.numpy.itemsize == 8:
        low, high = words.reshape([-1, 2]).unstack(1)
        words = low + high * 2**32
    return words.narrow(0, 0, prod(shape)).astype(dtype).reshape(shape)


@operator("STABLEHLO_RNG_BIT_GENERATOR", options="StablehloRngBitGeneratorOptions")
class StablehloRngBitGenerator(Composite):
    """The next state, and random bits in the shape that the second output declares."""

    state: Tensor
    algorithm: Algorithm = Algorithm.DEFAULT

    signatures = ((DType.UINT64, DType.UINT64, (*INDEX_TYPES, DType.UINT32, DType.UINT64)),)
    output_count = 2
    stays_in_files = True
    litert = Support()

    def define(self, state: Value) -> list[Value]:
        bits, is_threefry = self.outputs[1], self.algorithm is Algorithm.THREEFRY
        sizes, width = ([(2,)], 2) if is_threefry else ([(2,), (3,)], 4)
        expect(state.shape in sizes, f"tensor {self.state} is no state of {self.algorithm.name}")
        words = [half(x) for x in state.astype(DType.INT64).unstack(0) for half in (_low, _high)]
        # Philox fills a short state's counter up with the key.
        key, start = words[:2], [*words[2:], *words[:2]][:width]
        shape = [require_static(dim) for dim in bits.shape]
        blocks = ceil_div(prod(shape) * bits.dtype.numpy.itemsize, 4 * width)
        # There is one counter more than there are blocks, for the next state.
        lowest = start[0] + key[0].coerce(0).apply("RANGE", blocks + 1, 1)
        # As in LiteRT, only the first 64 bits count.
        counter = [_low(lowest), _low(start[1] + _high(lowest))]
        counter += [word.broadcast_to(lowest.shape) for word in start[2:]]
        generated = stack((_threefry if is_threefry else _philox)(key, counter), 1).ravel()
        following = stack([*key, *(word.take(blocks) for word in counter)], 0)
        return [
            _packed(following, DType.UINT64, state.static_shape),
            _packed(generated, bits.dtype, shape),
        ]
