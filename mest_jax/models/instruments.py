"""Two-stage least squares."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from mest_jax.engine.lapack import serial_if_small
from mest_jax.errors import InputError, listing
from mest_jax.models import syntax
from mest_jax.models.inputs import design, sides
from mest_jax.models.plan import Plan, Seen, Stage
from mest_jax.models.regression import Predictor
from mest_jax.models.single import Single
from mest_jax.models.stacking import Stack
from mest_jax.problem.model import equations, moments

_TITLE = "two-stage least squares"
_NEGLIGIBLE = 1e-10
_WEAK_F = 10
_BLOCK_ROWS = 4096


def two_stage_least_squares(
    formula: Any = None, *, instruments: Any = None, stacked: bool = False
) -> Single | Stack:
    """Solve `xhat (y - x @ beta) = 0`, where xhat is the projection of x on the instruments.

    With spare instruments it is GMM with `W = (Z'Z)^-1`, and `j_test()` tests them.

    Args:
        formula: "y ~ x + w | z + w": the regressors, then all instruments, the exogenous
            regressors among them. Otherwise as for `linear`, with `instruments`.
        instruments: Terms or an array, in place of those after `|`.
        stacked: Whether the first stage's coefficients are parameters too, in the stage "first".
            With spare instruments, its standard errors allow for their moments not all being zero,
            as when effects vary, and so differ from the textbook's.
    """
    if isinstance(formula, str) and instruments is None:
        formula, *rest = syntax.split(formula, "|")
        instruments = " | ".join(rest) or None
    if instruments is None:
        raise InputError('Give the instruments, as in "y ~ x + w | z + w", or pass instruments=.')
    inputs = {**sides(formula), "z": design(instruments, "The instruments")}
    if stacked:
        stages = {"first": Stage(inputs, _first), "second": Stage(sides(formula), _second)}
        return Stack(stages, _TITLE, "second")
    return Single(Stage(inputs, _projected))


@dataclass(frozen=True)
class _Projection:
    """The first stage, by least squares.

    Attributes:
        whitening: Turns the instruments into orthonormal ones, leaving out any that are redundant.
        fitted: The coefficients of each regressor on those.
    """

    whitening: np.ndarray
    fitted: np.ndarray
    beta: np.ndarray
    endogenous: np.ndarray
    note: str

    @classmethod
    def of(cls, seen: Seen) -> "_Projection":
        width = seen["z"].shape[1]
        r = _triangular_factor([seen["z"], seen["x"], seen["y"][:, None]], seen.sample.row_weights)
        scales = np.linalg.norm(r, axis=0)
        scales[scales == 0] = 1.0
        z, x, y = np.split(r / scales, [width, -1], axis=1)
        basis, sizes, axes = np.linalg.svd(z, full_matrices=False)
        kept = sizes > _NEGLIGIBLE
        basis, whitening = basis[:, kept], axes[kept].T / sizes[kept] / scales[:width, None]
        fitted = basis.T @ x
        unexplained = np.sum((x - basis @ fitted) ** 2, axis=0)
        endogenous = unexplained > _NEGLIGIBLE**2
        names = [seen.names("x")[j] for j in np.flatnonzero(endogenous)]
        if kept.sum() < x.shape[1]:
            raise InputError(
                f"{kept.sum()} independent instruments cannot identify {x.shape[1]} coefficients. "
                f"The instruments must include the exogenous regressors; {listing(names)} "
                "are not among them."
                if names
                else "Some of the regressors are collinear."
            )
        own = x[:, ~endogenous] @ np.linalg.lstsq(x[:, ~endogenous], x[:, endogenous])[0]
        gain = np.sum((x[:, endogenous] - own) ** 2, axis=0) / unexplained[endogenous] - 1
        f = gain * (seen.sample.n_obs - kept.sum()) / max(kept.sum() - (~endogenous).sum(), 1)
        beta = np.linalg.lstsq(fitted, basis.T @ y)[0][:, 0] * scales[-1] / scales[width:-1]
        return cls(whitening, fitted * scales[width:-1], beta, endogenous, _strength(names, f))


def _triangular_factor(parts: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """R in the weighted QR of the parts side by side, from that of blocks which fit the cache."""

    def of_block(begin: int) -> np.ndarray:
        span = slice(begin, begin + _BLOCK_ROWS)
        block = np.hstack([part[span] for part in parts]) * np.sqrt(weights[span, None])
        return np.asarray(np.linalg.qr(block, mode="r"))

    with serial_if_small(sum(part.shape[1] for part in parts)):
        factors = [*map(of_block, range(0, len(weights), _BLOCK_ROWS))]
        return np.asarray(np.linalg.qr(np.vstack(factors), mode="r"))


def _strength(names: list[str], f: np.ndarray) -> str:
    if not names:
        return "Every regressor is among the instruments, so this is least squares."
    figures = listing([f"{name} {value:.4g}" for name, value in zip(names, f, strict=True)])
    weak = " Below 10 the instruments are weak, and the intervals are not reliable."
    return (
        f"Instrumented, with the first stage's F for independent errors of one variance: {figures}."
        + weak * bool((f < _WEAK_F).any())
    )


def _projected(seen: Seen) -> Plan:
    eta, first = Predictor.of(seen), _Projection.of(seen)

    def psi(beta: Any, row: Any) -> Any:
        return row.z * (row.y - eta(beta, row))

    count, z = first.whitening.shape[1], seen["z"] @ first.whitening
    is_exact = count == len(eta.names)
    model = equations(psi) if is_exact else moments(psi, np.eye(count))
    # With xhat, each equation belongs to a coefficient, so fixing one leaves out the right one.
    columns = {"z": z @ first.fitted if is_exact else z}
    return eta.plan(model, _TITLE, first.beta, columns=columns, notes=lambda *_: [first.note])


def _first(seen: Seen) -> Plan:
    first = _Projection.of(seen)
    chosen = np.flatnonzero(first.endogenous)
    if not len(chosen):
        raise InputError("Every regressor is among the instruments, so there is no first stage.")

    def psi(params: Any, row: Any) -> Any:
        return jnp.outer(row.endogenous - params.reshape(len(chosen), -1) @ row.z, row.z)

    return Plan(
        equations(psi),
        (first.whitening @ first.fitted[:, chosen]).T.ravel(),
        "",
        [f"{seen.names('x')[j]}:{name}" for j in chosen for name in seen.names("z")],
        columns={"endogenous": seen["x"][:, chosen]},
        notes=lambda *_: [first.note],
    )


def _second(seen: Seen) -> Plan:
    eta, first = Predictor.of(seen), _Projection.of(seen.earlier["first"])
    placing = np.eye(len(eta.names))[:, first.endogenous]

    def psi(beta: Any, row: Any) -> Any:
        own = row.earlier.row("first")
        errors = own.endogenous - row.earlier["first"].reshape(placing.shape[1], -1) @ own.z
        return (row.x - placing @ errors) * (row.y - eta(beta, row))

    return eta.plan(equations(psi), "", first.beta)
