"""M- and Z-estimation on JAX: from a function of one row to estimates and uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING

from mest_jax.api import fit
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.covariances.hac import HAC
from mest_jax.loading import load
from mest_jax.problem.model import equations, loglik, moments
from mest_jax.results.bootstrap import Bootstrap
from mest_jax.results.estimate import Estimate
from mest_jax.results.jackknife import Jackknife
from mest_jax.results.result import Diagnosis, Result
from mest_jax.runtime.settings import disable_routes
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.methods.gradient_descent import GradientDescent
from mest_jax.solvers.methods.lbfgs import LBFGS
from mest_jax.solvers.methods.newton import Newton
from mest_jax.solvers.methods.optax_optimiser import Optax

if TYPE_CHECKING:
    from mest_jax import models, studies
    from mest_jax.batch import estimate, fit_many
    from mest_jax.models import formula, stack

__all__ = [
    "HAC",
    "LBFGS",
    "Bootstrap",
    "Diagnosis",
    "Estimate",
    "EstimationError",
    "GradientDescent",
    "InputError",
    "Jackknife",
    "Newton",
    "Optax",
    "Result",
    "Trace",
    "disable_routes",
    "equations",
    "estimate",
    "fit",
    "fit_many",
    "formula",
    "load",
    "loglik",
    "models",
    "moments",
    "stack",
    "studies",
]

# These load on first use, which keeps a plain fit quick to start.
_MODULES = ("models", "studies")
_HOMES = {"estimate": "batch", "fit_many": "batch", "formula": "models", "stack": "models"}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"mest_jax.{name}")
    if name in _HOMES:
        return getattr(import_module(f"mest_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mest_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
