"""`estimate` under transformations, the other solvers, and the studies of solvers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from scipy.optimize import minimize

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import versus

TOLERANCES = {"rtol": 1e-9, "atol": 1e-9}


def mean_logit(beta, data):
    return jax.vmap(problems.logit, (None, 0))(beta, data).mean()


def in_float64(function, *args):
    """A call of `jit(function)`, on arguments that are on the device already."""
    with jax.enable_x64(True):
        compiled, args = jax.jit(function), jax.device_put(args)

    def call():
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, compiled(*args))

    return call


def minimum(solver, data):
    start = jnp.zeros(data[0].shape[1])
    return optx.minimise(mean_logit, solver, start, data, max_steps=20_000).value


def root(data):
    start, solver = jnp.zeros(data[0].shape[1]), optx.Newton(**TOLERANCES)
    return optx.root_find(jax.grad(mean_logit), solver, start, data).value


def pure(name, transformed, data, **more_peers):
    def ours(data):
        return mx.estimate(problems.logit, np.zeros(data[0].shape[1]), data)

    n, p = data[0].shape[-2:]
    for peer, theirs in {"Newton": root, **more_peers}.items():
        yield versus(
            f"`estimate` under {name}, n = {n:,}, p = {p}",
            f"optimistix {peer}",
            in_float64(transformed(ours), data),
            in_float64(transformed(theirs), data),
            lambda a, b: (a - b) * np.sqrt(n) / 2,  # The standard errors are near 2 / sqrt(n).
        )


def under_jit(n, p):
    data, bfgs = problems.simulate("logit", n, p, seed=6), optx.BFGS(**TOLERANCES)
    return pure("`jit`, logit", lambda f: f, data, BFGS=partial(minimum, bfgs))


def under_grad(n, p):
    def slopes(f):
        return lambda data: jax.grad(lambda y: f((data[0], y))[0])(data[1])

    return pure("`grad`, logit", slopes, problems.simulate("logit", n, p, seed=6))


def under_vmap(members, n, p):
    X, y = problems.simulate("logit", members * n, p, seed=6)
    data = X.reshape(members, n, p), y.reshape(members, n)
    return pure(f"`vmap`, {members:,} logits", jax.vmap, data)


def first_order(n, p):
    """Our fits include the sandwich, and the peers' do not."""
    data = problems.simulate("logit", n, p, seed=6)
    adam = optax.adam(0.05)
    pairs = {
        "L-BFGS": (mx.LBFGS(), optx.LBFGS(**TOLERANCES)),
        "Gradient descent": (mx.GradientDescent(0.9), optx.GradientDescent(0.9, **TOLERANCES)),
        "Adam": (adam, optx.OptaxMinimiser(adam, **TOLERANCES)),
    }
    for name, (ours, theirs) in pairs.items():
        yield versus(
            f"{name}, logit, n = {n:,}, p = {p}",
            "optimistix, no SEs",
            partial(mx.fit, problems.logit, np.zeros(p), data, solver=ours),
            in_float64(partial(minimum, theirs), data),
            lambda res, other: (res.estimate - other) / res.se,
        )


def descend(optimiser, data, steps):
    """The path of a plain optax loop."""

    def step(state, _):
        theta, memory = state
        move, memory = optimiser.update(jax.grad(mean_logit)(theta, data), memory)
        return (theta + move, memory), theta

    start = jnp.zeros(data[0].shape[1])
    return jax.lax.scan(step, (start, optimiser.init(start)), length=steps)[1]


def paths(n, p, count=250):
    """Our studies include a fit and the constants of `convergence`. The peers have only paths."""
    data, steps = problems.simulate("logit", n, p, seed=6), np.geomspace(0.02, 0.5, 24)
    problem, size = (problems.logit, np.zeros(p), data), f"logit, n = {n:,}, p = {p}"
    res = mx.fit(*problem)

    def errors(optimiser, data):
        return jnp.linalg.norm(descend(optimiser, data, count + 1) - res.estimate, axis=1)

    yield versus(
        f"`sweep_steps`, {len(steps)} steps, {size}",
        "plain vmap of optax, no constants",
        lambda: mx.studies.sweep_steps(*problem, steps, max_steps=count).error,
        in_float64(jax.vmap(lambda s, d: errors(optax.sgd(s), d)[-1], (0, None)), steps, data),
        lambda a, b: (a - b) / res.se.mean(),
    )
    solvers = [optax.sgd(0.3), optax.sgd(0.05, 0.9), optax.adam(0.002)]
    yield versus(
        f"`compare_solvers`, {len(solvers)} solvers, {size}",
        "plain optax, no constants",
        lambda: mx.studies.compare_solvers(*problem, solvers, max_steps=count).runs.values(),
        in_float64(lambda data: [errors(solver, data)[-1] for solver in solvers], data),
        lambda runs, other: ([run.errors[-1] for run in runs] - np.array(other)) / res.se.mean(),
    )


def basins(n, side):
    """The two centres of a normal mixture, beside SciPy's BFGS with the exact gradient."""
    rng = np.random.default_rng(6)
    y = rng.normal(size=n) + np.where(rng.random(n) < 0.7, -1.5, 2.0)

    def loss(centres, y):
        return -jnp.logaddexp(*(np.log([0.7, 0.3]) - (y - centres) ** 2 / 2))

    def value_and_gradient(centres):
        gaps = y - centres[:, None]
        densities = np.array([[0.7], [0.3]]) * np.exp(-(gaps**2) / 2)
        total = densities.sum(0)
        return -np.log(total).mean(), -(densities * gaps) @ (1 / total) / n

    grid = {"theta[0]": np.linspace(-3, 3, side), "theta[1]": np.linspace(-2.9, 3.1, side)}
    starts = np.stack(np.meshgrid(*grid.values()), -1).reshape(-1, 2)

    def theirs():
        ends = [minimize(value_and_gradient, start, jac=True) for start in starts]
        return min(ends, key=lambda end: end.fun).x

    yield versus(
        f"`basins`, {side**2} starts, mixture, n = {n:,}",
        "scipy BFGS loop",
        lambda: mx.studies.basins(loss, [-1.0, 1.0], y, grid).optima[0],
        theirs,
        lambda a, b: (a - b) * np.sqrt(n),
    )
    yield versus(
        f"`starts`, {side**2} of them, mixture, n = {n:,}",
        "scipy BFGS loop",
        lambda: mx.fit(loss, [-1.0, 1.0], y, starts=starts).estimate,
        theirs,
        lambda a, b: (a - b) * np.sqrt(n),
    )


JOBS = {
    "estimate-jit": lambda: under_jit(180_000, 13),
    "estimate-grad": lambda: under_grad(120_000, 7),
    "estimate-vmap": lambda: under_vmap(700, 350, 5),
    "first-order": lambda: first_order(45_000, 17),
    "solver-paths": lambda: paths(14_000, 6),
    "basins": lambda: basins(1700, 19),
}
