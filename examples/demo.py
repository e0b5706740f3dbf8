"""A custom loss on real data: doctor visits in the RAND Health Insurance Experiment.

The data are in the public domain, and ship with statsmodels.
"""

import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import randhie

import mest_jax as mx

COVARIATES = ["lncoins", "idp", "physlm", "disea", "hlthp"]


def loss(params, row):
    """The Tweedie deviance of power 1.5, which suits skewed outcomes with many zeros."""
    log_mean = params["intercept"] + row[COVARIATES] @ params["slopes"]
    return row["mdvis"] * jnp.exp(-log_mean / 2) + jnp.exp(log_mean / 2)


visits = randhie.load_pandas().data
res = mx.fit(loss, {"intercept": 0, "slopes": np.zeros(5)}, visits, names={"slopes": COVARIATES})
print(res.summary(), end="\n\n")

boot = res.bootstrap(2000, seed=0)
print(boot.summary(), end="\n\n")

ratios = boot.transform(lambda params: jnp.exp(params["slopes"]), names=COVARIATES)
print("Ratios of expected visits:", ratios.summary(method="bca"), sep="\n")
