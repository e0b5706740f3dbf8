"""A GMM fit as the solution of its whole procedure, for finding what each unit contributes.

The fit's own equations hold W and recentre the moments, which is right to first order. Leaving a
unit out also changes W, and meets the mean moments that the fit leaves over. Both terms grow with
the number of moments, and corrections that omit them come out below the plain sandwich.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import moment_sums
from mest_jax.engine.tracing import compose
from mest_jax.engine.tracing.gmm_procedure import (
    Columns,
    Constants,
    ProcedureForm,
    Unknowns,
    with_weighting,
)
from mest_jax.inference.fitted import Fitted, Moments
from mest_jax.problem.parameters import Parameters

_NO_REMAINDER = 1e-6  # Of the identity, once the rows' shares of the whitened S are taken from it.


class Procedure(NamedTuple):
    """The stacked fit. It starts with the user's parameters, and ends with any means over rows.

    Attributes:
        is_exact: Whether its solution under other counts is that of the whole procedure.
    """

    fitted: Fitted
    is_exact: bool


def applies(fitted: Fitted) -> bool:
    """With no moments to spare, the weight changes nothing and they are all zero."""
    return fitted.moments is not None and len(fitted.moments.centre) > fitted.rank


def stacked(fitted: Fitted, clusters: np.ndarray | None) -> Procedure:
    """The procedure, with S split among these clusters or among single observations."""
    gmm = fitted.moments
    assert gmm is not None
    method, size, rows = gmm.method, gmm.layout.size, gmm.rows
    first = gmm.first.kind if method in ("fixed", "two-step") else "given"
    is_estimated = method != "fixed"
    centred, clustered = gmm.weighting.centered, clusters is not None
    form = ProcedureForm(method, first, centred and is_estimated, clustered and is_estimated)
    start, given, more = _at_estimate(gmm, fitted.theta[:size], form, clusters)
    program = rows.program.derived(with_weighting, form)
    consts, columns = [*rows.consts, *given], [*rows.columns, *more]
    parameters = _parameters(fitted, start)
    is_exact = not is_estimated or (not clustered and np.abs(given.remainder).max() < _NO_REMAINDER)
    is_exact &= method != "two-step" or not gmm.first.on_bound.any()
    if fitted.averaged is not None:
        written, values = fitted.rows_as_written, fitted.averaged
        program = program.derived(compose.with_means, values)
        consts += written.consts[len(written.consts) - values.n_consts :]
        columns += written.columns[len(rows.columns) :]
        parameters = parameters.extended(parameters.start, fitted.theta[-values.outputs :], "mean")
    extended = Rows(program, consts, columns, fitted.sample, (rows.device,))
    return Procedure(replace(fitted, moments=None).refit(parameters, extended), is_exact)


def shared(fitted: Fitted) -> np.ndarray:
    """The places of the user's parameters and of any means, alike in a fit and in its procedure."""
    n_means = 0 if fitted.averaged is None else fitted.averaged.outputs
    return np.r_[: fitted.visible_layout.size, -n_means:0]


def with_change_of_frame(fitted: Fitted, clusters: np.ndarray | None) -> tuple[Fitted, np.ndarray]:
    """The stacked fit, and the matrix that carries a step from its frame to that of `fitted`."""
    procedure, solution = stacked(fitted, clusters).fitted, fitted.solution
    places, basis = shared(fitted), solution.right
    if solution.flat_set is not None:
        basis = np.hstack([basis, solution.flat_set.directions * solution.flat_set.moves()])
    lengths = np.linalg.norm(basis[places], axis=1)
    places, lengths = places[lengths > 0], lengths[lengths > 0, None]
    steps = procedure.solution.right[places] / lengths
    change = np.linalg.lstsq(basis[places] / lengths, steps, rcond=0.0)[0]
    return procedure, change[: len(solution.left)]


def _at_estimate(
    gmm: Moments, theta: np.ndarray, form: ProcedureForm, clusters: np.ndarray | None
) -> tuple[Unknowns, Constants, Columns]:
    rows, first, root = gmm.rows, gmm.first, gmm.root
    sample, identity = rows.sample, np.eye(len(root))
    shares, nothing = sample.row_weights, np.zeros((0, sample.n_rows))
    factor, first_remainder = nothing, identity
    if form.first == "instruments":
        factor = first.root @ rows.by_column(moment_sums.row_instruments, first.start)
        first_remainder = 0 * identity
    elif form.first == "squares":
        factor = first.root @ rows.by_column(kernels.row_outputs, first.start)
        first_remainder = np.diag(~factor.any(1)) * 1.0

    anchor = first.theta if form.method == "two-step" else theta
    multipliers, values = root @ gmm.centre, rows.by_column(kernels.row_outputs, anchor)
    mean = values @ shares
    centre = root @ mean * form.is_centered
    weight = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    values, total, slope = root @ values, nothing, nothing
    own = values * weight
    if form.is_clustered:

        def of_cluster(parts: np.ndarray) -> np.ndarray:
            sums = [np.bincount(np.asarray(clusters), part * shares) for part in parts]
            return sample.n_obs * np.array(sums)[:, clusters]

        slope = of_cluster(rows.by_column(kernels.row_combination, anchor, multipliers @ root)[1:])
        (weight,), own = of_cluster(np.ones((1, sample.n_rows))), of_cluster(values)
        total = own
    own = own - np.outer(centre, weight)
    remainder = identity - ((values - centre[:, None]) * shares) @ own.T

    offset = np.array([multipliers @ own @ shares])
    unknowns = theta, multipliers, first.theta, first.root @ mean, centre, offset
    lengths = form.sizes(len(theta), len(root))
    return (
        Unknowns(*(part[:length] for part, length in zip(unknowns, lengths, strict=True))),
        Constants(root, remainder, first.root, first_remainder, anchor),
        Columns(factor.T, weight, total.T, slope.T),
    )


def _parameters(fitted: Fitted, start: Unknowns) -> Parameters:
    """Whatever the fit holds along a flat set, or its first step on a bound, is held here."""
    assert fitted.moments is not None
    size, own, moves = len(start.theta), fitted.parameters, fitted.moving
    base = Parameters(fitted.visible_layout, start.theta, own.lower[:size], own.upper[:size], moves)
    result = base.extended(start.theta, np.concatenate(start[1:]), "auxiliary")
    if len(start.first_theta):
        span = np.arange(size) + size + len(start.multipliers)
        result.free[span] = moves & ~fitted.moments.first.on_bound
        result.lower[span], result.upper[span] = base.lower, base.upper
    return result
