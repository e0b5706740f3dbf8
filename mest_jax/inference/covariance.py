"""Covariances of the estimate. Each is `right @ meat @ right.T` for its own meat."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.engine import kernels
from mest_jax.errors import InputError, listing
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.model import Kind
from mest_jax.problem.sample import Sample

_INDEPENDENT = ("HC0", "HC1")
_CLUSTERED = ("CR0", "CR1", "CR1S")
_LIKELIHOOD = ("model", "opg")


@dataclass(frozen=True)
class Covariance:
    """A meat in the solution's frame.

    Attributes:
        df: The degrees of freedom of its t quantiles; infinite for normal ones.
        problem: Why it is not available, if `meat` is NaN.
    """

    kind: str
    meat: np.ndarray
    df: float = np.inf
    problem: str | None = None


def read_kind(kind: Any, model: Kind, sample: Sample) -> str:
    """Check that the covariance `kind` suits the model and the sampling."""
    clustered = sample.clusters is not None
    if kind is None:
        return "CR1" if clustered else "HC0"
    known = {name.lower(): name for name in (*_INDEPENDENT, *_CLUSTERED, *_LIKELIHOOD)}
    if not isinstance(kind, str) or kind.lower() not in known:
        raise InputError(f"cov must be one of {listing(known.values(), 20)}, not {kind!r}.")
    kind = known[kind.lower()]
    if kind in _CLUSTERED and not clustered:
        raise InputError(f'cov="{kind}" needs cluster labels. Pass cluster=.')
    if kind not in _CLUSTERED and clustered:
        raise InputError(
            f'cov="{kind}" would ignore the clusters. Use one of {listing(_CLUSTERED)}, '
            "or fit without cluster=."
        )
    if kind in _LIKELIHOOD and model != "loglik":
        raise InputError(
            f'cov="{kind}" holds only for a log-likelihood. If the function is one, wrap it in '
            "mx.loglik; otherwise use the sandwich."
        )
    if kind in _LIKELIHOOD and sample.weights is not None:
        raise InputError(
            f'cov="{kind}" does not hold under sampling weights. Use the sandwich, or pass '
            "counts as freq_weights."
        )
    return kind


def covariance(fitted: Fitted, kind: str) -> Covariance:
    solution, sample = fitted.solution, fitted.sample
    n, rank, groups = sample.n_obs, len(solution.meat), sample.n_clusters

    def unavailable(problem: str) -> Covariance:
        return Covariance(kind, solution.meat * np.nan, problem=problem)

    if kind == "model":
        return Covariance(kind, np.eye(rank) / n)
    if n <= rank:
        return unavailable(
            f"{n} observation{'s' * (n > 1)} cannot show the sampling variation of "
            f"{rank} parameter{'s' * (rank > 1)}."
        )
    if kind == "opg":
        if rank and np.linalg.cond(solution.meat) > 1e12:
            return unavailable("The outer product of the scores is singular.")
        return Covariance(kind, np.linalg.inv(solution.meat) / n**2)
    if groups is None:
        return Covariance(kind, solution.meat * (n / (n - rank) if kind == "HC1" else 1.0))
    if groups == 1:
        return unavailable("1 cluster cannot show the variation between clusters.")
    factor = 1.0 if kind == "CR0" else groups / (groups - 1)
    factor *= (n - 1) / (n - rank) if kind == "CR1S" else 1.0
    totals = unit_totals(fitted, solution.left)
    return Covariance(kind, factor * totals.T @ totals, groups - 1)


def unit_totals(fitted: Fitted, left: np.ndarray) -> np.ndarray:
    """Each cluster's share of `left @ mean psi`; without clusters, one observation's per row."""
    return fitted.rows.unit_sums(kernels.row_projected_scores, fitted.theta, left)
