"""The reports on a fit, a bootstrap and a diagnosis."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mest_jax.errors import listing, optional
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import Estimand, Estimates
from mest_jax.inference.diagnostics.regularity import Diagnostics
from mest_jax.inference.linearised import Linearised
from mest_jax.report.numbers import interval_labels
from mest_jax.report.summary import Summary, summary
from mest_jax.resample.distribution import Distribution
from mest_jax.resample.records import Subject

if TYPE_CHECKING:
    from pandas import DataFrame

_LARGEST_PLAIN_STATISTIC = 1e5
_SMALLEST_PVALUE = 1e-4
_TITLES = {
    "loss": "M-estimate (minimised loss)",
    "loglik": "Maximum likelihood estimate",
    "equations": "Z-estimate (estimating equations)",
}
_COVARIANCES = {
    "model": "inverse information",
    "opg": "outer product of scores",
    "efficient": "GMM",
    "replicates": "the survey's replicate weights",
}


def title(fit: Linearised, target: Estimand) -> str:
    base = _TITLES[fit.kind] if fit.weighting is None else f"GMM estimate ({fit.weighting})"
    return f"{base}, {target.label}" if target.label else base


def fit_facts(fit: Linearised, target: Estimand, covariance: Covariance) -> dict[str, str]:
    quantiles = "normal" if math.isinf(covariance.df) else f"t({covariance.df:g})"
    if np.ndim(covariance.df_of(target.right[:0])):
        quantiles = "Satterthwaite t"
    described = _COVARIANCES.get(covariance.name, "sandwich")
    _, kernel, bandwidth = covariance.estimator
    if kernel is not None:
        is_lag = bandwidth == int(bandwidth)
        reach = f"lag {bandwidth - 1:g}" if is_lag else f"bandwidth {bandwidth:.4g}"
        described = f"{kernel.capitalize()} kernel, {reach}"
    facts = {
        "Observations": fit.design.description,
        "Covariance": f"{covariance.name} ({described}), {quantiles} quantiles",
        "Status": target.status,
    }
    if fit.kind == "loglik":
        facts["Log-likelihood"] = f"{fit.objective * fit.design.n_obs:.10g}"
    if fit.kind == "loss":
        facts["Mean loss"] = f"{fit.objective:.8g}"
    return facts


def directions_note(directions: Sequence[Mapping[str, float]]) -> str:
    def terms(direction: Mapping[str, float]) -> str:
        if len(direction) == 1:
            return next(iter(direction))
        return f"({listing([f'{name} {value:+.3g}' for name, value in direction.items()])})"

    return f"Flat directions: {listing([terms(direction) for direction in directions], 5)}."


def range_notes(estimates: Estimates) -> list[str]:
    target = estimates.target
    if not (untested := (estimates.se > 0) & ~target.can_be(0.0)).any():
        return []
    return [
        f"No test for {target.named(untested)}, which cannot be 0. To test another value, such as "
        "a ratio of 1, pass it to wald_test."
    ]


def solution_notes(fit: Linearised) -> list[str]:
    notes, optima = [], fit.optima
    if fit.flat_set is not None:
        advice = "Fix or remove a parameter in each, or transform() to what is identified."
        notes.append(f"{directions_note(fit.flat_directions)} {advice}")
    if fit.has_profile_intervals:
        notes.append(
            "The intervals and tests are from the profile, calibrated by this covariance. "
            "Standard errors treat the parameters on a bound as known."
        )
    notes += fit.notes()
    if len(optima) > 1:
        reached = listing([str(optimum.starts) for optimum in optima])
        notes.append(
            f"The starts led to {len(optima)} distinct solutions ({reached} times). The "
            f"{'first' if fit.kind == 'equations' else 'best'} is shown; optima holds them all."
        )
    return notes


def bootstrap_facts(draws: Distribution, method: str) -> dict[str, str]:
    plan, count = draws.plan, len(draws.ok)
    rates = listing([f"{rate:.3g}" for rate in draws.rate], 4)
    asked = f" of the {plan.reps:,} asked for" * (count < plan.reps)
    rest = "; the rest are the best found, not verified" * draws.is_searched
    return {
        "Observations": plan.sample,
        "Scheme": plan.scheme + f", rate {rates}" * draws.is_smaller + f", seed {plan.seed}",
        "Replicates": f"{count:,}{asked}, of which {(~draws.ok).sum():,} failed{rest}",
        "Intervals": method,
    }


def coefficients(
    target: Estimand | Subject,
    columns: Mapping[str, np.ndarray],
    level: float,
    df: float | np.ndarray,
) -> list[list[str]]:
    """A header and one row for each estimate."""
    labels = {
        "statistic": "z" if np.isinf(df).all() else "t",
        "pvalue": "p-value",
        **dict(zip(("lower", "upper"), interval_labels(level), strict=True)),
    }
    table = [["", *(labels.get(key, key) for key in columns)]]
    for j, name in enumerate(target.layout.names):
        cells = [_cell(key, values[j], columns["se"][j]) for key, values in columns.items()]
        if target.constant[j]:
            cells[1:] = ["fixed", *[""] * (len(cells) - 2)]
        table.append([name, *cells])
    return table


def frame(target: Estimand | Subject, columns: Mapping[str, np.ndarray]) -> "DataFrame":
    return optional("pandas", "formula").DataFrame(dict(columns), index=list(target.layout.names))


def diagnosis(figures: Diagnostics) -> Summary:
    def worst(values: np.ndarray, pick: Callable[[np.ndarray], np.intp], text: str) -> str:
        if np.isnan(values).all():
            return "not defined"
        j = pick(values)
        return f"{text.format(values[j])} ({figures.names[j]})"

    eigenvalues = figures.eigenvalues if len(figures.eigenvalues) else [np.nan]
    shares = zip(figures.dominant_rows[:3], figures.dominant_shares, strict=False)
    findings = {
        "M1": [
            "no bounds"
            if not np.isfinite(figures.bound_distance).any()
            else worst(figures.bound_distance, np.nanargmin, "nearest bound {:.3g} SE away")
        ],
        "M2": [
            f"scaled gradient {figures.scaled_gradient:.1e} SE",
            f"{figures.n_optima} solution{'s' * (figures.n_optima > 1)} found",
        ],
        "M3": [f"scaled eigenvalues {eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}"],
        "M4": [
            worst(figures.third_derivative, np.nanargmax, "curvature changes {:.1%} per SE"),
            "share of a variance: " + ", ".join(f"row {i} {share:.0%}" for i, share in shares),
        ],
        "quadratic": [worst(figures.quadratic_departure, np.nanargmax, "off by {:.1%} at 2 SE")],
    }
    labels = ["M1 interior", "M2 unique", "M3 invertible", "M4 smooth, light tails", "Quadratic"]
    table = [["Condition", "Verdict", "Figures"]]
    for label, (key, holds) in zip(labels, figures.conditions.items(), strict=True):
        first, *rest = findings[key]
        table += [[label, "ok" if holds else "doubtful", first], *(["", "", r] for r in rest)]
    notes = [directions_note(figures.flat_directions)] if figures.flat_directions else []
    if not figures.conditions["M4"] or not figures.conditions["quadratic"]:
        notes.append(
            "Wald intervals may be off. Compare them with the bootstrap's, or for a loss or a "
            'likelihood with method="robust-profile".'
        )
    return summary("Regularity conditions", {}, table, notes, numeric=False)


def _cell(column: str, value: float, se: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if column == "statistic":
        return f"{value:.2f}" if abs(value) < _LARGEST_PLAIN_STATISTIC else f"{value:.2e}"
    if column == "pvalue":
        return f"{value:.4f}" if value >= _SMALLEST_PVALUE else f"<{_SMALLEST_PVALUE}"
    # Enough digits to tell the estimate from the ends of its interval.
    extra = math.log10(abs(value) / se) if se > 0 and abs(value) > se else 0
    return f"{value:.{min(max(5, int(extra) + 3), 15)}g}"
