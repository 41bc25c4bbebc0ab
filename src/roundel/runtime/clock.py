"""Reads the time in generated code, with standard C's `timespec_get`."""

from roundel.lang import I32, I64, Builder, Pointer, Value

#: A `struct timespec`: seconds, then nanoseconds, of which Windows writes only 32 bits.
CLOCK_WORDS = 2
_TIME_UTC = 1


def read_clock(f: Builder, words: Pointer) -> Value:
    """Stores a `struct timespec` at `words`, and returns the time in nanoseconds."""
    f.call("timespec_get", I32, words.value, f.constant(I32, _TIME_UTC))
    return words.load() * 10**9 + (words + 1).to(I32).load().to(I64)
