"""The kinds of function that can be fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.types import Function, PyTree

# "values" are not fitted but averaged.
Kind = Literal["loss", "loglik", "equations", "moments", "values"]
WeightingChoice: TypeAlias = (
    Literal["two-step", "iterated", "cue", "continuously-updated"]
    | np.ndarray
    | jax.Array
    | Sequence[Sequence[float]]
)

_WEIGHTINGS = {
    "two-step": "two-step",
    "iterated": "iterated",
    "cue": "cue",
    "continuously-updated": "cue",
}


@dataclass(frozen=True, eq=False)
class Weighting:
    """How GMM weights its moments. `matrix` is W if `method` is "fixed", and else the first W.

    `is_projection` says that `matrix` is the sample's own `(Z'Z)^-1`, which a jackknife redoes.
    """

    method: str
    matrix: np.ndarray | None
    centered: bool
    is_projection: bool = False


@dataclass(frozen=True)
class Model:
    """A function `(params, row)` and what to do with it. It stays callable."""

    function: Callable[..., PyTree]
    kind: Kind
    weighting: Weighting | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                "The model must be a function (params, row) of one observation, not "
                f"{type(self.function).__name__}. The order is fit(model, init, data)."
            )

    def __call__(self, params: PyTree, row: PyTree, *more: PyTree) -> PyTree:
        return self.function(params, row, *more)


def sign_of(kind: Kind) -> float:
    """The factor between the function as written and the form that is minimised."""
    return -1.0 if kind == "loglik" else 1.0


def loglik(function: Callable[..., PyTree]) -> Model:
    """Mark `function(params, row)` as one observation's log-likelihood, to be maximised."""
    return Model(function, "loglik")


def equations(function: Callable[..., PyTree]) -> Model:
    """Mark `function(params, row)` as estimating equations, to be solved for mean zero.

    It returns as many values as there are parameters: an array, a tuple of arrays and
    numbers, or a pytree shaped like `params`.
    """
    return Model(function, "equations")


@overload
def moments(
    function: Function,
    weighting: WeightingChoice = ...,
    *,
    first: ArrayLike | None = ...,
    centered: bool = ...,
) -> Model: ...
@overload
def moments(
    function: None = None,
    weighting: WeightingChoice = ...,
    *,
    first: ArrayLike | None = ...,
    centered: bool = ...,
) -> Callable[[Function], Model]: ...
def moments(
    function: Function | None = None,
    weighting: WeightingChoice = "two-step",
    *,
    first: ArrayLike | None = None,
    centered: bool = False,
) -> Model | Callable[[Function], Model]:
    """Mark `function(params, row)` as moment conditions for GMM, which minimises `gbar' W gbar`.

    Works as a decorator, with or without arguments.

    Args:
        weighting: "two-step", "iterated", "cue" (continuously updated), or a fixed matrix W.
            The first three take W as the inverse variance of the moments, under the fit's
            clusters, strata or HAC covariance.
        first: W in the first step. By default `(Z'Z)^-1` if the moments are instruments times
            one residual, and otherwise each moment's inverse mean square at `init`.
        centered: Whether the moments' mean is removed before their variance is taken.
    """
    if function is None:
        return partial(moments, weighting=weighting, first=first, centered=centered)
    if not isinstance(weighting, str):
        method, first = "fixed", weighting
    elif (method := _WEIGHTINGS.get(weighting.lower().replace(" ", "-"), "")) == "":
        raise InputError(
            f'weighting must be "two-step", "iterated", "cue" or a matrix, not {weighting!r}.'
        )
    matrix = None if first is None and method != "fixed" else np.array(first, float)
    return Model(function, "moments", Weighting(method, matrix, bool(centered)))


def projected_moments(function: Callable[..., PyTree], count: int) -> Model:
    """Two-stage least squares: a residual times `count` instruments, orthonormal in the sample."""
    return Model(function, "moments", Weighting("fixed", np.eye(count), False, is_projection=True))


def as_model(model: Function | Model) -> Model:
    """A bare function is a loss."""
    name, home = (getattr(model, key, None) or "" for key in ("__qualname__", "__module__"))
    if home.startswith("mest_jax.models.") and name.isidentifier():
        raise InputError("Call the model to make it, as in mx.fit(mx.models.linear(), data=...).")
    return model if isinstance(model, Model) else Model(model, "loss")
