"""Implements SVDF's time filter, which shifts each feature's history and takes a dot product."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Pointer, Value, Variable
from roundel.lang.types import lanes_for


@dataclass(frozen=True)
class SvdfTimeFilter(Kernel):
    """Appends the new features to `memory`, and sums it times the time weights into `sums`."""

    #: [sequence, unit, rank], without the zero point.
    features: View
    #: [sequence, unit, rank, step]
    memory: View
    #: [unit, rank, step]
    weights: View
    #: [sequence, unit]
    sums: View
    zero_point: int

    @property
    def rows(self) -> Dim:
        return self.sums.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        rank, steps = map(require_static, self.weights.shape[1:])
        in_order = builder.strict and self.sums.element.is_float
        lanes = 1 if in_order else min(builder.isa.lanes, lanes_for(steps))
        last = (steps - 1) // lanes * lanes
        with builder.nest(self.sums.shape, ranged=True) as (sequence, unit):
            accumulator = builder.variable(builder.constant(self.sums.element.of(lanes), 0))
            with builder.loop(0, rank) as part:
                memory = builder.pointer(self.memory, [sequence, unit, part])
                weights = builder.pointer(self.weights, [unit, part])
                for step, _ in builder.sweep(0, last, lanes):
                    shifted = (memory + step + 1).load(lanes)
                    self._store_and_accumulate(
                        accumulator, shifted, memory + step, weights + step, lanes
                    )
                count = steps - last
                newest = builder.pointer(self.features, [sequence, unit, part]).load()
                newest = (newest + self.zero_point).to(self.memory.element)
                if lanes > 1:
                    # Loading exactly the vector that was stored avoids a store-forwarding stall.
                    picks = [*range(1, count), lanes, *range(count, lanes)]
                    newest = (memory + last).load(count, lanes).shuffle(picks, newest.splat(lanes))
                self._store_and_accumulate(
                    accumulator, newest, memory + last, weights + last, count
                )
            builder.pointer(self.sums, [sequence, unit]).store(
                ReduceOp.SUM.across_lanes(accumulator.value)
            )

    def _store_and_accumulate(
        self, accumulator: Variable, values: Value, memory: Pointer, weights: Pointer, count: int
    ) -> None:
        """Stores and accumulates a vector. Unused lanes add nothing, as their weights load as 0."""
        memory.store(values, count)
        factors = weights.load(count, values.lanes)
        if not values.type.is_float:
            values, factors = values.to(I32) - self.zero_point, factors.to(I32)
        accumulator.value = values.muladd(factors, accumulator.value)
