"""What a layer's inputs say about the cost of errors in its weights, and rounding that uses it."""

from collections.abc import Callable, Sequence

import numpy as np

from roundel.ir import Array
from roundel.quantization.ptq.gptq import error_feedback

#: Columns that are rounded one by one, before a matrix product passes their errors on.
_PANEL = 32


class Curvature:
    """An error e in a row of weights costs e @ hessian @ e."""

    def __init__(self, blocks: Sequence[Array], own_damping: float, common_damping: float) -> None:
        """`blocks` lie along the hessian's diagonal, and it is zero elsewhere.

        The dampings are shares of each column's own energy, and of the median column's. A share of
        the mean would drown most columns, where a transformer has a few that are enormous.
        """
        energies = np.concatenate([np.diagonal(block) for block in blocks], dtype=np.float64)
        excited = energies[energies > 0]
        #: The unit of `costs`.
        self.level = float(np.median(excited)) if excited.size else 1.0
        #: The cost of a unit of rounding error in each column, once the others make up for it.
        self.costs = np.empty(len(energies), np.float32)
        self._blocks: list[tuple[Array, Array]] = []
        start = 0
        for block in blocks:
            rising = np.argsort(np.diagonal(block), kind="stable")
            hessian = block[np.ix_(rising, rising)] / np.float64(self.level)
            diagonal = np.einsum("ii->i", hessian)
            diagonal += own_damping * diagonal + common_damping
            feedback, self.costs[start + rising] = error_feedback(hessian)
            self._blocks.append((start + rising[::-1], feedback))
            start += len(block)

    def targets(self, columns: Array, nearest: Callable[[int, Array], Array]) -> Array:
        """For weights that are [columns, rows], the values to round in their place.

        Columns are rounded in turn, the most excited first, and those to come make up for the error
        so far. `nearest` rounds the values of one column.
        """
        targets = np.empty_like(columns)
        for order, feedback in self._blocks:
            errors = columns[order]
            for start in range(0, len(order), _PANEL):
                panel = slice(start, start + _PANEL)
                wanted = errors[panel] + feedback[panel, :start] @ errors[:start]
                for turn, column in enumerate(order[panel].tolist(), start):
                    carried = feedback[turn, start:turn] @ errors[start:turn]
                    np.add(wanted[turn - start], carried, out=targets[column])
                    errors[turn] -= nearest(column, targets[column])
        return targets
