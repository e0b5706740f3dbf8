"""A batch of replicates as equations to solve. A smaller resample is summed over its own rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mest_jax.engine.groups import Groups
from mest_jax.engine.passes import Kernel
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers.system import System


@dataclass(frozen=True)
class _OnOwnRows(System):
    """Its `counts` are `Groups`."""

    def sum(self, kernel: Kernel, theta: Any, *args: Any) -> Any:
        if theta.ndim == 1:
            return super().sum(kernel, theta, *args)
        return self.counts.sum(kernel, self.full(theta), *args, under=self.rows)


def system_of(solved: System, scheme: Scheme, numbers: np.ndarray) -> System:
    if not has_own_rows(scheme):
        return replace(solved, counts=scheme.counts(numbers))
    return replace(_OnOwnRows(**solved.parts), counts=own_rows(scheme, numbers))


def has_own_rows(scheme: Scheme) -> bool:
    return scheme.size < scheme.population and scheme.rows.is_whole


def own_rows(scheme: Scheme, numbers: np.ndarray, total: float | None = None) -> Groups:
    counts = np.asarray(scheme.counts(numbers))
    places, starts = np.flatnonzero(counts != 0), counts.shape[1] * np.arange(len(counts) + 1)
    edges = np.searchsorted(places, starts)
    order = places - np.repeat(starts[:-1], np.diff(edges))
    return Groups(scheme.rows, order, edges, counts.ravel()[places], total)
