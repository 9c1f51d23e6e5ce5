"""
Solving an integer program with HiGHS.

With a memory limit, branching on every binary variable takes minutes. The linear relaxation is
therefore solved first, and if it is fractional, only a subset of the variables is branched on.
"""

from math import inf
from time import monotonic

import highspy
import numpy as np

from xdsl_shard.autoshard.integer_program import IntegerProgram, LinearExpression

_BRANCH_VARIABLE_COUNT = 160
"""The number of binary variables to branch on, unless more were nonzero in earlier solutions."""
_MAX_BRANCH_NODES = 100
"""Limits the branch-and-bound work independently of the machine's speed."""
_RELATIVE_GAP = 1e-4
_TIE_BREAK_WEIGHT = 1e-5
"""The weight of the secondary objective, which is memory or time."""
_INTEGRALITY_TOLERANCE = 1e-6


class MilpSolver:
    def __init__(self, program: IntegerProgram) -> None:
        self.variable_count = variable_count = len(program.is_integer)
        self.binary_columns = np.flatnonzero(program.is_integer)
        self.was_nonzero = np.zeros(len(self.binary_columns), bool)
        seconds = LinearExpression.sum(program.seconds).merge_duplicates()
        resident = LinearExpression.sum(program.resident_bytes).merge_duplicates()
        self.time_costs = np.zeros(variable_count)
        self.time_costs[seconds.columns] = (
            seconds.coefficients / np.median([*seconds.coefficients] or [1]) * 100
        )
        # Two extra columns hold the resident and peak bytes, scaled for numerical stability.
        self.byte_unit = (
            max(np.max(x.coefficients, initial=1) for x in (resident, *program.live_bytes)) / 100
        )
        memory_columns = np.array([variable_count, variable_count + 1])
        rows = [
            *program.constraints,
            (
                self._build_memory_row(
                    resident, LinearExpression.from_columns(memory_columns[:1], -1)
                ),
                0,
                0,
            ),
        ]
        for live_bytes in program.live_bytes or [LinearExpression.sum([])]:
            rows.append(
                (
                    self._build_memory_row(
                        live_bytes, LinearExpression.from_columns(memory_columns, [1, -1])
                    ),
                    -inf,
                    0,
                )
            )

        self.problem = problem = highspy.HighsLp()
        problem.num_col_, problem.num_row_ = variable_count + 2, len(rows)
        problem.col_cost_ = problem.col_lower_ = np.zeros(variable_count + 2)
        problem.col_upper_ = np.array([*np.ones(variable_count), inf, inf])
        expressions, problem.row_lower_, problem.row_upper_ = map(list, zip(*rows))
        matrix = problem.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = np.cumsum([0, *(len(row.columns) for row in expressions)])
        matrix.index_, matrix.value_ = LinearExpression.sum(expressions)
        self.relaxation = self._create_highs()
        """Reused so that each solve is warm-started from the previous basis."""

    def solve(self, memory_limit: float | None, deadline: float) -> np.ndarray | None:
        """
        Minimize time within `memory_limit`, or minimize memory if it is None.

        Return None if no feasible solution is found before `deadline`.
        """
        if (relaxed := self._run_highs(self.relaxation, memory_limit, deadline)) is None:
            return None
        binary_values = relaxed[self.binary_columns]
        self.was_nonzero |= binary_values > _INTEGRALITY_TOLERANCE
        if np.all(abs(binary_values - binary_values.round()) < _INTEGRALITY_TOLERANCE):
            return relaxed
        reduced_costs = np.array(self.relaxation.getSolution().col_dual)[self.binary_columns]
        ranked = self.binary_columns[np.lexsort((reduced_costs, ~self.was_nonzero))]
        dropped = ranked[max(_BRANCH_VARIABLE_COUNT, self.was_nonzero.sum()) :]
        highs = self._create_highs()
        highs.changeColsBounds(len(dropped), np.sort(dropped), *np.zeros((2, len(dropped))))
        integrality = np.full(len(self.binary_columns), highspy.HighsVarType.kInteger)
        highs.changeColsIntegrality(len(self.binary_columns), self.binary_columns, integrality)
        if (solution := self._run_highs(highs, memory_limit, deadline)) is not None:
            self.was_nonzero |= solution[self.binary_columns] > _INTEGRALITY_TOLERANCE
        return solution

    def _build_memory_row(
        self, nbytes: LinearExpression, totals: LinearExpression
    ) -> LinearExpression:
        return LinearExpression.sum([nbytes.scale(1 / self.byte_unit), totals])

    def _create_highs(self) -> highspy.Highs:
        highs = highspy.Highs()
        options = {
            "output_flag": False,
            "mip_rel_gap": _RELATIVE_GAP,
            "mip_max_nodes": _MAX_BRANCH_NODES,
        }
        for name, value in options.items():
            highs.setOptionValue(name, value)
        highs.passModel(self.problem)
        return highs

    def _run_highs(
        self, highs: highspy.Highs, memory_limit: float | None, deadline: float
    ) -> np.ndarray | None:
        if memory_limit is None:
            costs = np.append(self.time_costs * _TIE_BREAK_WEIGHT, (0, 100))
        else:
            costs = np.append(self.time_costs, (_TIE_BREAK_WEIGHT, 0))
        highs.changeColsCost(len(costs), np.arange(len(costs)), costs)
        highs.changeColBounds(
            self.variable_count + 1,
            0,
            inf if memory_limit is None else memory_limit / self.byte_unit,
        )
        # HiGHS counts the time of all its runs against the limit.
        highs.setOptionValue("time_limit", highs.getRunTime() + max(deadline - monotonic(), 0.0))
        highs.run()
        is_feasible = highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
        return np.array(highs.getSolution().col_value) if is_feasible else None
