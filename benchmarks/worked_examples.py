"""The classic examples of M-estimation: what theory says, beside what is measured."""

import argparse
import itertools
import time
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from scipy.special import expit

import mest_jax as mx
from benchmarks.harness import RESULTS, report
from benchmarks.problems import least_squares, logit
from mest_jax import studies
from mest_jax.report.numbers import figure, with_error

Z = stats.norm.ppf(0.975)
SIZES = [500, 2000, 8000]
BETA = np.array([0.3, 0.8, -0.5, 0.2])


def from_numpy(draw):
    """A sampler that takes a NumPy generator, as one that takes a key."""
    return lambda key, *rest: draw(np.random.default_rng(np.asarray(key)), *rest)


class Table:
    """Collects rows and plots. `share` scales every number of replicates."""

    def __init__(self, share):
        self.share, self.example, self.rows, self.plots = share, "", [], []

    def reps(self, count):
        return max(int(self.share * count), 10)

    def add(self, quantity, theory, measured, error=0.0):
        measured = measured if isinstance(measured, str) else with_error(measured, error)
        row = {"Quantity": quantity, "Theory": figure(theory), "Measured": measured}
        self.rows.append({"Example": self.example, **row})

    def rate(self, theory, model, init, draw, truth, reps=1000, sizes=SIZES):
        common = {"sizes": sizes, "truth": truth, "reps": self.reps(reps), "progress": False}
        study = studies.rate(model, init, from_numpy(draw), **common)
        failed = f", without {study.failures.sum()} failed fits" * bool(study.failures.any())
        self.add(
            f"Exponent, n = {sizes[0]:,} to {sizes[-1]:,}{failed}", theory, study.exponent, study.se
        )
        self.plots.append((f"{self.example}: theory {-theory:.3f}", study))

    def simulate(self, model, init, draw, reps=4000, **options):
        reps = self.reps(reps)
        return studies.simulate(model, init, from_numpy(draw), reps=reps, progress=False, **options)

    def figure_of(self, quantity, theory, study, name, j=0):
        self.add(quantity, theory, getattr(study, name)[j], study.mc_error[name][j])

    def regularity(self, is_regular, model, params, **law):
        qmd, lan = studies.check_qmd(model, params, **law), studies.check_lan(model, params, **law)
        self.add("Order of H^2 in eps", 2 if is_regular else 1, qmd.exponent)
        self.plots.append((f"{self.example}: Hellinger distance", qmd))
        verdicts = ", ".join("pass" if check.passed else "fail" for check in (qmd, lan))
        self.add("QMD, LAN", "pass, pass" if is_regular else "fail, fail", verdicts)


def gaussian(table):
    @mx.loglik
    def model(p, y):
        return -jnp.log(p[1]) / 2 - (y - p[0]) ** 2 / (2 * p[1])

    table.rate(1 / 2, model, [0.0, 1.0], lambda rng, n: rng.normal(size=n), [0, 1])
    # A gamma of shape 4 has mean and variance 4, and kurtosis 4.5.
    for interval, theory in (
        ("sandwich", 0.95),
        ("model", 2 * stats.norm.cdf(Z * np.sqrt(2 / 3.5)) - 1),
    ):
        study = table.simulate(
            model,
            [4.0, 4.0],
            lambda rng, n: rng.gamma(4, size=n),
            n=3000,
            truth=[4, 4],
            interval=interval,
        )
        table.figure_of(
            f"Skewed data: {interval} coverage of the variance", theory, study, "coverage", 1
        )
    sample = from_numpy(lambda rng, p, n: rng.normal(p[0], np.sqrt(p[1]), n))
    table.regularity(True, model, [0.0, 1.0], sample=sample)


def linear(table):
    def draw(rng, n):
        x = rng.normal(size=n)
        return np.column_stack([np.ones(n), x]), 1 + 2 * x + x * rng.normal(size=n)

    study = table.simulate(least_squares, np.zeros(2), draw, n=1000, truth=[1, 2])
    table.figure_of("Heteroskedastic: spread of the slope", np.sqrt(3 / 1000), study, "spread", 1)
    table.figure_of("Mean HC0 standard error", np.sqrt(3 / 1000), study, "mean_se", 1)
    X, y = draw(np.random.default_rng(0), 1000)
    solver = {"descent": mx.GradientDescent(0.05)}
    run = studies.compare_solvers(least_squares, np.zeros(2), (X, y), solver)["descent"]
    table.add(
        "Rate of descent, step 0.05", 1 - 0.1 * np.linalg.eigvalsh(X.T @ X / 1000)[0], run.rate
    )


