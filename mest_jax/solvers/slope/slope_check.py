"""The check that a solution's bread is the slope of its equations, and what follows if not."""

from dataclasses import replace

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.nonsmooth.kinks import Surface
from mest_jax.errors import EstimationError, listing
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.irregular import messages
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.slope import agreement, measured
from mest_jax.solvers.slope.agreement import AGREES, Disagreement
from mest_jax.solvers.solution import NonsmoothFit, Solution
from mest_jax.solvers.system import System

# A smooth function keeps the textbook's standard errors unless they are off by more than this share
# and 3 / sqrt(n), in a sample large enough for its score to be straight over several of them.
_TOLERATED = 0.1
_FEWEST_OBSERVATIONS = 50


def find(solution: Solution, surfaces: tuple[Surface, ...]) -> Disagreement:
    """Compare, unless nothing is in doubt. The breaks at `surfaces` are allowed for already."""
    found, nonsmooth = solution.candidate, solution.nonsmooth
    rows = found.system.rows if nonsmooth is None else nonsmooth.exact
    switches, point = rows.program.switches, found.system.full(found.theta)
    is_on_a_surface = np.any([surface.sides for surface in surfaces], axis=0).all()
    if len(surfaces) == 1 and is_on_a_surface and not switches.others:
        return AGREES
    if nonsmooth is not None:
        if nonsmooth.convolved is None:
            return AGREES
        if nonsmooth.is_narrow and not is_on_a_surface:
            # Another switch may fold the kink's argument, as abs does in max(abs(r) - eps, 0).
            return AGREES._replace(spike=np.True_)
        found = nonsmooth.convolved()
    # A kink that no row is near, or that all rows share, is no part of the bread.
    u = kinks.arguments(rows, surfaces, point) if surfaces else np.zeros((1, 0))
    is_one_sided = (u > 0).all(0) | (u < 0).all(0)

    def stays(theta: np.ndarray) -> bool:
        there = kinks.arguments(rows, surfaces, found.system.full(theta))
        return bool((there * u > 0)[:, is_one_sided].all())

    is_proved = not rows.program.unproved
    return agreement.compare(found.system, found, is_proved, stays if is_one_sided.any() else None)


def mended(solution: Solution, found: Disagreement) -> Solution:
    """The solution with the measured slope for its bread, if that is called for.

    Raises:
        EstimationError: If the bread is wrong and no slope can be measured.
    """
    if not any(found):
        return solution
    solved, nonsmooth = solution.candidate, solution.nonsmooth
    system = solved.system if nonsmooth is None else solved.system.on(nonsmooth.exact)
    suspects, n_obs = system.rows.program.switches.others, system.rows.sample.n_obs
    if suspects and found.value:
        raise messages.error(solved, _refusal("objective", suspects))
    guess: Candidate = solved if nonsmooth is None else nonsmooth.curved
    curved = measured.measure(system, solution.estimate[system.free], guess)
    if curved is None and suspects and found.slope:
        raise messages.error(solved, _refusal("score", suspects))
    if curved is None:
        # Kinks that interfere leave the smoothed function with breaks of its own.
        is_broken = nonsmooth is not None and (found.slope or found.value)
        return _withheld(solution) if is_broken else solution
    if nonsmooth is None and not (suspects and found.slope):
        tolerated = max(_TOLERATED, 3 / np.sqrt(n_obs))
        if n_obs < _FEWEST_OBSERVATIONS or measured.ratio_of_errors(guess, curved) < 1 + tolerated:
            return solution
    left, right, _ = curved.unit_frame()
    nonsmooth = nonsmooth or NonsmoothFit(system.rows, None, solved.factors, curved)
    return replace(
        solution,
        left=left,
        right=right,
        meat=solved.meat_along(left),
        rounding=curved.unit_rounding(),
        nonsmooth=nonsmooth._replace(curved=curved, bandwidths=np.zeros(0), measured=suspects),
    )


def _withheld(solution: Solution) -> Solution:
    """The same solution, without standard errors: too few rows show the slope."""
    assert solution.nonsmooth is not None
    nonsmooth = solution.nonsmooth._replace(cause="sparse", bandwidths=np.zeros(0))
    return replace(solution, not_normal=solution.system.is_free, nonsmooth=nonsmooth)


def refuse_misderived(system: System, theta: np.ndarray, trace: Trace) -> None:
    """Where there is no solution or no rank, raise if an operation in doubt is what hides it."""
    suspects = system.rows.program.switches.others
    is_open = suspects and np.isfinite(theta).all()
    if is_open and agreement.is_misderived(system, theta[system.free]):
        raise EstimationError(_refusal("function", suspects), theta, trace) from None


def with_suspects(error: Exception, system: System) -> Exception:
    """The same error, naming the operations that the solver could not see through."""
    if suspects := system.rows.program.switches.others:
        hint = "where derivatives can miss a kink or a step."
        error.args = (f"{error} The function uses {listing(suspects)}, {hint}",)
    return error


def _refusal(what: str, suspects: tuple[str, ...]) -> str:
    return (
        f"The {what} does not change as its derivatives say, so the estimate or its standard "
        f"errors would be wrong. The cause is {'one of ' * (len(suspects) > 1)}"
        f"{listing(suspects)}. Write kinks and jumps with abs, maximum, minimum, where or "
        "comparisons, outside of loops, where they can be smoothed. Find an inner root by Newton "
        "steps or lax.custom_root, not by bisection. For an estimate that a later one takes as "
        "given, use mx.stack, not stop_gradient."
    )
