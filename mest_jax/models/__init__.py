"""Ready-made models, for `mx.fit(mx.models.poisson("y ~ x * g"), data=table)`."""

from mest_jax.models.families.binary import logistic, probit
from mest_jax.models.families.categorical import multinomial, ordered
from mest_jax.models.families.causal import aipw, g_formula, horvitz_thompson, ipw
from mest_jax.models.families.censored import accelerated_failure_time, tobit
from mest_jax.models.families.continuous import beta, gamma, gaussian, linear, tweedie
from mest_jax.models.families.counts import negative_binomial, poisson, zero_inflated
from mest_jax.models.families.curves import emax, log_logistic, nonlinear
from mest_jax.models.families.gee import gee
from mest_jax.models.families.instruments import two_stage_least_squares
from mest_jax.models.families.location import bernoulli, correlation, mean, mode, ratio, variance
from mest_jax.models.families.measurement import misclassification, regression_calibration
from mest_jax.models.families.robust import expectile, huber, quantile, tukey
from mest_jax.models.prediction import Prediction
from mest_jax.models.recipes.custom import formula
from mest_jax.models.recipes.stacking import stack
from mest_jax.models.result import ModelResult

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
