"""Which scheme to use: the one asked for, if it respects the fit's design, or the design's own."""

from typing import NamedTuple

from numpy.typing import ArrayLike

from mest_jax.errors import InputError, listing
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import rates
from mest_jax.resample.scheme import Scheme
from mest_jax.resample.schemes.blocks import Blocks
from mest_jax.resample.schemes.counts import Bayesian, Crossed, Multinomial, Poisson, Stratified
from mest_jax.resample.schemes.parametric import Parametric, Sampler
from mest_jax.resample.schemes.user_weights import Given
from mest_jax.resample.schemes.wild import Wild

_PLAIN = {
    "multinomial": Multinomial,
    "cluster": Multinomial,
    "poisson": Poisson,
    "bayesian": Bayesian,
}
_SMALLER = ("m-out-of-n", "subsampling")
_BLOCKS = ("stationary", "moving-block")
_WILD = ("wild", "rademacher", "webb")
_NAMES = (*_PLAIN, "stratified", *_BLOCKS, *_WILD, *_SMALLER, "parametric")
# A bootstrap's scales add up to 1, or to R / (R - 1), within this.
_SCALE_TOL = 0.1


class Request(NamedTuple):
    """The arguments of `Estimate.bootstrap` that choose a scheme."""

    scheme: str | None = None
    seed: int = 0
    weights: ArrayLike | None = None
    sampler: Sampler | None = None
    block_length: int | None = None
    m: int | None = None
    rate: float | str | None = None


def choose(fitted: Fitted, covariance: Covariance, request: Request) -> Scheme:
    sample, rows, seed = fitted.sample, fitted.rows, request.seed
    if fitted.solution.cause == "scale-free jump":
        raise InputError(
            "Any positive multiple of the estimate fits as well, so replicates have no common "
            "scale. Fix one coefficient, with fixed=, and bootstrap that fit."
        )
    if request.weights is not None:
        others = request.scheme, request.sampler, request.block_length, request.m, request.rate
        if any(value is not None for value in others):
            raise InputError("weights= is a scheme of its own, and takes no other's options.")
        given = Given(rows, request.weights, covariance.is_serial)
        if (own := sample.replicates) and len(own) == len(given.matrix):
            is_bootstrap = 1 - _SCALE_TOL < own.scales.sum() < 1 + _SCALE_TOL + 1 / len(own)
            if not is_bootstrap:
                raise InputError(
                    "By their scale, the fit's replicate weights are not a bootstrap's, so their "
                    "spread is no standard error. The fit's own standard errors come from them."
                )
        return given
    if sample.replicates is not None:
        raise InputError(
            "Resampling the rows would ignore the design that the replicate weights stand for. "
            "The fit's own standard errors are from refits under them. If they are a "
            "bootstrap's, bootstrap(weights=) takes their transpose."
        )
    if sample.is_census:
        raise InputError("fpc says that every unit was observed, so there is nothing to resample.")
    if sample.fewest_units < 2:
        unit = "observation" if sample.clusters is None else "cluster"
        raise InputError(f"With 1 {unit}, every replicate would be the same sample.")
    name = _name(fitted, covariance, request)
    if name in _PLAIN:
        return Crossed(rows, seed, _PLAIN[name]) if sample.more_ways else _PLAIN[name](rows, seed)
    if name == "stratified":
        return Stratified(rows, seed)
    if name in _BLOCKS:
        return Blocks(fitted, seed, request.block_length, name == "stationary")
    if name in _WILD:
        return Wild(fitted, seed, None if name == "wild" else name)
    if name == "parametric":
        return Parametric(fitted, seed, request.sampler)
    population = sample.n_clusters or sample.n_obs
    size = int(request.m or min(round(population ** (2 / 3)), population - 1))
    if size >= population:
        units = "observations" if sample.clusters is None else "clusters"
        raise InputError(f"m must be less than the {population:,} {units}, not {size:,}.")
    return Multinomial(rows, seed, size, replace=name == "m-out-of-n")


def choose_wild(fitted: Fitted, covariance: Covariance, request: Request) -> Wild:
    """`choose`, where no other kind will do."""
    if not isinstance(scheme := choose(fitted, covariance, request), Wild):
        raise InputError(f'scheme must be "wild", "rademacher" or "webb", not {request.scheme!r}.')
    return scheme


def _name(fitted: Fitted, covariance: Covariance, request: Request) -> str:
    sample, solution, is_serial = fitted.sample, fitted.solution, covariance.is_serial
    # A resample that lacks a cluster with a parameter of its own is singular.
    has_cluster_effects = (
        len(sample.ways) == 1 and covariance.rests_on_one_unit(solution.right).any()
    )
    defaults = {
        "parametric": request.sampler is not None,
        "stationary": is_serial or request.block_length is not None,
        "stratified": sample.strata is not None,
        "m-out-of-n": rates.needs_estimating(solution.cause) or request.m is not None,
        "wild": has_cluster_effects and not (solution.on_bound | solution.not_normal).any(),
        "multinomial": True,
    }
    name = request.scheme or next(name for name, holds in defaults.items() if holds)
    if not isinstance(name, str) or (name := name.lower().replace("_", "-")) not in _NAMES:
        raise InputError(f"scheme must be one of {listing(_NAMES, 20)}, not {request.scheme!r}.")
    is_rowwise = name in (*_BLOCKS, "parametric")
    conflicts = {
        'would ignore the time order. Use "stationary" or "moving-block"': (
            is_serial and name not in _BLOCKS
        ),
        'would ignore the strata or fpc. Use "stratified"': (
            sample.strata is not None and name != "stratified"
        ),
        "needs a fit with strata= or fpc=": name == "stratified" and sample.strata is None,
        "needs a fit with cluster=": name == "cluster" and not sample.ways,
        "would ignore the clusters": is_rowwise and bool(sample.ways),
        "would ignore all but one way of clusters": bool(sample.more_ways) and name not in _PLAIN,
        "needs one row for each observation, not freq_weights": (
            is_rowwise and sample.counts is not None
        ),
        'takes neither m nor rate, which belong to "m-out-of-n" and "subsampling"': (
            name not in _SMALLER and (request.m is not None or request.rate is not None)
        ),
        "takes no block_length": name not in _BLOCKS and request.block_length is not None,
        "takes no sampler": name != "parametric" and request.sampler is not None,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise InputError(f'scheme="{name}" {conflict}.')
    return name
