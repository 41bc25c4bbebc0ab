"""Implements the GEMM microkernel for Helium (MVE) on VMLADAV, a dot product of two vectors.

Accumulators are core registers, and are stored to scratch for a second pass. Inputs are int8 or
int16, and the loads widen the weights to match. A vector of 4-bit weights serves two filters, and
shifts unpack it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.ir.encodings import pack_nibbles
from roundel.lang.assembly import Address, Assembler, PostIndexed, Q, R, Register, Routine

VECTOR_BYTES = 16
#: As many steps as a load's offset reaches from the middle of a patch.
_MAX_UNROLLED = 15
_UNROLL = 4
#: The K steps for which masking nibbles pays. Fewer do not repay scaling the sums back, and more
#: could overflow.
_MASKED_STEPS = range(3, 2**12)
_MASK = Q[2]
#: Only even registers can be accumulators, so the odd ones hold the addresses.
_ACCUMULATORS = R[0:12:2]
_PATCHES = R[1:6:2]
_WEIGHTS, _TILES, _SCRATCH = R[7], R[11], R[12]


class DotProducts(NamedTuple):
    """Generates the assembly for a register tile of `pixels` pixels by a few filters."""

    pixels: int
    steps: int
    #: The distance from one pixel's patch to the next, in K steps.
    pitch: int
    #: The sums that scratch holds for each pixel.
    block: int
    #: The width of an input: 8 or 16.
    bits: int
    is_int4: bool

    @property
    def filters(self) -> int:
        return 4 if self.pixels == 1 else 2

    @property
    def _weight_vectors(self) -> tuple[Register, ...]:
        """The registers for weights. A lone pixel uses each weight once, so one may be enough."""
        return Q[:1] if self.pixels == 1 and not self.is_int4 else Q[:2]

    @property
    def _masks_nibbles(self) -> bool:
        """Whether 4-bit weights stay in the high nibble, so that the sums are 16 times too large.

        A mask then saves a shift, but only a tile of one pixel has a register to spare for it.
        """
        return self.is_int4 and (self.pixels, self.bits) == (1, 8) and self.steps in _MASKED_STEPS

    def pack(self, weights: Array) -> Array:
        """Orders [channel, K step, depth] by tile, then by step, and then by filter."""
        padded = np.pad(weights, [(0, -len(weights) % self.filters), (0, 0), (0, 0)])
        stored = pack_nibbles(padded[1::2], padded[::2]) if self.is_int4 else padded
        tiles = stored.reshape(len(padded) // self.filters, -1, *weights.shape[1:])
        return tiles.transpose(0, 2, 1, 3).reshape(-1)

    def routine(self) -> Routine:
        purpose = f"Sums for {self.pixels} pixels, {self.filters} filters to a tile."
        a = Assembler("multiply", purpose, "patches", "weights", "sums", "tiles")
        for resident, argument in zip((_WEIGHTS, _SCRATCH, _TILES), R[1:4], strict=True):
            a("mov", resident, argument)
        unrolled = self.steps <= _MAX_UNROLLED
        middle = self.steps // 2 if unrolled else 0
        for pixel, patch in enumerate(_PATCHES[: self.pixels]):
            a.offset(patch, R[0], (pixel * self.pitch + middle) * VECTOR_BYTES)
        if self._masks_nibbles:
            a("vmov.i8", _MASK, 0xF0)
        if unrolled:
            self._unrolled(a)
        else:
            self._looped(a)
        return a.finish()

    def _unrolled(self, a: Assembler) -> None:
        """Emits the tiles with K unrolled. Spare vectors keep some inputs from tile to tile."""
        inputs = [
            [
                Address(patch, (step - self.steps // 2) * VECTOR_BYTES)
                for patch in _PATCHES[: self.pixels]
            ]
            for step in range(self.steps)
        ]
        spare = Q[3 if self._masks_nibbles else len(self._weight_vectors) :]
        spare = spare if self.pixels * self.steps <= len(spare) else spare[:-1]
        resident = dict(zip((x for step in inputs for x in step), spare, strict=False))
        for address, vector in resident.items():
            a("vldrb.8", vector, address)
        with a.low_overhead_loop(_TILES):
            for step, addresses in enumerate(inputs):
                self._step(a, [*addresses], resident, is_first=step == 0)
            self._store(a)

    def _looped(self, a: Assembler) -> None:
        patches = _PATCHES[: self.pixels]
        addresses: list[Address | PostIndexed] = [
            PostIndexed(patch, VECTOR_BYTES) for patch in patches
        ]
        iterations = (self.steps - 1) // _UNROLL
        with a.repeat(_TILES):
            for step in range(self.steps - iterations * _UNROLL):
                self._step(a, addresses, {}, is_first=step == 0)
            with a.low_overhead_loop(iterations):
                for _ in range(_UNROLL):
                    self._step(a, addresses, {}, is_first=False)
            for patch in patches:
                a.offset(patch, patch, -self.steps * VECTOR_BYTES)
            self._store(a)

    def _step(
        self,
        a: Assembler,
        inputs: list[Address | PostIndexed],
        resident: Mapping[Address, Register],
        *,
        is_first: bool,
    ) -> None:
        vectors = self._weight_vectors
        for pixel, address in enumerate(inputs):
            x = resident.get(address) if isinstance(address, Address) else None
            if x is None:
                x = Q[-1]
                a("vldrb.8", x, address)
            for number in range(self.filters):
                weights = vectors[number % len(vectors)]
                if pixel == 0:
                    self._load_weights(a, weights, number)
                accumulator = _ACCUMULATORS[pixel * self.filters + number]
                mnemonic = "vmladav" if is_first else "vmladava"
                a(f"{mnemonic}.s{self.bits}", accumulator, x, weights)

    def _load_weights(self, a: Assembler, weights: Register, number: int) -> None:
        if not self.is_int4 or number % 2 == 0:
            mnemonic = "vldrb.8" if self.bits == 8 else "vldrb.s16"
            a(mnemonic, weights, PostIndexed(_WEIGHTS, 8 * VECTOR_BYTES // self.bits))
        if self.is_int4:
            if number % 2 == 0:
                a(f"vshl.i{self.bits}", self._weight_vectors[1], weights, self.bits - 4)
            if not self._masks_nibbles:
                a(f"vshr.s{self.bits}", weights, weights, self.bits - 4 if number % 2 else 4)
            elif number % 2 == 0:
                a("vand", weights, weights, _MASK)

    def _store(self, a: Assembler) -> None:
        if self._masks_nibbles:
            for accumulator in _ACCUMULATORS[: self.filters]:
                a("asr", accumulator, accumulator, 4)
        for pixel in reversed(range(1, self.pixels)):
            a("strd", *_ACCUMULATORS[pixel * 2 :][:2], Address(_SCRATCH, 4 * pixel * self.block))
        a("stm", PostIndexed(_SCRATCH), frozenset(_ACCUMULATORS[: self.filters]))


def lane_offsets(a: Assembler, vector: Register, step: int, bits: int = 32) -> None:
    """Sets each lane to its number times `step`, for a gather or a scatter. It overwrites r12."""
    a.constant(R[12], 0)
    a(f"vidup.u{bits}", vector, R[12], 1)
    a.constant(R[12], step)
    a(f"vmul.i{bits}", vector, vector, R[12])
