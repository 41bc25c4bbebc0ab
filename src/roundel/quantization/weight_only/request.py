"""Checks the options of weight-only quantization, and holds them as a request."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral

from roundel.errors import OptionError
from roundel.ir import DType
from roundel.ops.nn.bcq import WORD_BITS
from roundel.options import one_of, real_number
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.scheme import FULL, WEIGHTS_ONLY

BLOCK_TYPES = {"q4_0": DType.GGML_Q4_0, "q8_0": DType.GGML_Q8_0}
BINARY_BITS = {f"bcq{bits}": bits for bits in range(1, 5)}
KINDS = (*BLOCK_TYPES, *BINARY_BITS)
MAX_BITS = 8


@dataclass(frozen=True)
class WeightOnlyRequest:
    to: str
    #: For binary codes: the mean planes per weight, the same for an output head, and the columns in
    #: a group.
    bits: float = 0
    head_bits: float | None = None
    group: int | None = None
    optimize: bool | None = None
    compensate: bool | None = None

    @classmethod
    def of(
        cls,
        to: str | None,
        options: QuantizeOptions,
        others: Mapping[str, object],
        *,
        bits: float | None = None,
        head_bits: float | None = None,
        group: int | None = None,
    ) -> "WeightOnlyRequest | None":
        """Returns the request for a user's options, or None if they ask for another kind.

        `others` are those that only the other kinds have, and are None unless they are given.
        """
        if str(to).lower().replace("-", "") in ("4", "4bit", "int4", "q4"):
            raise OptionError(
                f"there are several types of 4 bits, and {to!r} names none",
                remedy="choose w4, or for a language model q4_0 or bcq4",
            )
        kind = to and one_of("the type to quantize to", to, [*FULL, *WEIGHTS_ONLY, *KINDS])
        for name, value in (("bits", bits), ("head bits", head_bits), ("group", group)):
            if value is not None and kind not in BINARY_BITS:
                raise OptionError(
                    f"the option `{name}` is only for binary codes",
                    remedy=f"quantize to one of {', '.join(BINARY_BITS)}",
                )
        if kind is None or kind not in KINDS:
            return None
        _refuse_others(kind, options, others)
        for name, value in (("bits", bits), ("head bits", head_bits)):
            if value is not None:
                real_number(f"the option `{name}`", value, 1, MAX_BITS)
        if group is not None and not (
            isinstance(group, Integral) and group > 0 and group % WORD_BITS == 0
        ):
            raise OptionError(
                f"the group is {group!r:.40}, but must be a positive multiple of {WORD_BITS}"
            )
        mean = BINARY_BITS.get(kind, 0) if bits is None else float(bits)
        return cls(
            kind, mean, head_bits, group and int(group), options.optimize, options.compensate
        )

    @property
    def is_binary(self) -> bool:
        return self.to in BINARY_BITS

    def block_type(self, *, is_head: bool) -> DType:
        return DType.GGML_Q8_0 if is_head else BLOCK_TYPES[self.to]


def _refuse_others(kind: str, options: QuantizeOptions, others: Mapping[str, object]) -> None:
    defaults = vars(QuantizeOptions())
    unread = vars(replace(options, optimize=None, compensate=None))
    changed = [name for name, value in unread.items() if value != defaults[name]]
    for name in (*changed, *(name for name, value in others.items() if value is not None)):
        shown = "method" if name == "calibration" else name.replace("_", " ")
        raise OptionError(f"the option `{shown}` does not go with {kind}")
