"""Named estimates with a covariance: the parameters themselves, or a function of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs, proof, ranges, reuse
from mest_jax.engine.graph import Graph
from mest_jax.engine.intervals import Interval, joined
from mest_jax.engine.program import freeze
from mest_jax.engine.row_function import explain
from mest_jax.engine.runtime import float64
from mest_jax.errors import InputError, listing
from mest_jax.inference import linearity, naming
from mest_jax.inference.covariance import Covariance
from mest_jax.inference.fitted import Fitted, symmetric
from mest_jax.problem.parameters import Layout
from mest_jax.problem.tree import flatten_values
from mest_jax.solvers.solution import ZERO_CURVATURE, Roughness, is_real_change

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
class Target:
    """What is being estimated: a smooth function of the parameters, linearised at the estimate.

    Attributes:
        function: From all parameters to the flat target; None for the parameters themselves.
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
    roughness: Roughness | None
    function: Callable[[Any], Any] | None = None
    label: str = ""
    range: Callable[[], Interval] | None = None
    unproved: tuple[str, ...] = ()

    def can_be(self, values: Any) -> np.ndarray:
        """False for the entries that no parameters within their bounds give these values."""
        if self.range is None:
            return np.ones(len(self.estimate), bool)
        return self.range().holds(values)

    def at(self, thetas: np.ndarray) -> np.ndarray:
        """The target at each row of `thetas`."""
        return thetas if self.function is None else on_rows(self.function, thetas)

    def slopes(self, thetas: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Its derivatives there, along the columns of `directions`."""
        if self.function is None:
            return directions
        return on_rows(jax.jacfwd(self.function), thetas) @ directions

    def shifted(self, shift: np.ndarray, label: str) -> "Target":
        """The parameters themselves, moved by a constant."""
        return replace(
            self, estimate=self.estimate + shift, function=lambda t: t + shift, label=label
        )

    def part(self, span: slice, layout: Layout, label: str = "") -> "Target":
        """Some of the parameters themselves."""
        arrays = self.estimate, self.right, self.unidentified, self.on_bound, self.not_normal
        estimate, right, unidentified, on_bound, not_normal = (a[span] for a in arrays)
        masks = unidentified, on_bound, not_normal, self.constant[span]
        own = None if (whole := self.range) is None else lambda: whole().at(span)
        return Target(
            layout, estimate, right, *masks, self.roughness, lambda t: t[span], label, own
        )

    @property
    def status(self) -> str:
        is_uncurved = self.roughness is not None and self.roughness.cause == ZERO_CURVATURE
        if self.unidentified.any() or is_uncurved:
            return "singular"
        if self.on_bound.any():
            return "boundary"
        return "regular" if self.roughness is None else "nonsmooth"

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
            verb = "On a bound" if self.function is None else "Depends on a parameter on a bound"
            notes.append(
                f"{verb}: {self.named(self.on_bound)}. Neither a standard error nor the "
                "ordinary bootstrap is valid there."
            )
        if self.roughness is not None and self.not_normal.any():
            reason = _WHY_NOT_NORMAL[str(self.roughness.cause)]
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

    target: Target
    cov: np.ndarray
    df: Any
    notes: tuple[str, ...]
    misjudged: np.ndarray

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(np.diag(self.cov))


def on_rows(function: Callable[[Any], Any], vectors: np.ndarray) -> np.ndarray:
    """A map over rows, padded so that any number of them shares a few programs."""
    compiled = reuse.jit(jax.vmap(function))
    padding = (0, 4 ** math.ceil(math.log(max(len(vectors), 64), 4)) - len(vectors))
    return np.asarray(compiled(np.pad(vectors, (padding, (0, 0)))))[: len(vectors)]


def whole_of(fitted: Fitted) -> Target:
    """All parameters, the auxiliary ones included."""
    solution, parameters = fitted.solution, fitted.parameters
    masks = solution.unidentified, solution.on_bound, solution.not_normal, ~parameters.free
    parts = parameters.layout, solution.estimate, solution.right
    return Target(*parts, *masks, solution.roughness, range=_lazily(_range_of_parameters, fitted))


def _lazily(find: Callable[..., Interval], *arguments: Any) -> Callable[[], Interval]:
    return cache(float64()(partial(find, *arguments)))


def _range_of_parameters(fitted: Fitted) -> Interval:
    """Their bounds. A mean over rows lies in the range of what is averaged, whatever the data."""
    bounds = Interval.between(fitted.parameters.lower, fitted.parameters.upper)
    if (values := fitted.averaged) is None:
        return bounds
    consts = fitted.rows_as_written.consts
    inputs = [*consts[len(consts) - values.n_consts :], bounds.at(slice(values.size))]
    means = ranges.range_of(values.graph, [*inputs, *map(ranges.unknown, values.row_shapes)])
    means = means._replace(skips_zero=np.zeros(values.outputs, bool))
    return joined(bounds.at(slice(-values.outputs)), means)


def range_through(graph: Graph, inner: Callable[[], Interval] | None) -> Callable[[], Interval]:
    """That of a traced function of one vector, whose own range may not be known."""

    def find() -> Interval:
        domain = ranges.unknown(graph.inputs[0]) if inner is None else inner()
        return ranges.range_of(graph, [domain])

    return _lazily(find)


def parameters_of(fitted: Fitted) -> Target:
    whole, layout = whole_of(fitted), fitted.visible_layout
    return whole if fitted.moments is None else whole.part(slice(layout.size), layout)


def on_vectors(
    g: Callable[[Any], Any], layout: Layout, example: np.ndarray, names: Any
) -> tuple[Callable[[Any], jax.Array], Layout]:
    """A function of a pytree as a frozen one of flat vectors, and the layout of its value."""
    layouts = []

    def flat(vector: Any) -> jax.Array:
        tree, values = flatten_values(g(layout.unflatten(vector)))
        layouts.append(Layout(tree, [leaf.shape for leaf in tree.leaves], names))
        return values

    try:
        return freeze(flat, example), layouts[0]
    except (TypeError, IndexError) as error:
        if (advice := explain(error)) is None:
            raise
        raise InputError(advice) from error


def transformed(fitted: Fitted, inner: Target, g: Callable[[Any], Any], names: Any) -> Target:
    """The target `g(inner)`. It is identified if it is constant along the ridge, if any."""
    solution = fitted.solution
    outer, layout = on_vectors(g, inner.layout, inner.estimate, names)
    graph = jaxprs.trace(outer, inner.estimate)
    unproved = proof.unproved(graph, graph.inputs)

    def function(theta: Any) -> jax.Array:
        return outer(theta if inner.function is None else inner.function(theta))

    def derivatives(given: Any, theta: Any) -> Any:
        slopes = _jacobian(function, theta)
        own = slopes if inner.function is None else _jacobian(outer, given)
        return function(theta), slopes, own

    evaluate = partial(reuse.jit(derivatives), inner.estimate)
    estimate, slopes, own = map(np.array, evaluate(solution.estimate))
    if not np.isfinite(estimate).all():
        raise InputError(f"The function is not finite at the estimate: it gives {estimate}.")
    elsewhere = None if solution.ridge is None else np.asarray(evaluate(solution.ridge.witness)[0])
    if names is None:
        layout = naming.inherited(layout, inner.layout, own, not unproved)
    target = linearised(fitted, layout, estimate, slopes, elsewhere)
    return replace(
        target,
        constant=target.constant & slopes.any(1),
        function=function,
        label="by the delta method",
        range=range_through(graph, inner.range),
        unproved=tuple(dict.fromkeys((*inner.unproved, *unproved))),
    )


def _jacobian(function: Callable[[Any], Any], at: jax.Array) -> jax.Array:
    """`jax.jacfwd` for one vector, which is quicker to trace."""
    return jax.vmap(lambda d: jax.jvp(function, (at,), (d,))[1], out_axes=1)(jnp.eye(len(at)))


def linearised(
    fitted: Fitted, layout: Layout, values: np.ndarray, slopes: np.ndarray, elsewhere: Any
) -> Target:
    """From a function's values and slopes; and in a singular fit, its values at the witness."""
    solution = fitted.solution
    right, unidentified = slopes @ solution.right, np.zeros(len(values), bool)
    if (ridge := solution.ridge) is not None:
        tangents = ridge.directions * ridge.moves()
        unidentified = (np.abs(slopes @ tangents) > 1e-6 * np.abs(slopes) @ np.abs(tangents)).any(1)
        unidentified |= is_real_change(elsewhere - values, values, right, solution.meat)
    kinds = solution.on_bound, solution.not_normal, fitted.parameters.free
    on_bound, not_normal, varies = (slopes.T[mask].any(0) for mask in kinds)
    masks = unidentified, on_bound, not_normal, ~varies
    return Target(layout, values, right, *masks, solution.roughness)


def untrusted(
    fitted: Fitted, target: Target, covariance: Covariance, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the regular entries, those whose variance is rounding error, and those of leverage 1."""
    right, solution, regular = target.right, fitted.solution, ~target.irregular
    # What is left of a variance of zero after rounding, in the meat or in the scores.
    noise = solution.rounding**2
    if fitted.kind == "equations":
        # Their frame gives every direction that varies at all a like variance.
        noise = noise + 1e-12 * np.trace(solution.meat)
    floor = 1e-14 * (np.abs(right) @ np.sqrt(np.abs(solution.meat.diagonal()))) ** 2
    floor += right**2 @ noise
    # In a census, a variance of zero is the true one.
    degenerate = ~(variances > floor) & regular & ~target.constant & (not fitted.sample.is_census)
    return degenerate, covariance.is_blind_to(right) & regular & ~degenerate


def estimates(fitted: Fitted, target: Target, covariance: Covariance) -> Estimates:
    """The delta method, with NaN wherever normal theory is known not to hold."""
    right = target.right
    cov = symmetric(right @ covariance.meat @ right.T)
    degenerate, blind = untrusted(fitted, target, covariance, np.diag(cov))
    misjudged = np.zeros(len(cov), bool)
    if target.function is not None and target.unproved:
        found = linearity.misjudged(fitted, covariance.meat, target.function, np.sqrt(np.diag(cov)))
        misjudged = found & ~target.irregular & ~blind
    degenerate &= ~misjudged
    target = replace(target, constant=target.constant & ~misjudged) if misjudged.any() else target
    unknown = target.irregular | degenerate | blind | misjudged
    cov[unknown] = cov[:, unknown] = np.nan

    notes = [*target.notes, *covariance.notes]
    if misjudged.any():
        notes.append(misjudged_note(target, misjudged))
    is_moved = (right != 0).any(1) & ~unknown
    if target.function is not None and fitted.solution.on_bound.any() and is_moved.any():
        notes.append(
            "Standard errors, intervals and tests here treat the parameters on a bound as known."
        )
    if blind.any():
        notes.append(
            f"No standard error for {target.named(blind)}: it rests in part on a single row or "
            "cluster, of leverage 1, whose variance the sample cannot show."
        )
    if covariance.problem is not None:
        notes.append(f"No standard errors: {covariance.problem}")
    if degenerate.any() and covariance.problem is None:
        cause = "" if target.function is None else ", or the function's slope is zero or undefined"
        notes.append(
            f"No standard error for {target.named(degenerate)}: the sample shows no variation. "
            f"The fit is exact, rests on a single row or cluster, or is at a symmetry{cause}."
        )
    return Estimates(target, cov, covariance.df_of(right), tuple(notes), misjudged)


def misjudged_note(target: Target, misjudged: np.ndarray) -> str:
    return (
        f"No standard error for {target.named(misjudged)}: within about one standard error of the "
        f"estimate, the function does not change as its derivative says. It uses "
        f"{listing(target.unproved)}. The percentile interval of bootstrap() needs no derivative."
    )


def flat_directions(fitted: Fitted) -> list[dict[str, float]]:
    """The changes of parameters that leave the fit as it is, each scaled to a largest entry 1."""
    ridge, names = fitted.solution.ridge, fitted.parameters.layout.names
    if ridge is None:
        return []
    result = []
    for direction, moves in zip(ridge.directions.T, ridge.moves().T, strict=True):
        entries = direction[moves] / np.abs(direction[moves]).max() * np.sign(direction[moves][0])
        result.append(
            dict(zip((names[j] for j in np.flatnonzero(moves)), entries.tolist(), strict=True))
        )
    return result
