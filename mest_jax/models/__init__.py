"""Ready-made models, for `mx.fit(mx.models.poisson("y ~ x * g"), data=table)`."""

from mest_jax.models.binary import logistic, probit
from mest_jax.models.categorical import multinomial, ordered
from mest_jax.models.causal import aipw, g_formula, horvitz_thompson, ipw
from mest_jax.models.censored import accelerated_failure_time, tobit
from mest_jax.models.clustered import gee
from mest_jax.models.continuous import beta, gamma, gaussian, linear, tweedie
from mest_jax.models.counts import negative_binomial, poisson, zero_inflated
from mest_jax.models.curves import emax, log_logistic, nonlinear
from mest_jax.models.custom import formula
from mest_jax.models.instruments import two_stage_least_squares
from mest_jax.models.location import bernoulli, correlation, mean, mode, ratio, variance
from mest_jax.models.measurement import misclassification, regression_calibration
from mest_jax.models.prediction import Prediction
from mest_jax.models.result import ModelResult
from mest_jax.models.robust import expectile, huber, quantile, tukey
from mest_jax.models.stacking import stack

__all__ = [
    "ModelResult",
    "Prediction",
    "accelerated_failure_time",
    "aipw",
    "bernoulli",
    "beta",
    "correlation",
    "emax",
    "expectile",
    "formula",
    "g_formula",
    "gamma",
    "gaussian",
    "gee",
    "horvitz_thompson",
    "huber",
    "ipw",
    "linear",
    "log_logistic",
    "logistic",
    "mean",
    "misclassification",
    "mode",
    "multinomial",
    "negative_binomial",
    "nonlinear",
    "ordered",
    "poisson",
    "probit",
    "quantile",
    "ratio",
    "regression_calibration",
    "stack",
    "tobit",
    "tukey",
    "tweedie",
    "two_stage_least_squares",
    "variance",
    "zero_inflated",
]
