"""Implements the integer audio front end: filter bank, square root, logarithm and PCAN."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.arithmetic.fixed_point_functions import bit_length
from roundel.kernels.expression import Formula
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I16, I32, I64, INDEX, U32, U64, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.signal.filter_bank import LN_2, logarithm_corrections


def _normalized(x: Value) -> tuple[Value, Value]:
    """Returns a uint32 shifted until its top bit is set, and its bit length (at least 1)."""
    bits = maximum(bit_length(x), 1)
    return x << (32 - bits), bits


@Formula
def shifted_right(_: Isa, x: Value, bits: Operand) -> Value:
    return x >> bits


@Formula
def shifted_left(_: Isa, x: Value, bits: Operand) -> Value:
    return x << bits


@Formula
def wrapped_magnitude(_: Isa, x: Value) -> Value:
    """The magnitude of an int16, in which that of -32768 counts as 0."""
    return maximum(x, -x) & 0x7FFF


@Formula
def divided(_: Isa, x: Value, divisor: int, as_float: bool) -> Value:
    x = x.to(I32).to(F32) if as_float else x.to(I32)
    if divisor == 1:
        return x
    return x / float(divisor) if as_float else x // divisor


@Formula
def headroom(_: Isa, peak: Value) -> Value:
    """Returns how far int16 values up to `peak` in magnitude can be shifted left."""
    return maximum(16 - _normalized(peak.to(U32) * 2 + 1)[1].to(I32), 0)


def _root_step(rest: Value, root: Value, pair: Value) -> tuple[Value, Value]:
    """Brings down two more bits of the number, and finds one more of its root."""
    rest, trial = (rest << 2) | pair, (root << 2) | 1
    fits = rest >= trial
    return select(fits, rest - trial, rest), select(fits, (root << 1) | 1, root << 1)


@Formula
def square_root(_: Isa, x: Value, bits: Value) -> Value:
    """Finds the root a bit at a time, and rounds it. Only the last two steps need 64 bits."""
    builder = x.builder
    high, low = (x >> 32).to(U32), x.to(U32)
    narrow_rest, narrow_root = (builder.variable(low * 0) for _ in range(2))
    for word, steps in ((builder.variable(high), 16), (builder.variable(low), 14)):
        with builder.loop(0, steps):
            narrow_rest.value, narrow_root.value = _root_step(
                narrow_rest.value, narrow_root.value, word.value >> 30
            )
            word.value <<= 2
    rest, root = narrow_rest.value.to(U64), narrow_root.value.to(U64)
    for shift in (2, 0):
        rest, root = _root_step(rest, root, (x >> shift) & 3)
    nearest = select(rest > root, root + 1, root)
    limited = select(x < 2**32, minimum(nearest, 0xFFFF), minimum(nearest, 2**32 - 1))
    return (limited >> minimum(maximum(bits, 0), 32).to(U64)).to(U32)


@Formula
def weighted_sum(_: Isa, bits: int, *factors: Value) -> Value:
    """The products of pairs of uint32, summed in 64 bits and shifted right."""
    first, *others = (
        a.to(U64) * b.to(U64) for a, b in zip(factors[::2], factors[1::2], strict=True)
    )
    return (sum(others, first) >> bits).to(U32)


@Formula
def logarithm(isa: Isa, x: Value, scale: int) -> Value:
    normal, bits = _normalized(x)
    fraction = ((normal >> 15) & 0xFFFF).to(I32)
    table = x.builder.table(I16, logarithm_corrections().tolist())
    left, right = (isa.look_up(table + side, fraction >> 9).to(I32) for side in (0, 1))
    fraction += left + (((right - left) * (fraction & 511)) >> 16)
    binary = ((bits - 1) << 16) + fraction.to(U32)
    natural = ((binary.to(U64) * LN_2 + 2**15) >> 16).to(U32)
    return ((natural * scale + 2**15) >> 16).to(I32)


@dataclass(frozen=True)
class FilterBank(Kernel):
    """Sums energies into weighted bands. Fails with the number of a band that is out of bounds."""

    x: View
    weights: View
    unweights: View
    #: Where each band starts in x, where in the weights, and its width.
    bands: tuple[View, ...]
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        carried = builder.variable(builder.constant(I64, 0))
        with builder.loop(0, require_static(self.output.shape[0]) + 1) as band:
            frequency, first, width = (
                builder.pointer(view, [band]).load().to(INDEX) for view in self.bands
            )
            outside = (frequency < 0) | (frequency + width > builder.size(self.x.shape[0]))
            outside |= (first < 0) | (first + width > builder.size(self.weights.shape[0]))
            with builder.when(outside & (width > 0)):
                builder.fail(band)
            total = builder.variable(carried.value)
            carried.value = builder.constant(I64, 0)
            with builder.loop(0, width) as step:
                energy = builder.pointer(self.x, [frequency + step]).load().to(I64)
                for sums, view in ((total, self.weights), (carried, self.unweights)):
                    sums.value += energy * builder.pointer(view, [first + step]).load().to(I64)
            with builder.when(builder.index(band) > 0):
                builder.pointer(self.output, [band - 1]).store(total.value.to(U64))


@dataclass(frozen=True)
class Pcan(Kernel):
    """Applies per-channel amplitude normalization: a gain looked up from the noise estimate."""

    x: View
    noise: View
    gains: View
    output: View
    shift: int

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as channel:
            x, noise = (builder.pointer(view, [channel]).load() for view in (self.x, self.noise))
            gain = self._gain(builder, noise).to(I32).to(U32)
            ratio = ((x.to(U64) * gain.to(U64)) >> self.shift).to(U32)
            shrunk = select(ratio < 2 << 12, (ratio * ratio) >> 20, (ratio >> 6) - 64)
            builder.pointer(self.output, [channel]).store(shrunk)

    def _gain(self, builder: KernelBuilder, noise: Value) -> Value:
        normal, bits = _normalized(noise)
        along = ((normal >> 21) & 0x3FF).to(I32)
        # The first three gains are read as parabolas too: `along` is 0 for them.
        entries = builder.pointer(self.gains) + select(noise <= 2, noise, bits * 4 - 6).to(INDEX)
        base, slope, bend = ((entries + number).load().to(I32) for number in range(3))
        rise = (((bend * along) >> 5) + (slope << 5)) * along
        return (base + ((rise + 2**14) >> 15)).to(I16)