def logistic(table):
    cells = np.array([(1, *signs) for signs in itertools.product([-1.0, 1.0], repeat=3)])

    def draw(rng, n):
        X = cells[rng.integers(8, size=n)]
        return X, rng.random(n) < expit(X @ BETA)

    table.rate(1 / 2, logit, np.zeros(4), draw, BETA)
    study = table.simulate(logit, np.zeros(4), draw, reps=2000, n=1000, truth=BETA)
    joint = mx.loglik(lambda beta, row: -logit(beta, row) - np.log(8))
    support = np.tile(cells, (2, 1)), np.repeat([0, 1], 8)
    excess = np.array(
        [studies.kl_divergence(joint, BETA, b, support=support) for b in study.estimates]
    )
    table.add("Excess divergence, p / 2n", 4 / 2000, excess.mean(), stats.sem(excess))
    data = draw(np.random.default_rng(0), 1000)
    run = studies.compare_solvers(logit, np.zeros(4), data, {"Newton": mx.Newton()})["Newton"]
    table.add("Order of Newton's method", 2, run.order)


def nonlinear(table):
    truth = {"a": 1.0, "b": 2.0, "c": -1.0, "d": 0.5}

    def loss(p, row):
        return (row[1] - p["a"] - p["b"] * jnp.exp(p["c"] * (row[0] - p["d"]) ** 2)) ** 2

    def draw(rng, n):
        x = rng.uniform(-4, 4, n)
        return x, 1 + 2 * np.exp(-((x - 0.5) ** 2)) + rng.normal(size=n) / 2

    table.rate(1 / 2, loss, truth, draw, truth)
    grid = {"d": np.linspace(-4, 4, 32), "b": np.linspace(-3, 3, 24)}
    study = studies.basins(loss, truth, draw(np.random.default_rng(0), 200), grid, max_steps=100)
    table.add("Local optima from 768 starts", "several", len(study.optima))
    table.plots.append((f"{table.example}: basins", study))


def classifier(table):
    def draw(rng, n):
        x = rng.uniform(-1, 1, n)
        return x, rng.random(n) < (1 + x) / 2

    def errors(cut, row):
        return jnp.where(row[0] > cut, 1 - row[1], row[1])

    table.rate(1 / 3, errors, 0.3, draw, 0.0, reps=120, sizes=[64, 512, 4096])
    res = mx.fit(errors, 0.3, draw(np.random.default_rng(0), 4096))
    table.add("Standard error", "none", res.se)


def mode(table):
    def kernel(h):
        # Not a literal, so that every bandwidth shares one compiled program.
        width = np.array([h])
        return lambda m, x: -jnp.exp(-(((x - m) / width) ** 2) / 2) / width

    def draw(rng, n):
        return rng.gamma(4, size=n)

    # A gamma of shape 4 has its mode at 3, where -f''' / 2f'' is 1/3.
    table.example = "Mode, h = 1.5 n^(-1/7)"
    table.rate(
        2 / 7,
        lambda n: kernel(1.5 * n ** (-1 / 7)),
        3.0,
        draw,
        3.0,
        reps=400,
        sizes=[2000, 10_000, 50_000],
    )
    table.example = "Mode, h = 0.4"
    study = table.simulate(kernel(0.4), 3.0, draw, reps=400, n=50_000, truth=3.0)
    table.figure_of("Smoothing bias, to order h^2", 0.4**2 / 3, study, "bias")


def median(table):
    def loss(m, x):
        return jnp.abs(x - m)

    table.rate(
        1 / 2, loss, 0.5, lambda rng, n: rng.normal(size=n), 0.0, reps=400, sizes=[200, 1000, 3200]
    )
    study = table.simulate(
        loss, 0.5, lambda rng, n: rng.normal(size=n), reps=1000, n=1000, truth=0.0
    )
    theory = 1 / (2 * np.sqrt(1000) * stats.norm.pdf(0))
    table.figure_of("Spread, n = 1,000", theory, study, "spread")
    table.figure_of("Mean standard error", theory, study, "mean_se")


def uniform(table):
    model = mx.loglik(lambda top, x: jnp.where(x <= top, -jnp.log(top), -jnp.inf))
    table.rate(1, model, 2.0, lambda rng, n: rng.random(n), 1.0, reps=250, sizes=[50, 400, 3200])
    table.add("Standard error", "none", mx.fit(model, 2.0, np.random.default_rng(0).random(400)).se)
    table.regularity(False, model, 1.0, sample=from_numpy(lambda rng, top, n: top * rng.random(n)))


