"""Solving replicates of a smooth function: by Newton's method, with its safeguards."""

from dataclasses import replace

import numpy as np

from mest_jax.inference.fitted import Fitted
from mest_jax.resample.drawn import system_of
from mest_jax.resample.outcome import Outcome, Solver
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Stop

_MAX_NEWTON_STEPS = 300


def safeguarded(fitted: Fitted, scheme: Scheme) -> Solver:
    solved = fitted.solution.attempt

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = system_of(solved.system, scheme, numbers)
        start = np.tile(solved.estimate, (len(numbers), 1))
        found = attempt(system, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
        thetas, outcomes = found.estimate, _outcomes(found)
        # Rows that were not drawn can still turn the sums to NaN, and so wall a replicate in.
        walled = ~found.regular & found.watch.met_nan
        if walled.any() and not system.rows.program.careful:
            careful = replace(system, rows=system.rows.carefully())
            again = attempt(careful, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
            thetas[walled], outcomes[walled] = again.estimate[walled], _outcomes(again)[walled]
        return system.full(thetas), outcomes

    return solve


def _outcomes(found: Attempt) -> np.ndarray:
    failure = np.where(found.stop == Stop.FLAT, Outcome.SINGULAR, Outcome.NO_SOLUTION)
    return np.where(found.regular, Outcome.SOLVED, failure)
