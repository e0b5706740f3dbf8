"""Two-stage least squares."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.inference.covariances import meat
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.inputs import Design, Formula, apart, design, sides
from mest_jax.models.recipes.regression import Predictor
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.stacking import Stack
from mest_jax.models.recipes.starting_values import TINY
from mest_jax.models.stages.plan import Plan, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import equations, projected_moments
from mest_jax.runtime.blas import serial_if_small

_TITLE = "two-stage least squares"
_NEGLIGIBLE = 1e-10
_WEAK_F = 10
_BLOCK_ROWS = 4096


def two_stage_least_squares(
    formula: Formula = None, *, instruments: Design | None = None, stacked: bool = False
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
    second = sides(formula)
    second["x"], z = apart(second["x"], design(instruments, "The instruments"))
    first = Stage({**second, "z": z}, _first if stacked else _projected, reads_clusters=True)
    if stacked:
        return Stack({"first": first, "second": Stage(second, _second)}, _TITLE, "second")
    return Single(first)


@dataclass(frozen=True)
class _Projection:
    """The first stage, by least squares.

    Attributes:
        whitening: Turns the instruments into orthonormal ones, leaving out any that are redundant.
        fitted: The coefficients of each regressor on those.
        errors: A matrix with the cross products of the first stage's residuals.
    """

    whitening: np.ndarray
    fitted: np.ndarray
    errors: np.ndarray
    beta: np.ndarray
    endogenous: np.ndarray

    @classmethod
    def of(cls, seen: StageData) -> "_Projection":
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
        beta = np.linalg.lstsq(fitted, basis.T @ y)[0][:, 0] * scales[-1] / scales[width:-1]
        fitted, errors = (part * scales[width:-1] for part in (fitted, x - basis @ fitted))
        return cls(whitening, fitted, errors, beta, endogenous)

    def note(self, seen: StageData) -> str:
        if not len(chosen := np.flatnonzero(self.endogenous)):
            return "Every regressor is among the instruments, so this is least squares."
        f = [self._strength(seen, int(j)) for j in chosen]
        figures = listing([f"{seen.names('x')[j]} {x:.4g}" for j, x in zip(chosen, f, strict=True)])
        errors = "clustered errors" if seen.sample.ways else "independent errors of one variance"
        if seen.sample.is_complex and not seen.sample.ways:
            errors = "the survey's design"
        weak = f" Below {_WEAK_F} the instruments are weak, and the intervals are not reliable."
        return (
            f"Instrumented, with the first stage's {'conditional ' * (len(f) > 1)}F for {errors}: "
            f"{figures}.{weak * (not min(f) >= _WEAK_F)}"
        )

    def _strength(self, seen: StageData, j: int) -> float:
        """The F of what the instruments say about regressor j, beyond the other regressors.

        This is Sanderson and Windmeijer's conditional F: two regressors may each be predicted
        well, but alike. With clusters or a survey design it is Montiel Olea and Pflueger's
        effective F: the explained sum of squares over its expectation without any signal.
        """
        sample, others = seen.sample, np.arange(self.fitted.shape[1]) != j
        sizes = np.maximum(np.linalg.norm(self.fitted[:, others], axis=0), TINY)
        spanning, mix = self.fitted[:, others] / sizes, np.ones(len(others))
        mix[others] = -np.linalg.lstsq(spanning, self.fitted[:, j])[0] / sizes
        signal, spare = self.fitted @ mix, np.linalg.svd(spanning)[0][:, others.sum() :]
        if not sample.ways and not sample.is_complex:
            variance = np.sum((self.errors @ mix) ** 2) / max(sample.n_obs - len(signal), 1)
            return float(signal @ signal / (spare.shape[1] * variance))
        residuals = seen["x"] @ mix - seen["z"] @ (self.whitening @ signal)
        scores = (self.whitening @ spare).T @ seen["z"].T * residuals
        # Of several ways, the noisiest.
        designs = [replace(sample, clusters=way, more_ways=()) for way in sample.ways] or [sample]
        noise = max(np.trace(meat.variance(scores, own, meat.Estimator())[0]) for own in designs)
        return float(signal @ signal / noise) if noise else np.inf


def _triangular_factor(parts: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """R in the weighted QR of the parts side by side, from that of blocks which fit the cache."""

    def of_block(begin: int) -> np.ndarray:
        span = slice(begin, begin + _BLOCK_ROWS)
        block = np.hstack([part[span] for part in parts]) * np.sqrt(weights[span, None])
        return np.asarray(np.linalg.qr(block, mode="r"))

    with serial_if_small(sum(part.shape[1] for part in parts)):
        factors = [*map(of_block, range(0, len(weights), _BLOCK_ROWS))]
        return np.asarray(np.linalg.qr(np.vstack(factors), mode="r"))


def _projected(seen: StageData) -> Plan:
    eta, first = Predictor.of(seen), _Projection.of(seen)

    def psi(beta: jax.Array, row: ModelRow) -> jax.Array:
        return row.z * (row.y - eta(beta, row))

    count, z = first.whitening.shape[1], seen["z"] @ first.whitening
    is_exact = count == len(eta.names)
    model = equations(psi) if is_exact else projected_moments(psi, count)
    # With xhat, each equation belongs to a coefficient, so fixing one leaves out the right one.
    columns = {"z": z @ first.fitted if is_exact else z}
    return eta.plan(model, _TITLE, first.beta, columns=columns).with_note(first.note(seen))


def _first(seen: StageData) -> Plan:
    first = _Projection.of(seen)
    chosen = np.flatnonzero(first.endogenous)
    if not len(chosen):
        raise InputError("Every regressor is among the instruments, so there is no first stage.")

    def psi(params: jax.Array, row: ModelRow) -> jax.Array:
        return jnp.outer(row.endogenous - params.reshape(len(chosen), -1) @ row.z, row.z)

    return Plan(
        equations(psi),
        (first.whitening @ first.fitted[:, chosen]).T.ravel(),
        "",
        [f"{seen.names('x')[j]}:{name}" for j in chosen for name in seen.names("z")],
        columns={"endogenous": seen["x"][:, chosen]},
    ).with_note(first.note(seen))


def _second(seen: StageData) -> Plan:
    eta, first = Predictor.of(seen), _Projection.of(seen.earlier["first"])
    placing = np.eye(len(eta.names))[:, first.endogenous]

    def psi(beta: jax.Array, row: ModelRow) -> jax.Array:
        own = row.earlier.row("first")
        errors = own.endogenous - row.earlier["first"].reshape(placing.shape[1], -1) @ own.z
        return (row.x - placing @ errors) * (row.y - eta(beta, row))

    return eta.plan(equations(psi), "", first.beta)
