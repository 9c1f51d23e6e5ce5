"""A mixed-integer linear program that minimizes time subject to memory constraints."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class LinearExpression(NamedTuple):
    """The sum of `coefficients[i] * x[columns[i]]`. A column may appear more than once."""

    columns: np.ndarray
    coefficients: np.ndarray

    @staticmethod
    def from_columns(columns: np.ndarray, coefficients: object = 1.0) -> LinearExpression:
        return LinearExpression(
            columns.ravel(), np.broadcast_to(np.asarray(coefficients, float), columns.shape).ravel()
        )

    @staticmethod
    def sum(expressions: Iterable[LinearExpression]) -> LinearExpression:
        columns, coefficients = zip(LinearExpression(np.empty(0, int), np.empty(0)), *expressions)
        return LinearExpression(np.concatenate(columns), np.concatenate(coefficients))

    def scale(self, factor: float) -> LinearExpression:
        return LinearExpression(self.columns, self.coefficients * factor)

    def merge_duplicates(self) -> LinearExpression:
        columns, inverse = np.unique(self.columns, return_inverse=True)
        coefficients = np.bincount(inverse, self.coefficients, len(columns))
        return LinearExpression(columns[coefficients != 0], coefficients[coefficients != 0])

    def evaluate(self, solution: np.ndarray) -> float:
        return float(solution[self.columns] @ self.coefficients)


@dataclass
class IntegerProgram:
    """Variables are in [0, 1]. Peak memory is `sum(resident_bytes) + max(live_bytes)`."""

    is_integer: list[bool] = field(default_factory=list)
    constraints: list[tuple[LinearExpression, float, float]] = field(default_factory=list)
    seconds: list[LinearExpression] = field(default_factory=list)
    resident_bytes: list[LinearExpression] = field(default_factory=list)
    live_bytes: list[LinearExpression] = field(default_factory=list)
    """The live bytes at each peak-liveness point."""

    def add_variables(self, *shape: int, is_integer: bool = False) -> np.ndarray:
        columns = len(self.is_integer) + np.arange(np.prod(shape)).reshape(shape)
        self.is_integer += [is_integer] * columns.size
        return columns

    def add_constraint(
        self, low: float, columns: np.ndarray, subtrahend: LinearExpression, high: float
    ) -> None:
        """Add the constraint `low <= sum(x[columns]) - subtrahend <= high`."""
        self.constraints.append(
            (
                LinearExpression.sum(
                    [LinearExpression.from_columns(columns), subtrahend.scale(-1)]
                ),
                low,
                high,
            )
        )

    def compute_peak_bytes(self, solution: np.ndarray) -> float:
        max_live_bytes = max(
            (expression.evaluate(solution) for expression in self.live_bytes), default=0
        )
        return LinearExpression.sum(self.resident_bytes).evaluate(solution) + max_live_bytes
