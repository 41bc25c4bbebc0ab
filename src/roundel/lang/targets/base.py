"""Defines `Isa`, which describes an instruction set and provides its vector primitives.

Each primitive has a portable definition here, which a subclass overrides with an instruction.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar

import numpy.typing as npt

from roundel.lang.legalize import Expansion
from roundel.lang.pointers import Pointer
from roundel.lang.shuffles import concatenate
from roundel.lang.types import F32, I8, I16, I32, I64, U8, U32, U64, Type
from roundel.lang.values import Operand, Value, maximum, minimum, select


@dataclass(frozen=True)
class Isa:
    """An instruction set. With one lane, every kernel is scalar and prints as plain C99."""

    name: str
    #: LLVM's triple for cross-compiling. Code for this process takes the process's own instead.
    #: It is empty if the code suits any CPU.
    triple: str = ""
    #: The width of an address and of an `INDEX` in LLVM IR. C has `ptrdiff_t` for that.
    pointer_bits: int = 64
    #: No buffer lies below this address, so adding a smaller offset to a pointer never wraps.
    lowest_address: int = 0
    #: The extensions that the code needs, by LLVM's names.
    features: tuple[str, ...] = ()
    #: Extensions that LLVM may use, and that a CPU without them treats as no-ops.
    hint_features: tuple[str, ...] = ()
    #: The CPU that LLVM schedules instructions for, which enables none of its extensions.
    tuning: str = ""
    #: Whether that CPU runs in order, so that kernels software-pipeline their loads.
    schedules_in_order: bool = False
    #: The flags that a C compiler needs for `features`.
    c_flags: tuple[str, ...] = ()
    #: Of the instruction sets that the host can run, the one of highest rank is the default.
    rank: int = 0
    #: The number of 32-bit lanes in a vector.
    lanes: int = 1
    #: The number of registers that a kernel may fill with accumulators and operands.
    registers: int = 12
    #: Whether a later compiler may move all of a basic block's loads before its arithmetic, as V8's
    #: TurboFan does. Every operand in a loop's body then needs a register of its own.
    hoists_loads: bool = False
    #: The registers that `dot` needs beyond its operands.
    dot_temporaries: int = 0
    #: The 8-bit type that `dot` wants its inputs in, or None if there is no fast `dot`.
    dot_input: Type | None = None
    #: Whether `pair_dot` is fast.
    has_int16_dot: bool = False
    #: Whether a multiply can take an operand from any one lane of a vector, as NEON's do.
    has_lane_multiply: bool = False
    #: Whether each lane of a vector can be shifted by its own number of bits.
    has_lane_shifts: bool = True
    #: Whether loads and stores of part of a vector are single, fast instructions.
    has_masks: bool = False
    #: Whether `translate_bytes` exists.
    translates_bytes: bool = False
    #: The bits of an index that `pick` reads.
    pick_bits: int = 4
    #: Whether float additions run on units of their own, while both FMA units are busy too.
    has_separate_adders: bool = False
    #: Whether `floor_muladd` and `truncating_muladd` exist.
    has_fma_round_down: bool = False
    #: Whether vector instructions take subnormal floats for zero.
    flushes_subnormals: bool = False
    #: Whether `narrow` is fast. Otherwise each vector is narrowed as it is stored.
    packs_bytes: bool = True
    #: The most multiplications that a kernel may unroll into one straight run of code.
    unroll_budget: int = 16
    #: Whether `small_pair_dot` is the fastest way to multiply bytes.
    multiplies_byte_pairs: ClassVar[bool] = False
    #: Whether Strassen's sums cost less than the multiplies that they save, in large float layers.
    gains_by_strassen: ClassVar[bool] = False
    #: Whether `shuffle_bytes` exists.
    shuffles_bytes: ClassVar[bool] = False
    #: Whether `translate_bytes` exists for the bytes that `narrow` has packed.
    translates_packed_bytes: ClassVar[bool] = False

    @property
    def architecture(self) -> str:
        """The CPU family in the triple, without a version such as the `v7em` of `thumbv7em`."""
        return re.sub(r"^(arm|thumb)v.*", r"\1", self.triple.partition("-")[0])

    @property
    def expansions(self) -> Mapping[str, Expansion]:
        """What replaces each kind of operation that the CPU lacks, in LLVM IR: see `legalize`."""
        return {}

    def lanes_of(self, element: Type) -> int:
        """Returns how many elements of a type fill a vector."""
        return max(self.lanes * 4 // element.bytes, 1) if self.lanes > 1 else 1

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Adds to each 32-bit lane the products of the four bytes at the same place."""
        return _sum_of_products(sums, inputs, weights)

    def pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Adds to each 32-bit lane the products of the two int16 at the same place."""
        return _sum_of_products(sums, inputs, weights)

    def small_pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Adds to each 16-bit lane two products of bytes, which must fit.

        `inputs` are unsigned, and `weights` are signed. Only x86 takes inputs above 127.
        """
        return _sum_of_products(sums, inputs, weights)

    def bfloat_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Adds to each float lane the products of the two bfloat16 at the same place."""
        x, w = inputs.bitcast(U32), weights.bitcast(U32)
        low = (x << 16).bitcast(F32).muladd((w << 16).bitcast(F32), sums)
        return (x & 0xFFFF0000).bitcast(F32).muladd((w & 0xFFFF0000).bitcast(F32), low)

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        """Returns x * mantissa / 2**31 with ties rounded up, for a mantissa of at least 0.

        This is gemmlowp's rounding doubling high multiply.
        """
        x, mantissa = x.broadcast_with(mantissa)
        if x.lanes == 1:
            return ((x.to(I64) * mantissa.to(I64) + 2**30) >> 31).to(I32)
        # Even and odd lanes are multiplied separately, since vector units widen only in place.
        a, b = x.bitcast(I64), mantissa.bitcast(I64)
        even = ((a << 32) >> 32) * ((b << 32) >> 32) + 2**30
        odd = (a >> 32) * (b >> 32) + 2**30
        picks = [lane + x.lanes * (lane % 2) for lane in range(x.lanes)]
        return (even.bitcast(U64) >> 31).bitcast(I32).shuffle(picks, (odd << 1).bitcast(I32))

    def rounding_shift(self, x: Value, bits: Value) -> Value:
        """Returns x / 2**bits with ties away from zero, for bits from 0 to 31."""
        x, bits = x.broadcast_with(bits)
        mask = (x.builder.constant(x.type, 1) << bits) - 1
        threshold = (mask >> 1) - (x >> 31)
        return select((x & mask) > threshold, (x >> bits) + 1, x >> bits)

    def shift_operands(self, bits: npt.NDArray[Any]) -> list[npt.NDArray[Any]]:
        """Returns the constants that `shift_ties_up` needs to shift by `bits`, from 0 to 31."""
        return [bits, (1 << bits) >> 1]

    def shift_ties_up(self, x: Value, *operands: Value) -> Value:
        """Returns x / 2**bits with ties rounded up. Adding the half must not overflow."""
        bits, half = operands
        return (x + half) >> bits

    def extreme(self, a: Value, b: Operand, *, greater: bool) -> Value:
        """Returns the maximum or the minimum, which is NaN if either operand is."""
        result = maximum(a, b) if greater else minimum(a, b)
        if isinstance(b, Value) and b.type.is_float:
            return select(b.not_equal(b), b, result)
        return result

    def clamp(self, x: Value, least: Operand, greatest: Operand) -> Value:
        """Limits x to a range, either end of which may be infinite. NaN passes through."""
        x = x if least == -inf else self.extreme(x, least, greater=True)
        return x if greatest == inf else self.extreme(x, greatest, greater=False)

    def scale_by_power_of_two(self, x: Value, exponent: Value) -> Value | None:
        """Returns x * 2**exponent for whole floats, or None if no instruction does that."""
        return None

    def floor_muladd(self, x: Value, factor: Value, addend: Value) -> Value:
        """Returns x * factor + addend on full vectors, rounded once toward minus infinity."""
        raise NotImplementedError

    def truncating_muladd(self, x: Value, factor: Value, addend: Value) -> Value:
        """Like `floor_muladd`, but rounds toward zero."""
        raise NotImplementedError

    def narrow(
        self,
        vectors: Sequence[Value],
        byte: Type = I8,
        zero_point: Value | None = None,
        *,
        fits_int16: bool = False,
    ) -> Value:
        """Saturates four whole int32 vectors into one of bytes, placed as `narrow_order` says.

        `zero_point` is an int16 to add on the way. If `fits_int16`, no lane is beyond an int16.
        """
        halves = [self.narrow_to_int16(*vectors[n : n + 2], fits_int16=fits_int16) for n in (0, 2)]
        low, high = (
            w if zero_point is None else self.saturating_add_int16(w, zero_point) for w in halves
        )
        return self.narrow_to_bytes(low, high, byte)

    def narrow_to_int16(self, low: Value, high: Value, *, fits_int16: bool) -> Value:
        """Packs two int32 vectors with saturation, which is needless if `fits_int16`."""
        return _packed(low, high, I16)

    def saturating_add_int16(self, a: Value, b: Value) -> Value:
        return _saturated(a.to(I32) + b.to(I32), I16)

    def narrow_to_bytes(self, low: Value, high: Value, byte: Type) -> Value:
        return _packed(low, high, byte)

    @property
    def narrow_order(self) -> list[int]:
        """The byte that each lane of each vector becomes, since hardware packs by 128 bits."""
        lanes = range(self.lanes)
        return [lane // 4 * 16 + vector * 4 + lane % 4 for vector in range(4) for lane in lanes]

    def store_lanes(self, address: Pointer, vector: Value, first: int, length: int) -> None:
        """Stores a run of a vector's lanes."""
        address.store(vector.lanes_from(first, length), length)

    def look_up(self, table: Pointer, indices: Value) -> Value:
        """Gathers the table's entry for each lane."""
        return concatenate([(table + indices.lane(i)).load() for i in range(indices.lanes)])

    def pick(self, table: Pointer, indices: Value) -> Value:
        """Looks up int32 by the low `pick_bits` of each lane, in a table that fits a register."""
        return self.look_up(table, indices & (2**self.pick_bits - 1))

    def pick_bytes(self, entries: Sequence[int], indices: Value) -> Value:
        """Looks up unsigned bytes from 0 to 15 in a table of as many unsigned bytes."""
        if not self.shuffles_bytes:
            return self.look_up(indices.builder.table(U8, entries), indices.to(I32))
        lanes = max(indices.lanes, 16)
        whole = indices.shuffle([lane % indices.lanes for lane in range(lanes)])
        table = indices.builder.table(U8, [*entries] * (lanes // 16)).load(lanes)
        return self.shuffle_bytes(table, whole).resized(indices.lanes)

    def widen_half(self, bits: Value) -> Value:
        """Converts the bits of float16 to float32. LLVM's helpers do not link everywhere."""
        bits = bits.to(I32)
        magnitude = bits & 0x7FFF
        rebased = (magnitude << 13) + ((127 - 15) << 23)
        normal = select(magnitude >= 0x7C00, rebased | 0x7F800000, rebased)
        subnormal = (magnitude.to(F32) * 2.0**-24).bitcast(I32)
        return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bitcast(F32)

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        """Looks up indices from 0 to 15 within each 128 bits of the table, as PSHUFB does."""
        raise NotImplementedError

    def translate(self, table: Pointer, codes: Value) -> Value:
        """Looks up the low bits of int32 codes in a table of 2**8 bytes or 2**16 int16."""
        return self.look_up(table, codes & (2**table.element.bits - 1)).to(I32)

    def translate_bytes(self, table: Pointer, codes: Value) -> Value:
        """Looks up a full vector of unsigned bytes in a table of 256."""
        raise NotImplementedError


def _saturated(x: Value, element: Type) -> Value:
    return minimum(maximum(x, element.limits[0]), element.limits[1]).to(element)


def _packed(low: Value, high: Value, element: Type) -> Value:
    """Narrows two vectors into one, each 128 bits of which come from the same 128 of both."""
    group = 128 // low.type.bits
    starts = (s + side for s in range(0, low.lanes, group) for side in (0, low.lanes))
    picks = [start + lane for start in starts for lane in range(group)]
    return _saturated(low, element).shuffle(picks, _saturated(high, element))


def _sum_of_products(sums: Value, inputs: Value, weights: Value) -> Value:
    products = inputs.to(sums.type.scalar) * weights.to(sums.type.scalar)
    depth = products.lanes // sums.lanes
    for first in range(depth):
        sums += products.shuffle(range(first, products.lanes, depth))
    return sums


PORTABLE = Isa("portable")
