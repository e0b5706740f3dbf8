"""M- and Z-estimation on JAX: from a function of one row to estimates and uncertainty."""

from mest_jax.api import fit
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.hac import HAC
from mest_jax.problem.model import equations, loglik, moments
from mest_jax.results.bootstrap import Bootstrap
from mest_jax.results.estimate import Estimate
from mest_jax.results.jackknife import Jackknife
from mest_jax.results.result import Diagnosis, Result
from mest_jax.solvers.gradient_descent import GradientDescent
from mest_jax.solvers.lbfgs import LBFGS
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.newton import Newton
from mest_jax.solvers.optax_optimiser import Optax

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
    "equations",
    "fit",
    "loglik",
    "moments",
]
