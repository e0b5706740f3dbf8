"""What all regressions share: the linear predictor, offsets, starts and the ridge penalty."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.inputs import Input, sides
from mest_jax.models.plan import Plan, Quantity, Seen, Stage, number
from mest_jax.models.single import Single
from mest_jax.problem.model import Model, sign_of

# Starts come from about this many of the rows.
START_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Predictor:
    """`x @ beta + offset + log(exposure)`, where beta is the first parameters.

    Attributes:
        slopes: Which columns are not constant.
    """

    names: list[str]
    slopes: np.ndarray
    has_offset: bool
    has_exposure: bool

    @classmethod
    def of(cls, seen: Seen) -> "Predictor":
        if "exposure" in seen:
            seen.require("exposure", seen["exposure"] > 0, "be positive")
        return cls(seen.names("x"), varying(seen["x"]), "offset" in seen, "exposure" in seen)

    def __call__(self, params: Any, row: Any) -> Any:
        size = len(self.names)
        return self.shifted(row.x @ (params if len(params) == size else params[:size]), row)

    def shifted(self, eta: Any, row: Any) -> Any:
        eta = eta + row.offset if self.has_offset else eta
        if not self.has_exposure:
            return eta
        return eta + (np if isinstance(row.exposure, np.ndarray) else jnp).log(row.exposure)

    def plan(
        self,
        model: Model,
        title: str,
        start: np.ndarray,
        inverse: str = "identity",
        more: dict[str, float] | None = None,
        **others: Any,
    ) -> Plan:
        """`more` names the further parameters with their starts."""
        more = more or {}
        others.setdefault("quantities", {"mean": Quantity(self, inverse), "link": Quantity(self)})
        start, names = np.r_[start, list(more.values())], [*self.names, *more]
        return Plan(model, start, title, names, slopes=self.slopes, **others)


def regression(
    formula: Any,
    plan: Callable[[Seen, Predictor], Plan],
    offset: Any,
    ridge: Any,
    response_form: Any = "numbers",
    **others: Any,
) -> Single:
    """`others` are further per-row arguments, each an `Input`, its spec, or None."""
    inputs = sides(formula)
    inputs["y"] = replace(inputs["y"], form=response_form)
    for name, spec in {"offset": offset, **others}.items():
        if spec is not None:
            inputs[name] = spec if isinstance(spec, Input) else Input(spec, f"The {name}")
    strength = 0.0 if np.isscalar(ridge) and ridge == 0 else number(ridge, "ridge")

    def planned(seen: Seen) -> Plan:
        plain = plan(seen, Predictor.of(seen))
        return _penalised(plain, strength, seen.sample.n_obs) if strength else plain

    return Single(Stage(inputs, planned))


def varying(x: np.ndarray) -> np.ndarray:
    """Which columns are not constant."""
    result = (x[:: len(x) // 64 + 1] != x[0]).any(0)
    for j in np.flatnonzero(~result):
        result[j] = (x[:, j] != x[0, j]).any()
    return result


def offsets(seen: Seen) -> Any:
    """What the linear predictor adds to `x @ beta` in each row, or 0 for all."""
    total = seen["offset"] if "offset" in seen else np.zeros(())
    return total + np.log(seen["exposure"]) if "exposure" in seen else total


def least_squares(x: np.ndarray, target: Any) -> np.ndarray:
    """Rough coefficients for a start, from some of the rows."""
    step = len(x) // max(START_ROWS, 4 * x.shape[1]) + 1
    x, target = x[::step], np.broadcast_to(target, len(x))[::step]
    scale = np.abs(x).max(0)
    scale[scale == 0] = 1.0
    return np.linalg.lstsq(x / scale, target, rcond=1e-7)[0] / scale


def level(x: np.ndarray, value: float) -> np.ndarray:
    """Coefficients that give about `value` in every row."""
    for j in np.flatnonzero(~varying(x[:: len(x) // START_ROWS + 1]) & (x[0] != 0))[:1]:
        return np.eye(1, x.shape[1], j)[0] * value / x[0, j]
    return least_squares(x, value)


def log_level(seen: Seen) -> np.ndarray:
    """The start for a log link: the overall rate."""
    if not seen["y"].any():
        raise InputError(f"{seen.readers['y'].what} is zero in every row, so it has no log mean.")
    shift = offsets(seen)
    exposure = np.log(seen.mean(np.exp(shift - shift.max()))) + shift.max()
    return level(seen["x"], np.log(seen.mean(seen["y"])) - exposure)


def location_and_spread(seen: Seen, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Least-squares coefficients, and the log of the residuals' root mean square."""
    target = y - offsets(seen) if "offset" in seen or "exposure" in seen else y
    beta = least_squares(seen["x"], target)
    residuals = seen["x"] @ beta
    residuals -= target
    spread = np.sqrt(seen.mean(np.square(residuals, out=residuals)))
    return beta, float(np.log(spread or 1.0))


def _penalised(plan: Plan, strength: float, n_obs: int) -> Plan:
    """Add `strength * sum(beta ** 2) / 2` to the total loss, a share in each row."""
    assert plan.slopes is not None
    model, notes = plan.model, plan.notes
    shares = np.pad(plan.slopes * strength / n_obs, (0, len(plan.names or ()) - len(plan.slopes)))

    def loss(params: Any, row: Any) -> Any:
        return sign_of(model.kind) * model(params, row) + (shares * params) @ params / 2

    note = (
        f"The slopes have a ridge penalty of {strength:g}. Standard errors show their sampling "
        "variation, and not the bias towards zero."
    )
    return replace(
        plan,
        model=Model(loss, "loss"),
        notes=lambda *params: [*(notes(*params) if notes else []), note],
    )