@mx.loglik
def flip(w, x):
    return x * jnp.log(w) + (1 - x) * jnp.log(1 - w)


def coin(table):
    res = mx.fit(flip, 0.5, np.arange(100) < 60, bounds=(0, 1))
    table.add("Information at 0.6", 1 / 0.24, res.fisher_information()[0, 0])
    table.add(
        "Kelly bet's standard error, n = 100",
        2 * np.sqrt(0.0024),
        res.transform(lambda w: 2 * w - 1).se,
    )
    for w in (0.5, 0.01, 0.99):
        study = table.simulate(
            flip, 0.5, lambda rng, n, w=w: rng.random(n) < w, 2000, n=100, truth=w, bounds=(0, 1)
        )
        heads, binomial = np.arange(101), stats.binom(100, w)
        normal = stats.norm.cdf(heads, binomial.mean(), binomial.std())
        exact = np.abs([binomial.cdf(heads) - normal, binomial.cdf(heads - 1) - normal]).max()
        table.figure_of(f"Distance from normal, w = {w}, n = 100", exact, study, "normal_distance")
        table.plots += [(f"Coin, w = {w}", study)] * (w < 0.9)
    table.regularity(True, flip, 0.3, support=[0, 1])


def two_coins(table):
    def heads(p):
        return p["s"] / 2 + p["w"] * (1 - p["s"])

    model = mx.loglik(lambda p, x: flip(heads(p), x))
    res = mx.fit(model, {"s": 0.3, "w": 0.5}, np.arange(100) < 60)
    table.add("Rank of the information", 1, np.linalg.matrix_rank(res.fisher_information(), 1e-6))
    table.add("Standard errors of s and w", "none", ", ".join(map(figure, res.se.values())))
    table.add("Standard error of P(heads)", np.sqrt(0.0024), res.transform(heads).se)


def many_cells(table):
    def draw(rng, n, cells=10**6):
        cell = rng.integers(cells, size=n)
        chance = np.where(cell % 2, 0.9, 0.1)
        seen = rng.random(n) < chance
        return {
            "cell": cell,
            "xi": chance,
            "r": seen,
            "y": seen * (rng.random(n) < 0.1 + chance / 1.25),
        }

    per_cell = mx.loglik(lambda means, row: -row["r"] * (row["y"] - means[row["cell"]]) ** 2 / 2)
    res = mx.fit(per_cell, np.full(400, 0.5), draw(np.random.default_rng(0), 100, 400))
    table.add(
        "Per-cell likelihood: the mean over cells", "singular", res.transform(jnp.mean).status
    )
    weighted = mx.equations(lambda mean, row: row["r"] * row["y"] / row["xi"] - mean)
    table.example = "Horvitz-Thompson"
    table.rate(1 / 2, weighted, 0.0, draw, 0.5)
    study = table.simulate(weighted, 0.0, draw, n=3200, truth=0.5)
    table.figure_of("Coverage, n = 3,200", 0.95, study, "coverage")


EXAMPLES = {
    "Gaussian": gaussian,
    "Least squares": linear,
    "Logistic": logistic,
    "Non-linear regression": nonlinear,
    "Classifier, 0-1 loss": classifier,
    "Mode": mode,
    "Median": median,
    "Uniform": uniform,
    "Coin": coin,
    "Two coins": two_coins,
    "Many cells": many_cells,
}


def draw_plots(plots, path):
    """Simulations take two panels each, so they come last."""
    plots = sorted(plots, key=lambda plot: isinstance(plot[1], studies.Simulation))
    widths = [1 + isinstance(study, studies.Simulation) for _, study in plots]
    height = -(-sum(widths) // 4)
    sheet, axes = plt.subplots(height, 4, figsize=(15, 3.2 * height), layout="constrained")
    free = list(axes.flat)
    for (title, study), width in zip(plots, widths, strict=True):
        own, free = (free[:1], free[1:]) if width == 1 else (free[-2:], free[:-2])
        study.plot(ax=own[0] if width == 1 else own)
        own[0].set_title(title, fontsize="medium")
    for ax in free:
        ax.set_visible(False)
    sheet.savefig(path, dpi=72)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="scales the replicates")
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    table = Table(options.share)
    for name in options.only:
        table.example, began = name, time.process_time()
        EXAMPLES[name](table)
        print(f"{name}: {time.process_time() - began:.0f} CPU-seconds")
    report("worked_examples", table.rows, directory=options.out)
    if table.plots:
        draw_plots(table.plots, options.out / "worked_examples.png")


if __name__ == "__main__":
    main()
