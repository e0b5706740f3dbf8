"""A result under the keys that a saved file has for it; docs/saving.md lists them.

The keys belong to the format, and stay as they are when a field here is renamed.
"""

from dataclasses import replace

import numpy as np

from mest_jax.engine.graphs.intervals import Interval
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.hac import HAC
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.covariances.satterthwaite import Forms, Known
from mest_jax.inference.delta_method.estimates import Estimand, Estimates
from mest_jax.inference.linearised import Lazy, Linearised
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import DesignFacts
from mest_jax.resample.distribution import Distribution
from mest_jax.resample.resume import schema as jobs
from mest_jax.resample.resume.schema import by_field, by_key
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import FlatSet, Optimum
from mest_jax.storage import layouts
from mest_jax.storage.container import Entries


def _keys(same: str, **others: str) -> dict[str, str]:
    """From each key to the field that it holds."""
    return {key: key for key in same.split()} | others


_MASKS = "estimate on_bound unidentified not_normal cause is_nonsmooth"
_FIT = _keys(
    f"{_MASKS} kind rank weighting is_gmm_alone lower upper free meat rounding", frame="right"
)
_DESIGN = _keys(
    "description n_rows n_obs n_reported n_drawn n_ways "
    "has_weights has_counts has_strata has_replicates is_census"
)
_FLAT_SET = _keys("directions scale witness")
_TRACE = _keys("estimates objectives gradient_norms")
_TARGET = _keys(f"{_MASKS} constant at_witness jacobian label misjudged", in_frame="right")
_COVARIANCE = _keys("meat problem notes leverage_one")
_ESTIMATOR = _keys("corrected kernel bandwidth")
_HAC = _keys("lag kernel adjust")
_FORMS, _KNOWN = _keys("trace squares n_clusters"), _keys("contrasts df")


def of_estimates(fit: Linearised, covariance: Covariance, estimates: Estimates) -> Entries:
    """The covariance must be without its clusters' shares."""
    target, kind, df = estimates.target, covariance.kind, covariance.satterthwaite
    return {
        "fit": by_key(_FIT, fit)
        | {
            "layout": _of_layout(fit.layout),
            "visible_layout": _of_layout(fit.visible_layout),
            "design": by_key(_DESIGN, fit.design),
            "flat_set": fit.flat_set and by_key(_FLAT_SET, fit.flat_set),
            "objective": np.asarray(fit.objective),
            "optima": [(own.estimate, np.asarray(own.objective), own.starts) for own in fit.optima],
            "route": fit.route,
            # Which rows were left out would tell of the data.
            "uses_all_rows": (kept := fit.kept()) is not None and not len(kept),
            "range": by_key(jobs.RANGE, fit.range()),
            "trace": by_key(_TRACE, fit.trace()),
            "notes": fit.notes(),
        },
        "covariance": by_key(_COVARIANCE, covariance)
        | {
            "kind": by_key(_HAC, kind) if isinstance(kind, HAC) else kind,
            "estimator": by_key(_ESTIMATOR, covariance.estimator),
            "df": np.asarray(covariance.df),
            "satterthwaite": df and by_key(_FORMS if isinstance(df, Forms) else _KNOWN, df),
        },
        "estimates": by_key(_TARGET, target)
        | {
            "layout": _of_layout(target.layout),
            "range": target.range and by_key(jobs.RANGE, target.range()),
            "unproved": target.unproved,
            "cov": estimates.cov,
            "df": np.asarray(estimates.df),
            "notes": estimates.notes,
        },
    }


def read_estimates(entries: Entries) -> tuple[Linearised, Covariance, Estimates]:
    own = entries["estimates"]
    target = Estimand(
        _layout(own["layout"]),
        range=jobs.read_range(own),
        unproved=tuple(own["unproved"]),
        **by_field(_TARGET, own),
    )
    df = own["df"].copy() if own["df"].ndim else own["df"].item()
    estimates = Estimates(
        target, own["cov"].copy(), df, tuple(own["notes"]), own["misjudged"].copy()
    )
    return _fit(entries["fit"]), _covariance(entries["covariance"]), estimates


def of_draws(draws: Distribution) -> Entries:
    """As in a checkpoint, less what identifies the job."""
    header = jobs.header({}, draws.plan, draws.subject, draws.range() if draws.range else None)
    parts = {**draws.other_sizes, draws.plan.size: draws.drawn}
    blocks = [{"size": size, **jobs.columns(part)} for size, part in parts.items()]
    return header | {"blocks": blocks, "warning": draws.plan.warning, "routes": dict(draws.routes)}


def read_draws(entries: Entries) -> Distribution:
    plan = jobs.read_plan(entries)._replace(warning=entries["warning"])
    parts = {size: own[0] for size, own in jobs.read_blocks(entries["blocks"]).items()}
    draws = Distribution.of(plan, jobs.read_subject(entries), parts, None)
    return replace(draws, range=jobs.read_range(entries), routes=entries["routes"])


def _fit(own: Entries) -> Linearised:
    return Linearised(
        layout=_layout(own["layout"]),
        visible_layout=_layout(own["visible_layout"]),
        design=DesignFacts(**by_field(_DESIGN, own["design"])),
        flat_set=own["flat_set"] and FlatSet(**by_field(_FLAT_SET, own["flat_set"])),
        objective=own["objective"].item(),
        optima=tuple(
            Optimum(at.copy(), value.item(), starts) for at, value, starts in own["optima"]
        ),
        route=tuple(own["route"]),
        kept=Lazy.of(np.zeros(0, np.uint8) if own["uses_all_rows"] else None),
        range=Lazy.of(Interval(**by_field(jobs.RANGE, own["range"]))),
        trace=Lazy.of(Trace(**by_field(_TRACE, own["trace"]))),
        notes=Lazy.of(own["notes"]),
        **by_field(_FIT, own),
    )


def _covariance(own: Entries) -> Covariance:
    kind, df = own["kind"], own["satterthwaite"]
    return Covariance(
        kind=kind if isinstance(kind, str) else HAC(**by_field(_HAC, kind)),
        estimator=meat.Estimator(**by_field(_ESTIMATOR, own["estimator"])),
        df=own["df"].item(),
        satterthwaite=df
        and (Forms(**by_field(_FORMS, df)) if "trace" in df else Known(**by_field(_KNOWN, df))),
        **by_field(_COVARIANCE, own),
    )


def _of_layout(layout: Layout) -> Entries:
    return layouts.encode(layout) | {"places": layout.positional}


def _layout(entries: Entries) -> Layout:
    layout = layouts.decode(entries)
    layout.positional = entries["places"]
    return layout
