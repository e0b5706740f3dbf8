"""The kinds of function that can be fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mest_jax.errors import InputError

Kind = Literal["loss", "loglik", "equations"]


@dataclass(frozen=True)
class Model:
    """A function `(params, row)` and what to do with it. It stays callable."""

    function: Callable[[Any, Any], Any]
    kind: Kind

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                "The model must be a function (params, row) of one observation, not "
                f"{type(self.function).__name__}. The order is fit(model, init, data)."
            )

    def __call__(self, params: Any, row: Any) -> Any:
        return self.function(params, row)


def sign_of(kind: Kind) -> float:
    """The factor between the function as written and the form that is minimised."""
    return -1.0 if kind == "loglik" else 1.0


def loglik(function: Callable[[Any, Any], Any]) -> Model:
    """Mark `function(params, row)` as one observation's log-likelihood, to be maximised."""
    return Model(function, "loglik")


def equations(function: Callable[[Any, Any], Any]) -> Model:
    """Mark `function(params, row)` as estimating equations, to be solved for mean zero.

    It returns as many values as there are parameters: an array, a tuple of arrays and
    numbers, or a pytree shaped like `params`.
    """
    return Model(function, "equations")


def as_model(model: Any) -> Model:
    """A bare function is a loss."""
    return model if isinstance(model, Model) else Model(model, "loss")
