"""Solving replicates of a smooth function: by Newton's method, with its safeguards."""

import numpy as np

from mest_jax.inference.fitted import Fitted
from mest_jax.resample.records import Outcome
from mest_jax.resample.scheme import Proposer, Scheme
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import newton

_MAX_NEWTON_STEPS = 300


def safeguarded(fitted: Fitted, scheme: Scheme) -> Proposer:
    solved = fitted.solution.candidate

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = solved.system.on(scheme.rows_of(numbers, solved.system.rows))
        start = np.tile(solved.estimate, (len(numbers), 1))
        found = newton.solve(system, start, _MAX_NEWTON_STEPS, like=solved.factors)
        thetas, outcomes = found.estimate, _outcomes(found)
        # Rows that were not drawn can still turn the sums to NaN, and so wall a replicate in.
        walled = ~found.is_verified & found.flags.met_nan
        if walled.any() and not system.program.forward_mode:
            forward_mode = system.in_forward_mode()
            again = newton.solve(forward_mode, start, _MAX_NEWTON_STEPS, like=solved.factors)
            thetas[walled], outcomes[walled] = again.estimate[walled], _outcomes(again)[walled]
        return system.full(thetas), outcomes

    return Proposer(Route.TRUST_REGION, solve)


def _outcomes(found: Candidate) -> np.ndarray:
    failure = np.where(found.stop == Stop.FLAT, Outcome.SINGULAR, Outcome.NO_SOLUTION)
    return np.where(found.is_verified, Outcome.SOLVED, failure)
