"""Location, scale and association. Each argument is a column's name, an expression or an array.

Without one, the model reads `data` itself: an array, or a pair of them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.formulas.inputs import FromData, Input
from mest_jax.models.recipes.log_densities import log_normal_density
from mest_jax.models.recipes.peaks import highest_peak
from mest_jax.models.recipes.single import Single
from mest_jax.models.settings import constants, number, unpack
from mest_jax.models.stages.plan import Plan, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model, equations, loglik
from mest_jax.types import PerRow

# A hair above each quarter, so that rounding in the weights cannot pick the row.
_QUARTERS = np.array([0.25, 0.75]) + 1e-9


def mean(y: PerRow = None) -> Single:
    """The mean of a column's name, an expression or an array; by default, of `data` itself."""

    def plan(seen: StageData) -> Plan:
        model = Model(lambda mean, row: (row.y - mean) ** 2 / 2, "loss")
        return Plan(model, seen.mean(seen["y"]), "mean", ["mean"])

    return _of(plan, y=y)


def variance(y: PerRow = None) -> Single:
    """The mean and the variance, with divisor n. The argument is that of `mean`."""

    def plan(seen: StageData) -> Plan:
        def psi(params: dict[str, jax.Array], row: ModelRow) -> tuple[jax.Array, ...]:
            error = row.y - params["mean"]
            return error, error**2 - params["variance"]

        start = dict(zip(("mean", "variance"), _moments(seen, "y"), strict=True))
        return Plan(equations(psi), start, "mean and variance")

    return _of(plan, y=y)


def ratio(numerator: PerRow = None, denominator: PerRow = None) -> Single:
    """The ratio of two means, from `numerator - ratio * denominator`; by default, of a pair."""

    def plan(seen: StageData) -> Plan:
        if (below := seen.mean(seen["x"])) == 0:
            raise InputError("The denominator has mean zero.")
        model = equations(lambda ratio, row: row.y - ratio * row.x)
        return Plan(model, seen.mean(seen["y"]) / below, "ratio of means", ["ratio"])

    return _of(plan, y=numerator, x=denominator)


def correlation(x: PerRow = None, y: PerRow = None) -> Single:
    """Pearson's correlation, with the means and variances; by default, of the pair in `data`."""

    def plan(seen: StageData) -> Plan:
        def psi(params: dict[str, jax.Array], row: ModelRow) -> tuple[jax.Array, ...]:
            dx, dy = row.x - params["mean_x"], row.y - params["mean_y"]
            vx, vy = params["variance_x"], params["variance_y"]
            product = dx * dy / jnp.sqrt(vx * vy)
            return product - params["correlation"], dx, dy, dx**2 - vx, dy**2 - vy

        for name in "xy":
            if not np.ptp(seen[name]):
                raise InputError(f"{seen.readers[name].what} is constant.")
        (mx, vx), (my, vy) = _moments(seen, "x"), _moments(seen, "y")
        r = seen.mean((seen["x"] - mx) * (seen["y"] - my)) / np.sqrt(vx * vy)
        start = {"correlation": r, "mean_x": mx, "mean_y": my, "variance_x": vx, "variance_y": vy}
        return Plan(equations(psi), start, "correlation")

    return _of(plan, x=x, y=y)


def bernoulli(y: PerRow = None) -> Single:
    """The probability of a 1, between bounds of 0 and 1. The argument is that of `mean`."""

    def plan(seen: StageData) -> Plan:
        model = loglik(lambda p, row: jnp.log(jnp.where(row.y == 1, p, 1 - p)))
        start = seen.mean(seen.indicator("y"))
        return Plan(model, start, "Bernoulli", ["probability"], {"probability": (0, 1)})

    return _of(plan, y=y)


def mode(y: PerRow = None, *, bandwidth: float | None = None) -> Single:
    """The highest point of a normal kernel density estimate.

    The interval is for the mode of the density after the same smoothing.

    Args:
        bandwidth: The kernel's standard deviation. By default `min(sd, IQR / 1.34) n^(-1/9)`,
            the rate for a density's curvature. A narrower one makes the standard error unreliable.
    """

    def plan(seen: StageData) -> Plan:
        width = _default_bandwidth(seen) if bandwidth is None else number(bandwidth, "bandwidth")
        settings = constants(width)

        def loss(mode: jax.Array, row: ModelRow) -> jax.Array:
            (h,) = unpack(settings)
            return -jnp.exp(log_normal_density((row.y - mode) / h)) / h

        note = f"The target is the mode of the density smoothed with bandwidth {width:.4g}."
        start = highest_peak(seen["y"], seen.weights, width)
        return Plan(Model(loss, "loss"), start, "kernel mode", ["mode"]).with_note(note)

    return _of(plan, y=y)


def _of(plan: Callable[[StageData], Plan], **specs: PerRow) -> Single:
    if len({spec is None for spec in specs.values()}) > 1:
        raise InputError("Give both variables, or neither and data=(first, second).")
    inputs = {}
    for k, (name, spec) in enumerate(specs.items()):
        what = f"Variable {k + 1}" if len(specs) > 1 else "The variable"
        inputs[name] = Input(FromData(k, len(specs)) if spec is None else spec, what)
    return Single(Stage(inputs, plan))


def _moments(seen: StageData, name: str) -> tuple[float, float]:
    centre = seen.mean(seen[name])
    errors = seen[name] - centre
    return centre, seen.mean(np.square(errors, out=errors))


def _default_bandwidth(seen: StageData) -> float:
    low, high = np.quantile(seen["y"], _QUARTERS, weights=seen.weights, method="inverted_cdf")
    if not np.ptp(seen["y"]):
        raise InputError(f"{seen.readers['y'].what} is constant.")
    spread = min(np.sqrt(_moments(seen, "y")[1]), (high - low) / 1.34 or np.inf)
    return float(spread * seen.sample.n_obs ** (-1 / 9))
