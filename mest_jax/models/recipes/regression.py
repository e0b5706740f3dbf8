"""What all regressions share: the linear predictor, and changes to a likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.models.formulas.inputs import Form, Formula, Input, sides, with_offset
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import varying
from mest_jax.models.settings import number
from mest_jax.models.stages.plan import Extras, Plan, Quantity, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model, loglik, sign_of
from mest_jax.types import PerRow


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
    def of(cls, seen: StageData) -> "Predictor":
        if "exposure" in seen:
            is_void = (seen["exposure"] == 0) & (seen["y"] == 0)
            rule = "be positive, or 0 where the response is 0"
            seen.require("exposure", (seen["exposure"] > 0) | is_void, rule)
        return cls(seen.names("x"), varying(seen["x"]), "offset" in seen, "exposure" in seen)

    def __call__(self, params: jax.Array, row: ModelRow) -> jax.Array:
        size = len(self.names)
        return self.shifted(row.x @ (params if len(params) == size else params[:size]), row)

    def shifted(self, eta: jax.Array, row: ModelRow) -> jax.Array:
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
        **others: Unpack[Extras],
    ) -> Plan:
        """`more` names the further parameters with their starts."""
        more = more or {}
        others.setdefault("quantities", {"mean": Quantity(self, inverse), "link": Quantity(self)})
        start, names = np.r_[start, list(more.values())], [*self.names, *more]
        return Plan(model, start, title, names, slopes=self.slopes, **others)


def regression(
    formula: Formula,
    plan: Callable[[StageData, Predictor], Plan],
    offset: PerRow,
    ridge: float,
    response_form: Form = "numbers",
    **others: Input | PerRow,
) -> Single:
    """`others` are further per-row arguments, each an `Input`, its spec, or None.

    `offset` is NotImplemented if the model has none.
    """
    inputs = sides(formula)
    inputs["y"] = replace(inputs["y"], form=response_form)
    if offset is not NotImplemented:
        inputs = with_offset(inputs, offset)
    for name, spec in others.items():
        if spec is not None:
            inputs[name] = spec if isinstance(spec, Input) else Input(spec, f"The {name}")
    strength = 0.0 if np.isscalar(ridge) and ridge == 0 else number(ridge, "ridge")

    def planned(seen: StageData) -> Plan:
        plain = plan(seen, Predictor.of(seen))
        for name in ("trials", "exposure"):
            if name in seen and not seen[name].all():
                plain = _silent_at_zero(plain, name)
        return _penalised(plain, strength, seen.sample.n_obs) if strength else plain

    sizes: dict[str, float] = {name: 0.0 for name in ("trials", "exposure") if name in others}
    sizes |= {"offset": -np.inf} if "exposure" in others else {}
    return Single(Stage(inputs, planned, sizes=sizes))


def without_likelihood(plan: Plan, prefix: str) -> Plan:
    """The same fit as a loss, for a response to which the likelihood gives no probability."""
    function = plan.model.function
    model = Model(lambda params, row: -function(params, row), "loss")
    return replace(plan, model=model, title=prefix + plan.title)


def with_constant(plan: Plan, constant: np.ndarray) -> Plan:
    """Add to each row's log-likelihood a term that has no parameter."""
    function = plan.model.function
    model = loglik(lambda params, row: function(params, row) + row.constant)
    return replace(plan, model=model, columns={**plan.columns, "constant": constant})


def _silent_at_zero(plan: Plan, size: str) -> Plan:
    """For rows of no trials or exposure, which stay in a stack because other stages use them."""

    def function(params: jax.Array, row: ModelRow) -> jax.Array:
        is_used = getattr(row, size) > 0
        safe = row.replacing(**{size: jnp.where(is_used, getattr(row, size), 1.0)})
        return jnp.where(is_used, plan.model(params, safe), 0.0)

    return replace(plan, model=replace(plan.model, function=function))


def _penalised(plan: Plan, strength: float, n_obs: int) -> Plan:
    """Add `strength * sum(beta ** 2) / 2` to the total loss, a share in each row."""
    assert plan.slopes is not None
    model = plan.model
    shares = np.pad(plan.slopes * strength / n_obs, (0, len(plan.names or ()) - len(plan.slopes)))

    def loss(params: jax.Array, row: ModelRow) -> jax.Array:
        return sign_of(model.kind) * model(params, row) + (shares * params) @ params / 2

    note = (
        f"The slopes have a ridge penalty of {strength:g}. Standard errors show their sampling "
        "variation, and not the bias towards zero."
    )
    return replace(plan, model=Model(loss, "loss")).with_note(note)
