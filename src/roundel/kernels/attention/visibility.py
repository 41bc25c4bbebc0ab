"""Tells which range of keys each query sees, so that attention skips the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Value, maximum, minimum, select
from roundel.lang.shuffles import reduce_each

#: Masks hide keys by -inf or the least float. Beside a key whose mask is above `_VISIBLE`, one
#: whose mask is below `_HIDDEN` has a probability of exactly zero.
_HIDDEN, _VISIBLE = -1e37, -1e3


@dataclass(frozen=True)
class KeyLimits:
    """The int32 index of each query's first and last visible key. Each is [*batch, query, 1]."""

    #: A sliding window has both limits, and a causal mask only the last.
    first: View | None = None
    last: View | None = None

    def of_query(
        self, builder: KernelBuilder, position: Sequence[Index], keys: Index
    ) -> tuple[Index, Index]:
        """Returns where the query's visible keys start and end, within 0 to `keys`."""

        def clamped(limit: View, least: int) -> Value:
            loaded = builder.pointer(limit, position).load().to(INDEX)
            return maximum(minimum(loaded, keys + least), least)

        start = clamped(self.first, 0) if self.first else 0
        end = clamped(self.last, -1) + 1 if self.last else keys
        return start, end


@dataclass(frozen=True)
class FindKeyLimits(Kernel):
    """Reads the limits from an additive mask.

    A row with no plainly visible key keeps all its keys, since they then share the weight.
    """

    #: [*batch, query, key]
    mask: View
    first: View
    last: View

    @classmethod
    def of(cls, mask: View) -> "FindKeyLimits":
        shape = (*mask.shape[:-1], 1)
        return cls(mask, View.scratch(DType.INT32, shape), View.scratch(DType.INT32, shape))

    @property
    def rows(self) -> Dim:
        return product(self.mask.shape[:-1])

    def emit(self, builder: KernelBuilder) -> None:
        lanes, keys = builder.isa.lanes, builder.index(builder.size(self.mask.shape[-1]))
        with builder.loop(builder.start, builder.stop) as row:
            position = builder.unravel(row, self.mask.shape[:-1])
            none = builder.constant(I32.of(lanes), -1)
            earliest = builder.variable(keys.to(I32).splat(lanes))
            latest, visible = builder.variable(none), builder.variable(none)
            for start, count in builder.sweep(0, keys, lanes):
                # Spare lanes repeat a single key, which changes no minimum or maximum.
                numbers = builder.constant(I32.of(lanes), tuple(range(lanes)) if count > 1 else 0)
                numbers += builder.index(start).to(I32)
                loaded = builder.pointer(self.mask, [*position, start]).load(count)
                values = loaded if count == lanes else loaded.splat(lanes)
                is_hidden = values < _HIDDEN
                earliest.value = select(is_hidden, earliest.value, minimum(earliest.value, numbers))
                latest.value = select(is_hidden, latest.value, numbers)
                visible.value = select(values > _VISIBLE, numbers, visible.value)
            first = reduce_each([earliest.value], minimum).lane(0)
            last, last_visible = (
                reduce_each([v.value], maximum).lane(0) for v in (latest, visible)
            )
            builder.pointer(self.first, position).store(select(last_visible < 0, 0, first))
            builder.pointer(self.last, position).store(
                select(last_visible < 0, keys.to(I32) - 1, last)
            )
