"""Solving replicates of a smooth function: by Newton's method, with its safeguards."""

import numpy as np

from mest_jax.engine.settings import Route
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.records import Outcome
from mest_jax.resample.scheme import Proposer, Scheme
from mest_jax.solvers import newton
from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.loop import Stop

_MAX_NEWTON_STEPS = 300


def safeguarded(fitted: Fitted, scheme: Scheme) -> Proposer:
    solved = fitted.solution.attempt

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = solved.system.on(scheme.rows_of(numbers, solved.system.rows))
        start = np.tile(solved.estimate, (len(numbers), 1))
        found = newton.solve(system, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
        thetas, outcomes = found.estimate, _outcomes(found)
        # Rows that were not drawn can still turn the sums to NaN, and so wall a replicate in.
        walled = ~found.regular & found.watch.met_nan
        if walled.any() and not system.program.careful:
            careful = system.carefully()
            again = newton.solve(careful, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
            thetas[walled], outcomes[walled] = again.estimate[walled], _outcomes(again)[walled]
        return system.full(thetas), outcomes

    return Proposer(Route.TRUST_REGION, solve)


def _outcomes(found: Attempt) -> np.ndarray:
    failure = np.where(found.stop == Stop.FLAT, Outcome.SINGULAR, Outcome.NO_SOLUTION)
    return np.where(found.regular, Outcome.SOLVED, failure)
