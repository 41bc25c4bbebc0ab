"""What a layer's inputs say about the cost of errors in its weights, and rounding that uses it."""

from collections.abc import Callable

import numpy as np

from roundel.ir import Array

#: Columns that are rounded one by one, before a matrix product passes their errors on.
_PANEL = 32
#: Shares of each column's own energy, and of the median column's, that count as noise. A share of
#: the mean would drown most columns, where a transformer has a few that are enormous.
_OWN_DAMPING, _COMMON_DAMPING = 0.02, 0.02


class Curvature:
    """An error e in a row of weights costs e @ hessian @ e."""

    def __init__(self, products: Array) -> None:
        """`products` is any multiple of the mean outer product of the inputs."""
        energies = np.diagonal(products).astype(np.float64)
        excited = energies[energies > 0]
        #: What the hessian has been divided by.
        self.level = float(np.median(excited)) if excited.size else 1.0
        damping = np.diag(_OWN_DAMPING * energies / self.level + _COMMON_DAMPING)
        hessian = products / np.float64(self.level) + damping
        self.hessian = hessian.astype(np.float32)
        rising = np.argsort(energies, kind="stable")
        # With hessian = U D U.T for a unit upper triangular U, column k takes up U[j, k] of column
        # j's error, and what is left of it costs D[j]. No inverse is needed.
        lower = np.linalg.cholesky(hessian[np.ix_(rising, rising)])
        roots = np.diagonal(lower)
        self._order = rising[::-1]
        self._feedback = np.ascontiguousarray((lower / roots)[::-1, ::-1].T, np.float32)
        #: The cost of a unit of rounding error in each column, once the others make up for it.
        self.costs = np.square(roots)[np.argsort(rising)].astype(np.float32)

    def round(self, columns: Array, nearest: Callable[[int, Array], Array]) -> Array:
        """Rounds weights that are [columns, rows], the most excited column first.

        Those to come make up for the error so far. Gives the values that were rounded.
        """
        exact, feedback = columns[self._order], self._feedback
        targets, errors = np.empty_like(exact), np.empty_like(exact)
        for start in range(0, len(exact), _PANEL):
            panel = slice(start, start + _PANEL)
            wanted = exact[panel] + feedback[panel, :start] @ errors[:start]
            for turn, column in enumerate(self._order[panel].tolist(), start):
                carried = feedback[turn, start:turn] @ errors[start:turn]
                target = np.add(wanted[turn - start], carried, out=targets[column])
                np.subtract(exact[turn], nearest(column, target), out=errors[turn])
        return targets
