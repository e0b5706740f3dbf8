"""One analysis, run by one process on all of the rows or by several on their own."""

import sys

import jax
import numpy as np
from helpers import logit, logit_data

import mest_jax as mx

X, y = logit_data(1501)
X[[3, 1400], 1] = np.nan
# Clusters run across every boundary between chunks, devices and processes.
DESIGN = {
    "cluster": np.array([f"g{k % 37}" for k in range(1501)]),
    "weights": 1 + np.arange(1501) % 3,
}


def fit(rows=slice(None), X=X, **options):
    design = {name: values[rows] for name, values in DESIGN.items()}
    return mx.fit(logit, np.zeros(3), (X[rows], y[rows]), missing="drop", **design, **options)


def figures(res, **options):
    boot = res.bootstrap(48, batch_size=16, **options)
    return np.vstack([res.estimate, res.se, res.influence()[::100], boot.replicates])


def refusal(call):
    try:
        call()
    except mx.InputError as error:
        return str(error)


if __name__ == "__main__":
    address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    own, everywhere = [slice(700), slice(700, None)][rank], {"devices": jax.devices()}
    whole = fit()
    whole.bootstrap(20, batch_size=16, checkpoint=f"{folder}/replicates.mest", **everywhere)
    np.savez(
        f"{folder}/{rank}.npz",
        rows=figures(fit(own, **everywhere), checkpoint=f"{folder}/rows.mest"),
        replicates=figures(whole, checkpoint=f"{folder}/replicates.mest", **everywhere),
        same_rows=refusal(lambda: fit(**everywhere)),
        one_fails=refusal(lambda: fit(own, fixed={"x": 0} if rank else None, **everywhere)),
        ready_made=refusal(lambda: mx.fit(mx.models.mean(), data=y[own], **everywhere)),
        other_seed=refusal(lambda: whole.bootstrap(9, seed=rank, **everywhere)),
    )
