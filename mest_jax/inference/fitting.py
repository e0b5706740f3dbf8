"""From a problem to its solution and covariance."""

from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np

from mest_jax.engine.graphs.graph import digest
from mest_jax.engine.rows.loading import load_rows
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing import closures
from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.covariances.covariance import covariance
from mest_jax.inference.covariances.kinds import Covariance, read_kind
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.gmm import fit_moments
from mest_jax.problem.arguments import read_seed
from mest_jax.problem.data import StoredColumns
from mest_jax.problem.definition import Problem
from mest_jax.problem.model import sign_of
from mest_jax.problem.origin import Origin
from mest_jax.problem.read_design import DESIGN
from mest_jax.runtime.blas import serial_if_small
from mest_jax.runtime.devices import Devices, read_devices, read_dtype
from mest_jax.runtime.processes import require_same
from mest_jax.runtime.progress import counting_passes
from mest_jax.solvers.irregular.messages import add_advice
from mest_jax.solvers.methods.first_order import read_solver
from mest_jax.solvers.methods.newton import Newton
from mest_jax.solvers.solve import solve
from mest_jax.solvers.strategy.multistart import read_starts
from mest_jax.solvers.strategy.proposers import Budget

# Enough for an easy problem. On equations, the search that follows a longer failure is slow.
_BRIEFLY = Budget(max_steps=12, has_restarts=False)

# From the keys of the columns that a fit has copied to what else it remembers of the data.
Remember = Callable[[Container[Hashable]], Origin]


def fit_problem(
    problem: Problem, remember: Remember = lambda _: Origin()
) -> tuple[Problem, Fitted, Covariance]:
    """Also returns the problem that was solved: this one, or its fallback."""
    devices = read_devices(problem.options.get("devices"))
    with jax.default_device(devices.local[0]):
        while (found := _fit(problem, devices, remember)) is None:
            assert problem.fallback is not None
            problem = problem.fallback()
        return problem, *found


def _fit(
    problem: Problem, devices: Devices, remember: Remember
) -> tuple[Fitted, Covariance] | None:
    model, parameters, options = problem.model, problem.parameters, problem.options
    solver, seed = read_solver(options.get("solver")), read_seed(options.get("seed", 0))
    starts, dtype = read_starts(options.get("starts"), parameters), read_dtype(options.get("dtype"))
    if model.weighting is not None and (starts is not None or solver != Newton()):
        raise InputError("GMM has its own solver, which takes neither solver= nor starts=.")
    if devices.spans_processes:
        given = [options.get(key) is None for key in DESIGN]
        scales = np.ravel(np.array(options.get("replicate_scale"))).tolist()
        require_same(
            "their options",
            repr((given, scales, *map(options.get, ("cov", "missing")), seed, starts)),
        )
    rows, copied = _load(problem, devices)
    kind = read_kind(options.get("cov"), model.kind, rows.sample.facts)
    is_loss = model.kind == "loss"
    try:
        with serial_if_small(parameters.layout.size), counting_passes(options.get("progress")):
            if model.weighting is not None:
                fitted = fit_moments(rows, parameters, model.weighting, kind, copied)
            else:
                solution = None
                if problem.fallback is None:
                    solution = solve(rows, parameters, is_loss, solver, starts, seed)
                else:
                    # The fallback will meet the same fault, and can say where it lies.
                    with suppress(EstimationError, InputError):
                        solution = solve(rows, parameters, is_loss, budget=_BRIEFLY)
                if solution is None or (problem.fallback and not solution.is_regular):
                    return None
                fitted = Fitted(model.kind, parameters, solution.by_way_of(*problem.route), copied)
            fitted = replace(fitted, dtype=dtype, origin=remember(copied.keys))
            return fitted, covariance(fitted, kind)
    except EstimationError as error:
        error.trace = error.trace.as_written(sign_of(model.kind))
        add_advice(error, problem.advice, problem.label)
        raise


def _load(problem: Problem, devices: Devices) -> tuple[Rows, StoredColumns]:
    data, parameters, options = problem.data, problem.parameters, problem.options
    traced = trace(RowFunction(problem.model, parameters.layout, data))
    if devices.spans_processes:
        arrays = [*traced.consts, parameters.start, parameters.lower, parameters.upper]
        require_same("their function or start", (traced.outline(), digest(arrays)))
    design = {key: options.get(key) for key in DESIGN}
    rows = load_rows(traced, data, devices, missing=options.get("missing", "raise"), **design)
    closures.check_reads_its_row(traced, [*map(data.column, traced.dtypes)], data.n_rows)
    if problem.members is not None:
        rows = rows.seen_as(replace(rows.sample, members=problem.members))
    return rows, StoredColumns(data.outline(), list(traced.dtypes))
