"""Describes WebAssembly's 128-bit SIMD, and relaxed SIMD, which adds a fused multiply-add.

The engine compiles it once more, for the CPU. So the instructions here are those that are cheap on
both x86 and Arm, and tiles fit x86's sixteen vector registers, of which V8 reserves one.
"""

from dataclasses import replace

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.types import I16, I32, I64, U8, Type
from roundel.lang.values import Value

_RELAXED = "relaxed-simd"


def _instruction(name: str, result: Type, *arguments: Value) -> Value:
    """Records an instruction. It has no name in C, since only LLVM compiles for this target."""
    return arguments[0].builder.intrinsic(Intrinsic(f"llvm.{name}", "", ""), result, *arguments)


class Simd128(Isa):
    shuffles_bytes = True

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        return _instruction("wasm.swizzle", U8.of(16), table, indices)

    def pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return sums + _instruction("wasm.dot", I32.of(4), inputs, weights)

    def small_pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if _RELAXED in self.features:
            # Engines differ only where a byte of the second operand is above 127.
            name = "wasm.relaxed.dot.i8x16.i7x16.signed"
            return sums + _instruction(name, I16.of(8), weights, inputs)
        x, w = inputs.bitcast(I16), weights.bitcast(I16)
        return sums + (x & 0xFF) * ((w << 8) >> 8) + (x >> 8) * (w >> 8)

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        """Multiplies by `i64x2.extmul`, which widens the low or the high half of a vector."""
        x, mantissa = x.broadcast_with(mantissa)
        if x.lanes != self.lanes:
            return super().high_multiply(x, mantissa)
        low, high = (
            x.lanes_from(first, 2).to(I64) * mantissa.lanes_from(first, 2).to(I64) + 2**30
            for first in (0, 2)
        )
        return (low << 1).bitcast(I32).shuffle([1, 3, 5, 7], (high << 1).bitcast(I32))

    def narrow_to_int16(self, low: Value, high: Value, *, fits_int16: bool) -> Value:
        return _instruction("wasm.narrow.signed.v8i16.v4i32", I16.of(8), low, high)

    def saturating_add_int16(self, a: Value, b: Value) -> Value:
        return _instruction("sadd.sat.v8i16", a.type, *a.broadcast_with(b))

    def narrow_to_bytes(self, low: Value, high: Value, byte: Type) -> Value:
        sign = "signed" if byte.is_signed else "unsigned"
        return _instruction(f"wasm.narrow.{sign}.v16i8.v8i16", byte.of(16), low, high)

    def store_lanes(self, address: Pointer, vector: Value, first: int, length: int) -> None:
        """Stores a word by `v128.store_lane`, since V8 builds a shuffle's mask at each use."""
        word = {4: I32, 8: I64}.get(length * vector.type.scalar.bytes)
        if word is None or first % length:
            super().store_lanes(address, vector, first, length)
        else:
            address.to(word).store(vector.bitcast(word).lane(first // length))


def is_wasm(isa: Isa) -> bool:
    return isinstance(isa, Simd128)


SIMD128 = Simd128(
    "simd128",
    triple="wasm32-unknown-unknown",
    pointer_bits=32,
    # The JavaScript module puts the stack below this.
    lowest_address=1 << 20,
    features=("simd128",),
    lanes=4,
    registers=15,
    hoists_loads=True,
    dot_temporaries=1,
    has_int16_dot=True,
    has_lane_shifts=False,
    unroll_budget=8,
)
RELAXED_SIMD = replace(SIMD128, name="relaxed-simd", features=("simd128", _RELAXED))
