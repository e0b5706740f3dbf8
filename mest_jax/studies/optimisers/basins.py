"""Which optimum a solver reaches from each start on a grid."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Unpack

import jax
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.problem.definition import AnyModel, RunOptions
from mest_jax.problem.model import sign_of
from mest_jax.problem.parameters import read_only
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table
from mest_jax.report.summary import Summary, summary
from mest_jax.runtime.scope import float64
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import standard_errors
from mest_jax.solvers.methods import newton
from mest_jax.solvers.methods.first_order import Optimiser, Solver, read_solver
from mest_jax.solvers.methods.newton import Newton
from mest_jax.solvers.strategy.multistart import in_batches
from mest_jax.studies.common import Frozen, FrozenMap, numbers
from mest_jax.studies.optimisers.test_problem import TOLERANCE, Course
from mest_jax.types import Dataset, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# In standard errors: how near a first-order method must come, and when two optima are one.
_NEAR = 1e-3
_SAME_DIGITS = 1e-9  # The same as a share of the estimate, for a standard error of zero.
_POLISHING_STEPS = 8
_SHOWN_PARAMETERS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Basins(Frozen):
    """What `basins` returns.

    Attributes:
        basin: For each start, with an axis for each entry of `grid`: the number of the optimum
            reached, or -1 if none was verified.
        optima: One flat estimate for each, the best first.
        objectives: The function's mean at each; NaN for equations.
    """

    names: tuple[str, ...]
    grid: Mapping[str, np.ndarray]
    basin: np.ndarray
    optima: np.ndarray
    objectives: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """The share of the starts that reached each optimum."""
        counts = np.bincount(self.basin.ravel() + 1, minlength=len(self.optima) + 1)
        return counts[1:] / self.basin.size

    def summary(self) -> Summary:
        facts = {"Starts": f"{self.basin.size:,}, of which {(self.basin < 0).sum():,} reached none"}
        shown = self.names if len(self.names) <= _SHOWN_PARAMETERS else self.grid
        columns = {"share of starts": self.shares, "mean objective": self.objectives}
        columns.update({name: self.optima[:, self.names.index(name)] for name in shown})
        table = columns_table(range(len(self.optima)), columns, "optimum")
        return summary("Basins of attraction", facts, table, [])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        positions = [self.names.index(name) for name in self.grid]
        return study_plots.basin_map(self.grid, self.basin, self.optima[:, positions], ax)


@float64()
def basins(
    model: AnyModel,
    init: PyTree = None,
    data: Dataset = None,
    grid: Mapping[str, ArrayLike] | None = None,
    *,
    solver: Solver | Optimiser | None = None,
    max_steps: int = 500,
    **options: Unpack[RunOptions],
) -> Basins:
    """Run a solver from every point of a grid, in batches, and verify where it ends.

    Args:
        init: A start from which the fit is regular. It supplies the parameters not in `grid`.
        grid: `{name: values}` for one or two parameters.
        solver: As in `fit`. Newton's method runs once, without the further routes of a fit.
        options: Those of `fit`.
    """
    if not isinstance(grid, Mapping) or len(grid) not in (1, 2):
        raise InputError('grid must give values for one or two parameters: {"a": [0, 1, 2]}.')
    course = Course(model, init, data, TOLERANCE, max_steps, {**options})
    solver = read_solver(solver)
    system, names = course.system, course.layout.names
    axes = {course.layout.position(k): numbers(v, "A grid", 2, False) for k, v in grid.items()}
    if len(axes) < len(grid) or not np.isin(list(axes), system.free).all():
        raise InputError("grid must name different parameters that are not fixed.")
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    starts = np.tile(system.full(course.start), (mesh[0].size, 1))
    starts[:, list(axes)] = np.reshape(mesh, (len(axes), -1)).T
    starts = system.clip(starts[:, system.free])

    thetas, reach, values, verified = in_batches(system, starts, partial(_ends, course, solver))

    basin, leaders = np.full(len(starts), -1), list[int]()
    while (waiting := np.flatnonzero(verified & (basin < 0))).size:
        leader = int(waiting[values[waiting].argmin()] if system.is_objective else waiting[0])
        is_same = (np.abs(thetas[waiting] - thetas[leader]) <= reach[leader]).all(1)
        basin[[leader, *waiting[is_same]]] = len(leaders)
        leaders.append(leader)
    sign = sign_of(course.result._fitted.kind) if system.is_objective else np.nan
    named = FrozenMap({names[j]: read_only(values) for j, values in axes.items()})
    optima = system.full(thetas[leaders])
    return Basins(names, named, basin.reshape(mesh[0].shape), optima, sign * values[leaders])


def _ends(course: Course, solver: Solver, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The optimum from each start, what counts as near it, its value, and if it was reached."""
    if isinstance(solver, Newton):
        found = newton.solve(course.system, starts, min(solver.max_steps, course.max_steps))
        return found.estimate, _reach(found), found.derivatives.value, found.is_verified
    method, memory = solver.init(starts[0], course.scale)
    # A method's first memory may hold its start, as that of an averaging optimiser does.
    memories = [memory, *(solver.init(start, course.scale)[1] for start in starts[1:])]
    memory = jax.tree.map(lambda *leaves: np.stack(leaves), *memories)
    ends = deque(course.descend(method, memory, starts, solver.max_steps), maxlen=1)[0].theta[-1]
    found = newton.solve(course.system, ends, _POLISHING_STEPS)
    is_there = (np.abs(found.estimate - ends) <= _reach(found)).all(1)
    return found.estimate, _reach(found), found.derivatives.value, found.is_verified & is_there


def _reach(found: Candidate) -> np.ndarray:
    factors = found.factors
    rights = factors.right * (~factors.pinned / factors.curvature)[:, None]
    se = np.array(list(map(standard_errors, rights, factors.meat)))
    return _NEAR * se + _SAME_DIGITS * np.abs(found.estimate)
