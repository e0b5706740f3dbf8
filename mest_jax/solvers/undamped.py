"""Full Newton steps on an objective, for as long as the safeguards would have nothing to do.

They take the same path as the trust region with a Cholesky factor for all of their algebra, which
is most of the cost with few rows or many parameters. With many parameters a Hessian costs many
gradients, so BFGS takes the steps between. The last point faces the same test as any other.
"""

from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mest_jax.engine import unframed
from mest_jax.engine.kernels import Local
from mest_jax.solvers import bfgs, newton
from mest_jax.solvers.arrays import lower_inverse
from mest_jax.solvers.attempt import Attempt, attempt, unconfirmed
from mest_jax.solvers.frames import Diagonal
from mest_jax.solvers.gap import TOLERANCE, measure_gap
from mest_jax.solvers.loop import Progress, Stop
from mest_jax.solvers.system import System

_MAX_STEPS = 12
_MAX_GRADIENTS = 100
# Where a Hessian is cheap, it is renewed after this many.
_SPARSE_GRADIENTS = 7
_MANY_PARAMETERS = 64
_ROWS_PER_PARAMETER = 6
# Of a direction's curvature, the share that the others must leave unexplained.
_LEAST_PIVOT = 1e-8
# Past this variance inflation factor, the safeguarded method judges the rank.
_MAX_INFLATION = 1e8


class _Model(NamedTuple):
    """An evaluation, and the frame `right` in which its Hessian is the identity.

    Attributes:
        whiten: W with `W H W'` the identity, for H as it was evaluated; `root` is its inverse.
        variance: Roughly that of a coordinate of the frame.
    """

    local: Local
    whiten: np.ndarray
    root: np.ndarray
    right: np.ndarray
    inverse: np.ndarray
    variance: float


def undamped_attempt(system: System, start: np.ndarray, max_steps: int) -> Attempt | None:
    """A verified solution; or None, as soon as the problem looks anything but convex and tame."""
    if not system.is_objective or max_steps < 2 * _MAX_STEPS:
        return None
    scale = np.where(start == 0, 1.0, np.abs(start))
    theta, frame = start, (np.diag(scale), np.diag(1 / scale))
    promised, highest, is_wide = np.inf, np.inf, len(start) >= _MANY_PARAMETERS
    path: list[Any] = []

    def by_gradients(here: Any, right: np.ndarray, variance: float) -> np.ndarray:
        points = bfgs.descend(system, theta, here, right, 1e-19 * variance)
        path.extend(islice(points, _SPARSE_GRADIENTS if system.is_sparse else _MAX_GRADIENTS))
        return path[-1][0]

    n_rows, n_chosen = system.rows.sample.n_rows, _ROWS_PER_PARAMETER * len(start)
    if is_wide and 3 * n_chosen < n_rows and not system.is_sparse:
        rough = replace(system, rows=system.rows.subsample(n_chosen, system.rows.shape))
        if (model := _evaluate(rough, theta, *frame)) is not None:
            path.append((theta, system.slope(theta)))
            frame = model.right, model.inverse
            theta = by_gradients(path[0][1], model.right, model.variance * n_chosen / n_rows)
    for _ in range(_MAX_STEPS):
        model = _evaluate(system, theta, *frame)
        if model is None or not model.local.value <= highest + 1e-12 * model.local.size:
            return None
        step, frame = model.local.score @ model.right, (model.right, model.inverse)
        length = step @ step
        is_stuck = not length < promised
        path.append((theta, model.local._replace(jacobian=None, meat=None)))
        if length <= (1e-6 if is_stuck else TOLERANCE**2) * model.variance:
            return _verified(system, model, path)
        promised = length
        if is_wide:
            highest = model.local.value
            theta = by_gradients(model.local, model.right, model.variance)
        else:
            theta, highest = theta - model.right @ step, model.local.value - length / 8
        if is_stuck or (system.clip(theta) != theta).any():
            return None
    return None


def _evaluate(
    system: System, theta: np.ndarray, right: np.ndarray, inverse: np.ndarray
) -> _Model | None:
    """None unless the Hessian is clearly positive definite."""
    raw = system.unframed(theta, right, inverse)
    local = raw or system.local(theta, right.T, right)
    try:
        root = np.linalg.cholesky(local.jacobian)
    except np.linalg.LinAlgError:
        return None
    bending = local.jacobian.diagonal()
    if not (root.diagonal() ** 2 > _LEAST_PIVOT * bending).all():
        return None
    whiten = lower_inverse(root)
    right, inverse = (whiten.T, root.T) if raw else (right @ whiten.T, root.T @ inverse)
    variance = local.meat.diagonal() @ (1 / bending) / len(root)
    return _Model(local, whiten, root, right, inverse, variance)


def _verified(system: System, model: _Model, path: list[Any]) -> Attempt | None:
    theta, right = path[-1][0], model.right
    ones, no = np.ones(len(theta)), np.zeros(len(theta), bool)
    meat = model.whiten @ model.local.meat @ model.whiten.T
    score = model.local.score @ right
    diagonal = Diagonal(right.T, right, model.inverse, ones, score, meat, no, no, 0 * ones)
    local = model.local._replace(jacobian=np.eye(len(theta)), meat=meat)
    gap = measure_gap(theta, diagonal)
    rows = [(point, at.value, np.sqrt(at.score @ at.score), Stop.RUNNING) for point, at in path]
    history = Progress(*map(np.array, zip(*rows, strict=True)))
    is_exact = unframed.inflation(model.whiten.T, model.root.T) <= unframed.MAX_CANCELLATION
    is_plain = (
        is_exact
        and gap.distance <= TOLERANCE
        and unframed.inflation(right, model.inverse) <= _MAX_INFLATION
        and (system.bounds is None or (theta != system.bounds).all())
    )
    if is_plain and not unconfirmed(system, theta, diagonal, gap, np.True_).any():
        watch = newton.Watch(len(path), 0, 0.0, 0, 0 * ones, np.False_, np.False_)
        stop = np.int64(Stop.CONVERGED)
        return Attempt(system, theta, local, stop, np.True_, no, diagonal, gap, watch, history)
    known = local if is_exact else None
    found = attempt(system, theta, _MAX_STEPS, like=diagonal, evaluated=known)
    return found.after(lambda: system.trace(history)) if found.regular else None
