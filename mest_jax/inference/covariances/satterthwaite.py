"""Degrees of freedom `tr(W)^2 / tr(W^2)` for a combination c of the frame's coordinates.

W is the covariance of the clusters' terms `a_g' (s_g - M_g sum s)`, with
`a_g = (I - M_g)^-power' c`, if s_g has variance `M_g V`. For an objective V is the identity, and
this is Bell and McCaffrey's formula.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

# The forms have about p^4 / 4 entries.
_MAX_PARAMETERS = 32
_PARALLEL = 1 - 1e-12  # The cosine from which one contrast is a multiple of another.


class ClusterShares(NamedTuple):
    """Each cluster's M and its power of I - M, and V.

    Attributes:
        carrying: For GMM, from the frame of its procedure, in which those are, to the fit's.
    """

    shares: np.ndarray
    adjustments: np.ndarray
    variance: np.ndarray
    carrying: np.ndarray

    def __call__(self, contrasts: np.ndarray) -> np.ndarray:
        ratios = []
        for a, t, left, right in map(self._factors, contrasts):
            own, rest, small = np.vecdot(a, t), np.vecdot(left, right), right.T @ left
            squares = own @ (own + 2 * rest) + np.vdot(small, small.T)
            ratios.append((own + rest).sum() ** 2 / squares)
        return _in_range(np.array(ratios), len(self.shares))

    def summed(self, parameters: np.ndarray) -> "Forms | Known":
        """The same function, with nothing of any one cluster. `parameters` are their contrasts."""
        size = len(self.carrying)
        if size > _MAX_PARAMETERS:
            return Known(parameters, self(parameters))
        a, t, left, right = map(np.array, zip(*map(self._factors, np.eye(size)), strict=True))
        i, j = np.triu_indices(size)

        def folded(forms: np.ndarray) -> np.ndarray:
            return (forms[i, j] + forms[j, i]).reshape(len(i), -1) / (1 + (i == j))[:, None]

        own, rest = (folded(np.einsum("igk,jgk->ijg", *pair)) for pair in ((a, t), (left, right)))
        small = np.einsum("igk,jgl->ijkl", right, left, optimize=True)
        squares = own @ (own + 2 * rest).T + folded(small) @ folded(small.mT).T
        return Forms((own + rest).sum(1), squares, len(self.shares))

    def _factors(self, contrast: np.ndarray) -> tuple[np.ndarray, ...]:
        """W is `diag(vecdot(a, t)) + left @ right.T`; all four are linear in the contrast."""
        a = np.vecmat(contrast @ self.carrying, self.adjustments)
        m = np.vecmat(a, self.shares)
        spread = m @ self.variance
        t = (spread + np.matvec(self.shares, a @ self.variance)) / 2
        return a, t, np.hstack([m, t]), np.hstack([spread - t, -m])


class Forms(NamedTuple):
    """tr(W) and tr(W^2), as a linear and a quadratic form in the products `c_i c_j`, i <= j."""

    trace: np.ndarray
    squares: np.ndarray
    n_clusters: int

    def __call__(self, contrasts: np.ndarray) -> np.ndarray:
        i, j = np.triu_indices(contrasts.shape[1])
        products = contrasts[:, i] * contrasts[:, j]
        ratios = (products @ self.trace) ** 2 / np.vecdot(products @ self.squares, products)
        return _in_range(ratios, self.n_clusters)


class Known(NamedTuple):
    """Those of some contrasts and their multiples. Any other's are NaN."""

    contrasts: np.ndarray
    df: np.ndarray

    def __call__(self, contrasts: np.ndarray) -> np.ndarray:
        new, old = (
            x / np.linalg.norm(x, axis=1, keepdims=True) for x in (contrasts, self.contrasts)
        )
        cosines = np.nan_to_num(np.abs(new @ old.T))
        found = np.where(cosines.max(1) > _PARALLEL, self.df[cosines.argmax(1)], np.nan)
        return np.where(contrasts.any(1), found, 1.0)


Satterthwaite: TypeAlias = ClusterShares | Forms | Known


def _in_range(ratios: np.ndarray, n_clusters: int) -> np.ndarray:
    return np.clip(np.nan_to_num(ratios, nan=1.0), 1, n_clusters)
