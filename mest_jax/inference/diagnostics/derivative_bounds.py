"""Searching a ball around the estimate for the largest second and third derivatives.

Each walker holds a point and a unit direction v. Power iteration turns v, and the point climbs
the gradient of the quantity sought. Every value met is attained, so the results are lower bounds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mest_jax.engine.rows.directional import along_lines
from mest_jax.runtime.scope import in_parallel, workers
from mest_jax.solvers.linalg import TINY
from mest_jax.solvers.system import System

_WALKERS = 16
_STRIDES = 1.5 * 0.85 ** np.arange(24)
_TURNS = 12
_ROWS_FOR_THREADS = 4096
_HESSIAN_ROUNDING = 1e-12

_Guidance = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Landscape:
    """The objective around `centre`, over the free parameters.

    Attributes:
        axes: The Hessian's eigenvectors at the centre, as rows, by increasing eigenvalue.
    """

    system: System
    centre: np.ndarray
    axes: np.ndarray

    def third(self, radius: float) -> float:
        """The largest operator norm of the third derivatives; infinite if one is not finite."""

        def guide(v: np.ndarray, _: np.ndarray, third: np.ndarray, fourth: np.ndarray) -> _Guidance:
            sign = np.where(np.vecdot(third, v) < 0, -1.0, 1.0)[:, None]
            # Keeping part of the old direction stops the iteration from cycling.
            return third, sign * _unit(third) + v / 2, sign * fourth

        return max(self._climb(radius, guide))

    def second(self, radius: float) -> float:
        """The largest norm of the Hessian."""
        return max(self._climb(radius, lambda v, hessian, third, _: (hessian, hessian, third)))

    def secant(self, radius: float) -> float:
        """The largest `|H(x) - H(centre)| / |x - centre|`, which also sees the Hessian jump."""
        shares = np.linspace(1 / _WALKERS, 1, _WALKERS)[:, None]
        centres = np.tile(self.centre, (_WALKERS, 1))
        largest = 0.0
        for offsets in (self._directions(), -self._directions()[::-1], self._directions() * shares):
            points, v = self.system.clip(self.centre + radius * offsets), self._directions()
            for _ in range(_TURNS):
                here = self._along(centres, v)[0]
                change = self._along(points, v)[0] - here
                change[np.abs(change) <= _HESSIAN_ROUNDING * np.abs(here).max()] = 0
                slopes = np.linalg.norm(change, axis=1) / np.linalg.norm(points - centres, axis=1)
                largest, v = max(largest, _worst(slopes)), _unit(change + TINY * v)
        return largest

    def _climb(self, radius: float, guide: Callable[..., _Guidance]) -> Iterator[float]:
        """`guide` gives a vector whose norm is sought, the next direction, and the way up."""
        v = self._directions()
        offsets = v * np.resize([1.0, 1.0, 0.5, -1.0], _WALKERS)[:, None]
        offsets[-1] = 0
        for stride in (*_STRIDES, *[0.0] * _TURNS):
            points = self.system.clip(self.centre + radius * offsets)
            sought, turned, uphill = guide(v, *self._along(points, v))
            yield _worst(np.linalg.norm(sought, axis=1))
            if not np.isfinite(sought).all() or not (sought.any() or uphill.any()):
                return
            # A trace of the old direction remains, in case the new one is zero.
            v, offsets = _unit(turned + TINY * v), offsets + stride * _unit(uphill)
            offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1)

    def _directions(self) -> np.ndarray:
        """The extreme axes in both senses, and then random ones."""
        ends = self.axes[[0, 0, -1, -1]] * np.array([[1], [-1], [1], [-1]])
        others = np.random.default_rng(0).normal(size=(_WALKERS - len(ends), len(self.centre)))
        return np.vstack([ends, _unit(others)])

    def _along(self, points: np.ndarray, directions: np.ndarray) -> list[np.ndarray]:
        system, rows = self.system, self.system.rows
        compiled = rows.program.compiled(along_lines)

        def run(own: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return np.array(compiled(rows.consts, rows.chunks[0], system.base, system.free, *own))

        is_long = rows.sample.n_rows >= _ROWS_FOR_THREADS
        parts = math.gcd(workers(rows.device), _WALKERS) if is_long else 1
        shares = [*zip(np.split(points, parts), np.split(directions, parts), strict=True)]
        return list(np.hstack([*in_parallel(run, shares, rows.device)]))


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Rows of length 1, or 0 where a row has no direction."""
    vectors = np.nan_to_num(vectors / np.abs(vectors).max(1, keepdims=True))
    return np.nan_to_num(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _worst(values: np.ndarray) -> float:
    return float(values.max()) if np.isfinite(values).all() else np.inf
