"""A linear model that is learnt one observation at a time."""

from collections.abc import Sequence
from operator import mul

_MEMORY = 0.98  # what is left of an observation's weight after each later one


class LinearFit:
    """Non-negative weights with the least relative error, so that no outlier dominates.

    Where observations cannot tell two features apart (all requests look alike), the one with
    the lower stiffness moves away from its prior. A feature never seen keeps its prior.
    """

    def __init__(self, prior: Sequence[float], stiffness: Sequence[float]) -> None:
        self._prior = prior
        self._stiffness = stiffness
        self._weights = list(prior)
        self._products = [[0.0] * len(prior) for _ in prior]
        self._sums = [0.0] * len(prior)

    def predict(self, features: Sequence[float]) -> float:
        return float(sum(map(mul, self._weights, features)))

    def observe(self, features: Sequence[float], value: float) -> None:
        """Note a positive value. Predictions change at the next `solve`."""
        scaled = [feature / value for feature in features]
        for i, x in enumerate(scaled):
            self._sums[i] = self._sums[i] * _MEMORY + x
            self._products[i] = [
                old * _MEMORY + x * y for old, y in zip(self._products[i], scaled, strict=True)
            ]

    def solve(self) -> None:
        self._weights = list(self._prior)
        free = [i for i, row in enumerate(self._products) if row[i] > 1e-30]
        while free:
            solution = dict(zip(free, _eliminate(self._equations(free)), strict=True))
            lowest = min(free, key=solution.__getitem__)
            if solution[lowest] >= 0:
                for i, weight in solution.items():
                    self._weights[i] = weight
                return
            self._weights[lowest] = 0
            free.remove(lowest)

    def _equations(self, free: list[int]) -> list[list[float]]:
        rows = []
        for i in free:
            pull = self._stiffness[i] * self._products[i][i]
            row = [self._products[i][j] + (pull if i == j else 0) for j in free]
            rows.append([*row, self._sums[i] + pull * self._prior[i]])
        return rows


def _eliminate(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan. The matrix is positive definite, so no pivot is zero."""
    for i in range(len(rows)):
        pivot = rows[i] = [value / rows[i][i] for value in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [value - row[i] * p for value, p in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]
