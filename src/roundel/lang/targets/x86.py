"""Describes x86-64 with AVX2 or AVX-512, each with or without VNNI."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.targets.registry import register_host
from roundel.lang.types import BF16, BOOL, F32, I8, I16, I32, U8, U16, U32, Type
from roundel.lang.values import Operand, Value, select

BFLOAT_FEATURE = "avx512bf16"
_ROUND_AS_USUAL = 4
_ROUND_DOWN = 9
_ROUND_TOWARD_ZERO = 11


@cache
def _intrinsic(llvm: str, c: str, bits: int, operands: int) -> Intrinsic:
    casts = ", ".join(f"(__m{bits}i){{{number}}}" for number in range(operands))
    call = f"_mm{bits if bits > 128 else ''}_{c}({casts})"
    return Intrinsic(f"llvm.x86.{llvm}", call, "immintrin.h")


def _integer_instruction(llvm: str, c: str, element: Type, *arguments: Value) -> Value:
    """Records an instruction that comes in 128, 256 and 512 bits, given its names' suffixes."""
    bits = arguments[0].type.bytes * 8
    intrinsic = _intrinsic(llvm, c, bits, len(arguments))
    return arguments[0].builder.intrinsic(intrinsic, element.of(bits // element.bits), *arguments)


class Avx2(Isa):
    shuffles_bytes = multiplies_byte_pairs = gains_by_strassen = True

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
        return _integer_instruction(name[indices.lanes], "shuffle_epi8", U8, table, indices)

    def extreme(self, a: Value, b: Operand, *, greater: bool) -> Value:
        """Uses MAXPS or MINPS, since LLVM would merge two selects into a slow chain of masks."""
        if not isinstance(b, Value) or a.type.scalar != F32 or not 1 < a.lanes <= self.lanes:
            return super().extreme(a, b, greater=greater)
        a, b = a.broadcast_with(b)
        lanes, name = max(a.lanes, 4), "max" if greater else "min"
        llvm = {4: f"sse.{name}.ps", 8: f"avx.{name}.ps.256", 16: f"avx512.{name}.ps.512"}[lanes]
        call = f"_mm{32 * lanes if lanes > 4 else ''}_{name}_ps({{0}}, {{1}})"
        # The instruction gives its second operand if either is NaN.
        operands = [b.resized(lanes), a.resized(lanes)]
        if lanes == 16:
            operands.append(a.builder.constant(I32, _ROUND_AS_USUAL))
        intrinsic = Intrinsic(f"llvm.x86.{llvm}", call, "immintrin.h")
        result = a.builder.intrinsic(intrinsic, F32.of(lanes), *operands)
        return select(b.not_equal(b), b, result.resized(a.lanes))

    def _pack(self, llvm: str, c: str, element: Type, low: Value, high: Value) -> Value:
        name = f"avx512.{llvm}.512" if low.type.bytes == 64 else f"avx2.{llvm}"
        return _integer_instruction(name, c, element, low, high)

    def narrow_to_int16(self, low: Value, high: Value, *, fits_int16: bool) -> Value:
        return self._pack("packssdw", "packs_epi32", I16, low, high)

    def saturating_add_int16(self, a: Value, b: Value) -> Value:
        bits = 8 * a.type.bytes
        call = f"_mm{bits}_adds_epi16((__m{bits}i){{0}}, (__m{bits}i){{1}})"
        intrinsic = Intrinsic(f"llvm.sadd.sat.v{a.lanes}i16", call, "immintrin.h")
        return a.builder.intrinsic(intrinsic, a.type, *a.broadcast_with(b))

    def narrow_to_bytes(self, low: Value, high: Value, byte: Type) -> Value:
        if byte.is_signed:
            return self._pack("packsswb", "packs_epi16", byte, low, high)
        return self._pack("packuswb", "packus_epi16", byte, low, high)

    def pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[sums.lanes]
        return sums + _integer_instruction(name, "madd_epi16", I32, inputs, weights)

    def small_pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        name = {16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}[sums.lanes]
        return sums + _integer_instruction(name, "maddubs_epi16", I16, inputs, weights)

    def pick(self, table: Pointer, indices: Value) -> Value:
        return self._permuted([table.load(self.lanes)], indices)[0]

    def widen_half(self, bits: Value) -> Value:
        if bits.lanes != self.lanes:
            return super().widen_half(bits)
        call = "_mm256_cvtph_ps((__m128i){0})"
        intrinsic = Intrinsic("llvm.x86.vcvtph2ps.256", call, "immintrin.h")
        return bits.builder.intrinsic(intrinsic, F32.of(self.lanes), bits.to(U16))

    def look_up(self, table: Pointer, indices: Value) -> Value:
        if table.element.bits != 32 or indices.type != I32.of(self.lanes):
            return super().look_up(table, indices)
        builder, wide = indices.builder, self.lanes == 16
        intrinsic = Intrinsic(
            "llvm.x86.avx512.mask.gather.dpi.512" if wide else "llvm.x86.avx2.gather.d.d.256",
            "_mm512_i32gather_epi32((__m512i){2}, {1}, 4)"
            if wide
            else "_mm256_i32gather_epi32((const int *){1}, (__m256i){2}, 4)",
            "immintrin.h",
        )
        all_lanes = builder.constant((BOOL if wide else I32).of(self.lanes), -1)
        zeros, size = builder.constant(indices.type, 0), builder.constant(I32 if wide else I8, 4)
        words = builder.intrinsic(
            intrinsic, indices.type, zeros, table.value, indices, all_lanes, size
        )
        return words.bitcast(table.element)

    def translate(self, table: Pointer, codes: Value) -> Value:
        """Fetches the 32 bits that each entry lies in, and shifts the others out."""
        if codes.lanes < 4:
            return super().translate(table, codes)
        entry = table.element
        whole = codes.shuffle([lane % codes.lanes for lane in range(self.lanes)])
        word = self._word_with(table, whole) << ((~whole * entry.bits) & (32 - entry.bits))
        entries = word.bitcast(I32 if entry.is_signed else U32) >> (32 - entry.bits)
        return entries.bitcast(I32).resized(codes.lanes)

    def _word_with(self, table: Pointer, codes: Value) -> Value:
        if table.element.bits == 16:
            return self.look_up(table.to(I32), (codes & 0xFFFF) >> 1)
        # A table of bytes fills few registers, and permuting them is faster than a gather.
        parts = [(table.to(I32) + first).load(self.lanes) for first in range(0, 64, self.lanes)]
        words = self._permuted(parts, codes >> 2)
        for bit in reversed(range(8)):
            if half := len(words) // 2:
                upper = (codes << (31 - bit)) < 0
                words = [select(upper, words[half + n], words[n]) for n in range(half)]
        return words[0]

    def _permuted(self, parts: Sequence[Value], indices: Value) -> list[Value]:
        """Returns, for each part, the lanes that the low bits of the indices select."""
        return [
            _integer_instruction("avx2.permd", "permutevar8x32_epi32", I32, part, indices)
            for part in parts
        ]


class Avx512(Avx2):
    # The multiplies take half as long, but the sums move as many bytes through the L2 cache.
    gains_by_strassen = False

    translates_packed_bytes = True

    def translate_bytes(self, table: Pointer, codes: Value) -> Value:
        """Permutes the table as pairs of bytes, since permuting single ones takes VBMI."""
        builder, names = codes.builder, ("avx512.vpermi2var.hi.512", "permutex2var_epi16")
        parts = [(table.to(I16) + first).load(32) for first in range(0, 128, 32)]
        pair_starts = builder.constant(codes.type, tuple(lane & 14 for lane in range(64)))
        within_pair, entries = (codes & 1) | pair_starts, []
        for byte in range(2):
            words = codes.bitcast(U16) >> (8 * byte + 1)
            low, high = (
                _integer_instruction(*names, I16, parts[n], words, parts[n + 1]) for n in (0, 2)
            )
            pairs = select((words & 64).equals(0), low, high)
            entries.append(self.shuffle_bytes(pairs.bitcast(U8), within_pair))
        return entries[0].shuffle([lane + lane % 2 * 64 for lane in range(64)], entries[1])

    def pick(self, table: Pointer, indices: Value) -> Value:
        call = "_mm512_permutexvar_epi32((__m512i){1}, (__m512i){0})"
        intrinsic = Intrinsic("llvm.x86.avx512.permvar.si.512", call, "immintrin.h")
        return indices.builder.intrinsic(intrinsic, I32.of(16), table.load(16), indices)

    def widen_half(self, bits: Value) -> Value:
        if bits.lanes != self.lanes:
            return Isa.widen_half(self, bits)
        builder, call = bits.builder, "_mm512_cvtph_ps((__m256i){0})"
        intrinsic = Intrinsic("llvm.x86.avx512.mask.vcvtph2ps.512", call, "immintrin.h")
        rest = (F32.of(16), 0), (I16, -1), (I32, _ROUND_AS_USUAL)
        arguments = bits.to(U16), *(builder.constant(*constant) for constant in rest)
        return builder.intrinsic(intrinsic, F32.of(16), *arguments)

    def _permuted(self, parts: Sequence[Value], indices: Value) -> list[Value]:
        """Selects from two parts at a time."""
        names = "avx512.vpermi2var.d.512", "permutex2var_epi32"
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [_integer_instruction(*names, I32, low, indices, high) for low, high in pairs]

    def bfloat_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if BFLOAT_FEATURE not in self.features:
            return super().bfloat_dot(sums, inputs, weights)
        bits = sums.type.bytes * 8
        operands = (x.bitcast(BF16) for x in (inputs, weights))
        intrinsic = Intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", "", "")
        return sums.builder.intrinsic(intrinsic, sums.type, sums, *operands)

    def scale_by_power_of_two(self, x: Value, exponent: Value) -> Value | None:
        if x.lanes != self.lanes:
            return None
        call = "_mm512_scalef_ps({0}, {1})"
        intrinsic = Intrinsic("llvm.x86.avx512.mask.scalef.ps.512", call, "immintrin.h")
        rest = (x.type, 0), (I16, -1), (I32, _ROUND_AS_USUAL)
        constants = (x.builder.constant(*constant) for constant in rest)
        return x.builder.intrinsic(intrinsic, x.type, x, exponent, *constants)

    def floor_muladd(self, x: Value, factor: Value, addend: Value) -> Value:
        return self._rounded_muladd(x, factor, addend, _ROUND_DOWN)

    def truncating_muladd(self, x: Value, factor: Value, addend: Value) -> Value:
        return self._rounded_muladd(x, factor, addend, _ROUND_TOWARD_ZERO)

    def _rounded_muladd(self, x: Value, factor: Value, addend: Value, rounding: int) -> Value:
        c = "_mm512_fmadd_round_ps({0}, {1}, {2}, {3})"
        intrinsic = Intrinsic("llvm.x86.avx512.vfmadd.ps.512", c, "immintrin.h")
        mode = x.builder.constant(I32, rounding)
        return x.builder.intrinsic(intrinsic, x.type, x, factor, addend, mode)


class Avx2Vnni(Avx2):
    multiplies_byte_pairs = False

    def _by_vnni(self, name: str, sums: Value, inputs: Value, weights: Value) -> Value:
        # LLVM has one name for both encodings, and C has two.
        c = f"{name}_avx_epi32" if "avxvnni" in self.features else f"{name}_epi32"
        llvm = f"avx512.vp{name}.{sums.lanes * 32}"
        return _integer_instruction(llvm, c, I32, sums, inputs, weights)

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return self._by_vnni("dpbusd", sums, inputs, weights)

    def pair_dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return self._by_vnni("dpwssd", sums, inputs, weights)


class Avx512Vnni(Avx512, Avx2Vnni):
    pass


class Avx512Vbmi(Avx512Vnni):
    def translate_bytes(self, table: Pointer, codes: Value) -> Value:
        """Looks up each half of the table by VPERMI2B."""
        names = "avx512.vpermi2var.qi.512", "permutex2var_epi8"
        parts = [(table.to(U8) + first).load(64) for first in range(0, 256, 64)]
        low, high = (
            _integer_instruction(*names, U8, parts[n], codes, parts[n + 1]) for n in (0, 2)
        )
        return select(codes.bitcast(I8) < 0, high, low)


def _requiring(*features: str) -> dict[str, Any]:
    flags = tuple(f"-m{feature}" for feature in features)
    return {
        "triple": "x86_64-linux-gnu",
        "features": features,
        # A CPU with AVX2 that cannot prefetch for writing ignores the instruction.
        "hint_features": ("prfchw",),
        "c_flags": flags,
    }


# Without VNNI the only instruction that multiplies bytes can saturate, so there is no `dot_input`.
AVX2 = register_host(
    Avx2(
        "avx2",
        rank=40,
        lanes=8,
        registers=16,
        dot_temporaries=1,
        has_int16_dot=True,
        pick_bits=3,
        unroll_budget=32,
        **_requiring("avx2", "fma", "f16c"),
    )
)
AVX2_VNNI = register_host(
    Avx2Vnni(
        "avx2-vnni",
        rank=50,
        lanes=8,
        registers=16,
        dot_input=U8,
        has_int16_dot=True,
        pick_bits=3,
        unroll_budget=48,
        **_requiring(*AVX2.features, "avxvnni"),
    )
)
AVX512 = register_host(
    Avx512(
        "avx512",
        rank=60,
        lanes=16,
        registers=32,
        dot_temporaries=2,
        has_int16_dot=True,
        has_masks=True,
        has_fma_round_down=True,
        unroll_budget=48,
        **_requiring(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    )
)
AVX512_VNNI = register_host(
    Avx512Vnni(
        "avx512-vnni",
        rank=70,
        lanes=16,
        registers=32,
        dot_input=U8,
        has_int16_dot=True,
        has_masks=True,
        has_fma_round_down=True,
        unroll_budget=96,
        **_requiring(*AVX512.features, "avx512vnni"),
    )
)
# Of the CPUs with AVX-512 VNNI, only Cascade Lake and Cooper Lake lack VBMI.
AVX512_VBMI = register_host(
    replace(
        Avx512Vbmi(**vars(AVX512_VNNI)),
        name="avx512-vbmi",
        rank=75,
        **_requiring(*AVX512_VNNI.features, "avx512vbmi"),
    )
)
# No other CPU has both of these extensions, which serve only to tell it apart.
AVX512_ZEN5 = register_host(
    replace(
        AVX512_VBMI,
        name="avx512-zen5",
        rank=80,
        has_separate_adders=True,
        **_requiring(*AVX512_VBMI.features, BFLOAT_FEATURE, "avx512vp2intersect"),
    )
)
