"""Finds how far each row of an additive attention mask lets a query see."""

from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32, maximum, select
from roundel.lang.shuffles import reduce_each

#: Masks hide keys by -inf or the least float. Beside a key whose mask is above `_VISIBLE`, one
#: whose mask is below `_HIDDEN` has a probability of exactly zero.
_HIDDEN, _VISIBLE = -1e37, -1e3


@dataclass(frozen=True)
class LastVisibleKey(Kernel):
    """A row with no plainly visible key keeps all its keys, since they then share the weight."""

    #: [*batch, query, key]
    mask: View
    #: [*batch, query, 1]
    output: View

    @classmethod
    def of(cls, mask: View) -> "LastVisibleKey":
        return cls(mask, View.scratch(DType.INT32, (*mask.shape[:-1], 1)))

    @property
    def rows(self) -> Dim:
        return product(self.mask.shape[:-1])

    def emit(self, builder: KernelBuilder) -> None:
        lanes, keys = builder.isa.lanes, builder.size(self.mask.shape[-1])
        with builder.loop(builder.start, builder.stop) as row:
            position = builder.unravel(row, self.mask.shape[:-1])
            none = builder.constant(I32.of(lanes), -1)
            kept, visible = builder.variable(none), builder.variable(none)
            for first, count in builder.sweep(0, builder.index(keys), lanes):
                # Spare lanes repeat a single key, which changes no maximum.
                numbers = builder.constant(I32.of(lanes), tuple(range(lanes)) if count > 1 else 0)
                numbers += builder.index(first).to(I32)
                loaded = builder.pointer(self.mask, [*position, first]).load(count)
                values = loaded if count == lanes else loaded.splat(lanes)
                kept.value = select(values < _HIDDEN, kept.value, numbers)
                visible.value = select(values > _VISIBLE, numbers, visible.value)
            last, witness = (reduce_each([v.value], maximum).lane(0) for v in (kept, visible))
            limit = select(witness < 0, builder.index(keys).to(I32) - 1, last)
            builder.pointer(self.output, position).store(limit)
