"""The time as generated code reads it, by the one precise clock that standard C has."""

from roundel.lang import I32, I64, Builder, Pointer, Value

#: A `struct timespec`: seconds, then nanoseconds, of which Windows writes only 32 bits.
CLOCK_WORDS = 2
_TIME_UTC = 1


def read_clock(f: Builder, words: Pointer) -> Value:
    """Leaves the time in `words`, and returns it in nanoseconds."""
    f.call("timespec_get", I32, words.value, f.constant(I32, _TIME_UTC))
    return words.load() * 10**9 + (words + 1).to(I32).load().to(I64)
