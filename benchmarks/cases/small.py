"""Small data, where tracing and compiling are most of the cost."""

import subprocess
import sys

import numpy as np
import statsmodels.api as sm
from statsmodels.base.model import GenericLikelihoodModel

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import measured, row, timed, timed_peer

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(1000), rng.normal(size=(1000, 4))])
y = (X.sum(1) / 2 + rng.logistic(size=1000) > 0) * 1.0
"""
OURS = """
import jax.numpy as jnp
import mest_jax as mx
def loss(beta, row):
    eta = row[0] @ beta
    return jnp.logaddexp(0.0, eta) - row[1] * eta
res = mx.fit(loss, np.zeros(5), (X, y))
print(res.summary(), *res.estimate, *res.se, sep="\\n")
"""
THEIRS = """
import statsmodels.api as sm
res = sm.Logit(y, X).fit(disp=0, cov_type="HC0")
print(res.summary(), *res.params, *res.bse, sep="\\n")
"""


class GenericLogit(GenericLikelihoodModel):
    def loglikeobs(self, params):
        eta = self.exog @ params
        return self.endog * eta - np.logaddexp(0, eta)


def script():
    def run(text):
        printed = subprocess.check_output([sys.executable, "-c", DATA + text], text=True)
        return np.array(printed.split()[-10:], float).reshape(2, 5)

    ours, (theirs, _, seconds) = timed(lambda: run(OURS), 7), timed(lambda: run(THEIRS), 7)
    gap = np.abs((ours[0] - theirs) / theirs[1]).max()
    work = "A whole script: import, fit a logit of 1,000 rows, print"
    yield row(work, "statsmodels", 0.8, (*ours, 0), seconds, gap) | {"Peak, MB": ""}


def refit(n=1000, p=5):
    X, y = problems.simulate("logit", n, p, seed=10)
    ours = measured(lambda: mx.fit(problems.logit, np.zeros(p), (X, y)), 200)
    peers = {"Logit": (sm.Logit, 0.33), "GenericLikelihoodModel": (GenericLogit, 5)}
    for name, (model, target) in peers.items():
        theirs, seconds = timed_peer(
            lambda model=model: (
                model(y, X).fit(np.zeros(p), "newton", disp=0, cov_type="HC0").params
            ),
            20,
        )
        gap = np.abs((theirs - ours[0].estimate) / ours[0].se).max()
        yield row(
            f"Refit, logit, n = {n:,}, p = {p}", f"statsmodels {name}", target, ours, seconds, gap
        )


JOBS = {"script": script, "refit": refit}
