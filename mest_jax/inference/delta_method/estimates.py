"""Named estimates with a covariance: the parameters themselves, or a function of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs, proof, ranges
from mest_jax.engine.graphs.graph import Graph, Value
from mest_jax.engine.graphs.intervals import Interval
from mest_jax.engine.tracing import compile_cache
from mest_jax.engine.tracing.program import freeze
from mest_jax.engine.tracing.row_function import explain
from mest_jax.errors import NEEDS_ROWS, InputError, listing
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method import linearity, naming
from mest_jax.inference.fitted import symmetric
from mest_jax.inference.linearised import Lazy, Linearised
from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import flatten_values
from mest_jax.solvers.gap import is_real_change
from mest_jax.solvers.solution import ZERO_CURVATURE
from mest_jax.types import Names, Transform

# A traceable function of one flat vector.
OnVectors: TypeAlias = Callable[[Value], Value]

# What is left of a zero after rounding: of a change along a flat set, as a share of its terms; and
# of a variance, as a share of the scores' and of the meat's.
_CANCELLED, _SCORE_NOISE, _MEAT_NOISE = 1e-6, 1e-12, 1e-14
_USE_M_OUT_OF_N = "The ordinary bootstrap fails too; bootstrap() gives an m-out-of-n interval."
_WHY_NOT_NORMAL = {
    "wall": "the estimate lies where the objective turns infinite, as a sample maximum does, so "
    f"it is not asymptotically normal. {_USE_M_OUT_OF_N}",
    "jump": "the objective jumps, as a count of errors does, so the estimate is not asymptotically "
    f"normal, and is the best point found, not a proven optimum. {_USE_M_OUT_OF_N}",
    "scale-free jump": "the objective jumps, as a count of errors does, so the estimate is not "
    "asymptotically normal, and is the best point found, not a proven optimum. Any positive "
    "multiple of it fits as well: fix one coefficient to get m-out-of-n bootstrap intervals.",
    "kink": "the estimate sits on a kink that the data do not smooth out, as a lasso's zero does, "
    "so it is not asymptotically normal. Other standard errors treat it as known.",
    ZERO_CURVATURE: "the curvature is zero at the solution, as that of a fourth power is at an "
    "exact fit. The estimate is unique, but not asymptotically normal.",
    "ties": "the estimate depends on which side of a step some tied rows count, and would jump if "
    "the step moved at all.",
    "sparse": "too few rows lie near the kinks to estimate the slope of the expected score.",
}


@dataclass(frozen=True)
class Estimand:
    """What is being estimated: a smooth function of the parameters, linearised at the estimate.

    Attributes:
        function: From all parameters to its flat vector. It is left behind with the rows.
        jacobian: Its derivatives at the estimate; None for the parameters themselves.
        at_witness: Its value at another solution of a singular fit.
        misjudged: Entries that were found to be so before `function` was left behind.
        right: Its derivative along each direction of the solution's frame.
        constant: Entries that depend on fixed parameters only.
        label: How it was derived, for the title of its summary.
        range: Finds the values that each entry can take, which only tests need.
        unproved: The operations in `function` whose derivatives may mislead.
    """

    layout: Layout
    estimate: np.ndarray
    right: np.ndarray
    unidentified: np.ndarray
    on_bound: np.ndarray
    not_normal: np.ndarray
    constant: np.ndarray
    cause: str | None
    is_nonsmooth: bool
    at_witness: np.ndarray | None = None
    function: OnVectors | None = None
    jacobian: np.ndarray | None = None
    label: str = ""
    range: Lazy[Interval] | None = None
    unproved: tuple[str, ...] = ()
    misjudged: np.ndarray | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"function": None}

    @property
    def is_derived(self) -> bool:
        return self.jacobian is not None

    def as_function(self, origin: np.ndarray) -> OnVectors:
        """`function`; or in its place, its tangent at the fit's estimate `origin`."""
        if self.function is not None or self.jacobian is None:
            return self.function or (lambda theta: theta)
        slopes = np.nan_to_num(self.jacobian, posinf=0.0, neginf=0.0)
        return lambda theta: self.estimate + slopes @ (theta - origin)

    def can_be(self, values: float | np.ndarray) -> np.ndarray:
        """False for the entries that no parameters within their bounds give these values."""
        if self.range is None:
            return np.ones(len(self.estimate), bool)
        return self.range().holds(values)

    def at(self, thetas: np.ndarray) -> np.ndarray:
        """Its value at each row of `thetas`."""
        return thetas if self.function is None else on_rows(self.function, thetas)

    def slopes(self, thetas: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Its derivatives there, along the columns of `directions`."""
        if self.function is None:
            return directions
        return on_rows(jax.jacfwd(self.function), thetas) @ directions

    def shifted(self, shift: np.ndarray, label: str) -> "Estimand":
        """The parameters themselves, moved by a constant."""
        moved, identity = self.estimate + shift, np.eye(len(shift))
        return replace(
            self, estimate=moved, function=lambda t: t + shift, jacobian=identity, label=label
        )

    def part(self, span: slice | np.ndarray, layout: Layout, label: str = "") -> "Estimand":
        """Some of its entries."""
        size, limits, inner = len(self.estimate), self.range, self.function
        own: dict[str, Value] = {
            key: value[span] for key, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        own.setdefault("jacobian", 1.0 * (np.arange(size)[span, None] == np.arange(size)))
        if inner or not self.is_derived:
            own["function"] = lambda t: (inner(t) if inner else t)[span]
        own["range"] = limits and Lazy(lambda: limits().at(span))
        return replace(self, layout=layout, label=label, **own)

    @property
    def status(self) -> str:
        if self.unidentified.any() or self.cause == ZERO_CURVATURE:
            return "singular"
        if self.on_bound.any():
            return "boundary"
        return "nonsmooth" if self.is_nonsmooth else "regular"

    @property
    def irregular(self) -> np.ndarray:
        """The entries to which normal theory does not apply."""
        return self.unidentified | self.on_bound | self.not_normal

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.unidentified.any():
            notes.append(
                f"Not identified: {self.named(self.unidentified)}. Other values fit equally well, "
                "so these estimates are arbitrary and have no standard error."
            )
        if self.on_bound.any():
            verb = "Depends on a parameter on a bound" if self.is_derived else "On a bound"
            notes.append(
                f"{verb}: {self.named(self.on_bound)}. Neither a standard error nor the "
                "ordinary bootstrap is valid there."
            )
        if self.not_normal.any():
            reason = _WHY_NOT_NORMAL[str(self.cause)]
            notes.append(f"No standard error for {self.named(self.not_normal)}: {reason}")
        return notes

    def named(self, mask: np.ndarray) -> str:
        return listing([self.layout.names[j] for j in np.flatnonzero(mask)])


@dataclass(frozen=True)
class Estimates:
    """`df` is one number or one for each entry. `notes` explain every NaN in `cov`.

    Attributes:
        misjudged: The entries whose derivative does not describe how they change.
    """

    target: Estimand
    cov: np.ndarray
    df: float | np.ndarray
    notes: tuple[str, ...]
    misjudged: np.ndarray

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(np.diag(self.cov))


def on_rows(function: OnVectors, vectors: np.ndarray) -> np.ndarray:
    """A map over rows, padded so that any number of them shares a few programs."""
    compiled = compile_cache.jit(jax.vmap(function))
    padding = (0, 4 ** math.ceil(math.log(max(len(vectors), 64), 4)) - len(vectors))
    return np.asarray(compiled(np.pad(vectors, (padding, (0, 0)))))[: len(vectors)]


def all_parameters(fit: Linearised) -> Estimand:
    """All parameters, the auxiliary ones included."""
    masks = fit.unidentified, fit.on_bound, fit.not_normal, ~fit.free
    witness = fit.flat_set and fit.flat_set.witness
    parts = fit.layout, fit.estimate, fit.right, *masks, fit.cause, fit.is_nonsmooth
    return Estimand(*parts, at_witness=witness, range=fit.range)


def range_through(graph: Graph, inner: Lazy[Interval] | None) -> Lazy[Interval]:
    """That of a traced function of one vector, whose own range may not be known."""
    domain = inner or Lazy(lambda: ranges.unknown(graph.inputs[0]))
    return Lazy(lambda: ranges.range_of(graph, [domain()]))


def parameters_of(fit: Linearised) -> Estimand:
    every, layout = all_parameters(fit), fit.visible_layout
    return every if fit.weighting is None else every.part(slice(layout.size), layout)


def on_vectors(
    g: Transform, layout: Layout, example: np.ndarray, names: Names | None
) -> tuple[OnVectors, Layout]:
    """A function of a pytree as a frozen one of flat vectors, and the layout of its value."""
    layouts = []

    def flat(vector: Value) -> jax.Array:
        tree, values = flatten_values(g(layout.unflatten(vector)))
        layouts.append(Layout(tree, [leaf.shape for leaf in tree.leaves], names))
        return values

    try:
        return freeze(flat, example), layouts[0]
    except (TypeError, IndexError) as error:
        if (advice := explain(error)) is None:
            raise
        raise InputError(advice) from error


def transformed(fit: Linearised, inner: Estimand, g: Transform, names: Names | None) -> Estimand:
    """The estimand `g(inner)`. It is identified if it is constant along any flat set."""
    outer, layout = on_vectors(g, inner.layout, inner.estimate, names)
    graph, before = jaxprs.trace(outer, inner.estimate), inner.as_function(fit.estimate)
    unproved = proof.unproved(graph, graph.inputs)

    @compile_cache.jit
    def derivatives(given: jax.Array, directions: jax.Array | None) -> tuple[jax.Array, ...]:
        # Unlike a product of Jacobians, this keeps a NaN from the entries that do not read it.
        along = jax.vmap(lambda d: jax.jvp(outer, (given,), (d,))[1], 1, 1)
        own = along(jnp.eye(len(given)))
        return outer(given), own if directions is None else along(directions), own

    estimate, slopes, own = map(np.array, derivatives(inner.estimate, inner.jacobian))
    if not np.isfinite(estimate).all():
        raise InputError(f"The function is not finite at the estimate: it gives {estimate}.")
    witness = inner.at_witness
    elsewhere = None if witness is None else np.array(derivatives(witness, inner.jacobian)[0])
    if names is None:
        layout = naming.inherited(layout, inner.layout, own, not unproved)
    target = linearised(fit, layout, estimate, slopes, elsewhere)
    return replace(
        target,
        constant=target.constant & slopes.any(1),
        function=lambda theta: outer(before(theta)),
        label="by the delta method",
        range=range_through(graph, inner.range),
        unproved=tuple(dict.fromkeys((*inner.unproved, *unproved))),
        misjudged=None if inner.misjudged is None else (own != 0) @ inner.misjudged,
    )


def linearised(
    fit: Linearised,
    layout: Layout,
    values: np.ndarray,
    slopes: np.ndarray,
    elsewhere: np.ndarray | None,
) -> Estimand:
    """From a function's values and slopes; and in a singular fit, its values at the witness."""
    right, unidentified = slopes @ fit.right, np.zeros(len(values), bool)
    if fit.flat_set is not None and elsewhere is not None:
        tangents = fit.flat_set.directions * fit.flat_set.moves()
        rounding = _CANCELLED * np.abs(slopes) @ np.abs(tangents)
        unidentified = (np.abs(slopes @ tangents) > rounding).any(1)
        unidentified |= is_real_change(elsewhere - values, values, right, fit.meat)
    on_bound, not_normal = slopes.T[fit.on_bound].any(0), slopes.T[fit.not_normal].any(0)
    masks = unidentified, on_bound, not_normal, ~slopes.T[fit.free].any(0)
    parts = layout, values, right, *masks, fit.cause, fit.is_nonsmooth
    return Estimand(*parts, at_witness=elsewhere, jacobian=slopes)


def untrusted(
    fit: Linearised, target: Estimand, covariance: Covariance, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the regular entries, those whose variance is rounding error, and those of leverage 1."""
    right, regular, noise = target.right, ~target.irregular, fit.rounding**2
    if fit.kind == "equations":
        # Their frame gives every direction that varies at all a like variance.
        noise = noise + _SCORE_NOISE * np.trace(fit.meat)
    floor = _MEAT_NOISE * (np.abs(right) @ np.sqrt(np.abs(fit.meat.diagonal()))) ** 2
    floor += right**2 @ noise
    # In a census, a variance of zero is the true one.
    degenerate = ~(variances > floor) & regular & ~target.constant & (not fit.design.is_census)
    return degenerate, covariance.rests_on_one_unit(right) & regular & ~degenerate


def estimates(fit: Linearised, target: Estimand, covariance: Covariance) -> Estimates:
    """The delta method, with NaN wherever normal theory is known not to hold."""
    right = target.right
    cov, df = symmetric(right @ covariance.meat @ right.T), covariance.df_of(right)
    degenerate, leverage_one = untrusted(fit, target, covariance, np.diag(cov))
    misjudged = np.zeros(len(cov), bool) if target.misjudged is None else target.misjudged
    if target.unproved:
        function, se = target.as_function(fit.estimate), np.sqrt(np.diag(cov))
        found = misjudged | linearity.misjudged(fit, covariance.meat, function, se)
        misjudged = found & ~target.irregular & ~leverage_one
    degenerate &= ~misjudged
    target = replace(target, constant=target.constant & ~misjudged) if misjudged.any() else target
    unknown = target.irregular | degenerate | leverage_one | misjudged
    cov[unknown] = cov[:, unknown] = np.nan

    notes = [*target.notes, *covariance.notes]
    if misjudged.any():
        notes.append(misjudged_note(target, misjudged))
    if target.is_derived and fit.on_bound.any() and (right.any(1) & ~unknown).any():
        notes.append(
            "Standard errors, intervals and tests here treat the parameters on a bound as known."
        )
    if leverage_one.any():
        notes.append(
            f"No standard error for {target.named(leverage_one)}: it rests in part on a single "
            "row or cluster, of leverage 1, whose variance the sample cannot show."
        )
    if covariance.problem is not None:
        notes.append(f"No standard errors: {covariance.problem}")
    if degenerate.any() and covariance.problem is None:
        cause = ", or the function's slope is zero or undefined" * target.is_derived
        notes.append(
            f"No standard error for {target.named(degenerate)}: the sample shows no variation. "
            f"The fit is exact, rests on a single row or cluster, or is at a symmetry{cause}."
        )
    if np.isnan(df).any():
        notes.append(f"No degrees of freedom for {target.named(np.isnan(df))}. {NEEDS_ROWS}")
    return Estimates(target, cov, df, tuple(notes), misjudged)


def misjudged_note(target: Estimand, misjudged: np.ndarray) -> str:
    return (
        f"No standard error for {target.named(misjudged)}: within about one standard error of the "
        f"estimate, the function does not change as its derivative says. It uses "
        f"{listing(target.unproved)}. The percentile interval of bootstrap() needs no derivative."
    )
