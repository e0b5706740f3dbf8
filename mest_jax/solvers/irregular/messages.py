"""Saying why there is no solution."""

from collections.abc import Iterable

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import checks
from mest_jax.errors import EstimationError, listing, rows_named
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import LEAST_SQUARABLE
from mest_jax.solvers.irregular import divergence
from mest_jax.solvers.loop import Stop

_SHORT_STEP = 1e-4
# A parameter collapses if it falls to the first share; gains last if they keep the second.
_COLLAPSE, _LASTING_GAIN = 1e-3, 1e-3
_RUNAWAY_ADVICE = (
    "A fit runs off when a covariate separates the outcomes, a group has no events, or the "
    "objective is unbounded. Remove or merge such terms, add a penalty, or set bounds. "
    "A non-linear model may also need another start, or starts=20."
)


def no_finite_solution(found: Candidate, names: tuple[str, ...], signs: np.ndarray) -> Exception:
    heading = [f"{names[j]} to {'+' if signs[j] > 0 else '-'}inf" for j in np.flatnonzero(signs)]
    cause = f"No finite solution was found: the fit keeps improving as it sends {listing(heading)}."
    return error(found, f"{cause} {_RUNAWAY_ADVICE}")


def unbounded(found: Candidate, names: tuple[str, ...], limits: dict[int, float]) -> Exception:
    heading = [f"{names[j]} approaches {limit:g}" for j, limit in limits.items()]
    return error(
        found,
        f"There is no solution: the objective is unbounded as {listing(heading)}. "
        "A scale does this when it can fit some rows exactly. Bound it away from that value.",
    )


def explain(
    found: Candidate,
    names: tuple[str, ...],
    max_steps: int | None,
    others: Iterable[Candidate] = (),
) -> Exception:
    """The error for the best candidate, which is not a solution.

    If it has leapt to where the function has lost its digits, one of the `others` may show the way.
    `max_steps` is the limit that its run had, if the caller can raise it.
    """
    system, trace = found.system, found.trace
    for witness in () if found.is_cut_short else (found, *others):
        lead = system.full(found.theta) - witness.system.full(witness.theta)
        for test in divergence.TESTS:
            if ((signs := test(witness)) * lead >= 0).all() and divergence.goes_on(witness, signs):
                return no_finite_solution(found, names, signs)

    # Once a parameter nears underflow, the path stalls whether or not the objective would.
    sizes = np.abs(trace.estimates)
    length = np.argmax(np.r_[((sizes > 0) & (sizes < LEAST_SQUARABLE)).any(1)[:-1], True]) + 1
    collapsing = sizes[length - 1] < _COLLAPSE * sizes[length // 2]
    if system.is_objective and collapsing.any() and length > 20:
        earlier, later = -np.diff(trace.objectives[[length // 2, 3 * length // 4, length - 1]])
        # Towards a finite limit the gains die out.
        is_large = earlier + later > _LASTING_GAIN * found.derivatives.size
        if is_large and later > _LASTING_GAIN * earlier:
            return unbounded(found, names, dict.fromkeys(np.flatnonzero(collapsing).tolist(), 0.0))

    def named(mask: np.ndarray) -> str:
        return listing([names[j] for j in system.free[mask]])

    if found.stop == Stop.RUNNING and max_steps is not None:
        cause = f"The solver had not converged after {max_steps:,} steps."
        advice = "Start nearer the solution, or raise max_steps."
    elif len(undefined := _beyond_the_edge(found)):
        cause = (
            "The fit improves up to the edge of the function's domain, beyond which it is NaN or "
            f"infinite in {rows_named(undefined)}."
        )
        advice = (
            "An optimum on that edge has no standard error. Set bounds, or use a form that is "
            "defined everywhere, as a logit is where a log-binomial model is not."
        )
    elif not found.derivatives.jacobian.any():
        cause = f"The function's curvature is zero in {named(np.ones(len(found.theta), bool))}."
        advice = "The start may be on a plateau; start where the fit responds to the parameters."
    elif not system.is_objective:
        size = np.nan_to_num(np.abs(found.derivatives.score) / np.sqrt(found.derivatives.spread))
        unsolved = [str(j) for j in system.equations[size >= 0.1 * size.max()]]
        cause = f"No root was found: equation {listing(unsolved)} (counting from 0) stays unsolved."
        advice = "The equations may have no solution; otherwise try another start, or starts=20."
        if system.bounds is not None:
            touching = (found.theta <= system.bounds[0]) | (found.theta >= system.bounds[1])
            cause += f" {named(touching)} ended on a bound." if touching.any() else ""
    else:
        step = np.abs(found.factors.move(found.gap.step)) * divergence.sensitivity(found)
        cause = (
            f"The solver stopped {found.gap.distance:.2g} standard errors from where the "
            f"derivatives put the optimum, mostly in {named(~(step < 0.3 * step.max()))}."
        )
        advice = (
            "The optimum may lie on the edge of the function's domain (set bounds), the function "
            "may not be smooth there (as a norm is not at 0), or it may lose too many digits "
            "(centre the covariates)."
        )
    return error(found, f"No solution was verified. {cause} {advice}")


def _beyond_the_edge(found: Candidate) -> np.ndarray:
    """The rows in which the function is not finite a very small part of a Newton step ahead."""
    system, step = found.system, found.factors.move(found.gap.step)
    ahead = system.clip(found.theta + _SHORT_STEP * step)
    if not np.isfinite(ahead).all() or np.isfinite(system.merit_at(ahead)):
        return np.zeros(0, int)
    return checks.rows_not_finite(system.rows, kernels.row_outputs, system.full(ahead))


def add_advice(error: EstimationError, advice: str, prefix: str = "") -> None:
    """Put what a ready-made model knows ahead of the general advice."""
    cause, general, rest = str(error).partition(_RUNAWAY_ADVICE)
    parts = prefix + cause, advice, general + rest
    error.args = (" ".join(part.strip() for part in parts if part),)


def error(found: Candidate, message: str) -> EstimationError:
    return EstimationError(message, found.system.full(found.theta), found.trace)
