"""Damping leverage that comes from cancellation, as with weak instruments or a non-convex loss.

Along an eigenvector of a unit's share M of the Jacobian, the shares of all units sum to 1. If none
is negative, as in least squares, the unit's own share h reaches 1 only when it alone determines
that direction. Otherwise h passes through 1 whenever the others happen to cancel. So with N the
sum of the negative shares and `d = min(N, 1/2)`, the rest `r = 1 - |h|` is replaced, if below d, by

    d (4 + exp(5 (r - d) / d)) / 5,

which has no kink and stays above 4 d / 5. That is no change if N is 0, or if |h| is below 1/2.
"""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mest_jax.types import Array

_KNEE = 0.5
_BEND = 0.2
# Negative shares up to this sum are rounding error, and eigenvalues this close are one.
_NEGLIGIBLE = 1e-5
_SYMMETRY_TOL = 1e-12

Eigenvalue = TypeVar("Eigenvalue")


class Mode(NamedTuple, Generic[Eigenvalue]):
    """An eigenvalue of M, with bases of its subspace such that `left @ right` is the identity."""

    value: Eigenvalue
    left: np.ndarray
    right: np.ndarray

    def of(self, shares: np.ndarray) -> np.ndarray:
        """Other units' shares in this subspace."""
        return np.sum(self.left @ shares * self.right.T, axis=(1, 2)) / len(self.left)


def damped(
    share: np.ndarray, some: np.ndarray, others: Callable[[Mode[complex]], float]
) -> np.ndarray:
    """M with its eigenvalues damped.

    Args:
        some: The shares of a few other units, which often settle that N is large.
        others: The sum of the absolute shares of all rows outside the unit.
    """
    result = share
    for mode in _modes(share):
        size, sign = abs(mode.value.real), np.sign(mode.value.real)
        knee = _KNEE
        if sign > 0 and not mode.value.imag and np.abs(mode.of(some)).sum() + size < 2:
            knee = min((others(mode) + size - 1) / 2 - _NEGLIGIBLE, _KNEE)
        if knee <= max(1 - size, 0):
            continue
        slope = np.exp((1 - size - knee) / (_BEND * knee))
        limited = sign * (1 - knee * (1 - _BEND + _BEND * slope))
        # To first order about the real part, which keeps M continuous where eigenvalues meet.
        block, identity = mode.left @ share @ mode.right, np.eye(len(mode.left))
        change = (limited - slope * mode.value.real) * identity + (slope - 1) * block
        result = result + mode.right @ change @ mode.left
    return result.real


def split(
    matrix: np.ndarray, is_chosen: Callable[[complex], bool]
) -> tuple[Mode[Array], Mode[Array]]:
    """The subspace of the chosen eigenvalues and that of the rest, each with its block as value.

    A sorted Schur form separates them even if the matrix cannot be diagonalised.
    """
    from scipy.linalg import schur, solve_sylvester

    form, basis, count = schur(matrix, sort=lambda x, y=0.0: is_chosen(x + 1j * y))
    first, second = form[:count, :count], form[count:, count:]
    coupling = np.zeros((count, len(second)))
    if coupling.size:
        coupling = solve_sylvester(first, -second, -form[:count, count:])
    own, rest = basis[:, :count], basis[:, count:]
    return (
        Mode(first, own.conj().T - coupling @ rest.conj().T, own),
        Mode(second, rest.conj().T, own @ coupling + rest),
    )


def _modes(share: np.ndarray) -> Iterator[Mode[complex]]:
    """Those whose real part is beyond the knee."""
    if np.abs(share - share.T).max() <= _SYMMETRY_TOL:
        values, axes = np.linalg.eigh(share)
        for k in np.flatnonzero(np.abs(values) > _KNEE):
            yield Mode(values[k], axes.T[[k]], axes[:, [k]])
        return
    values = np.linalg.eigvals(share)
    pending = np.abs(values.real) > _KNEE
    while pending.any():
        group = pending & (np.abs(values - values[pending][0]) < _NEGLIGIBLE)
        pending &= ~group
        value = values[group].mean()
        is_real = abs(value.imag) < _NEGLIGIBLE

        def is_member(z: complex, group: np.ndarray = group) -> bool:
            return bool(group[np.abs(values - z).argmin()])

        mode, _ = split(share if is_real else share + 0j, is_member)
        if len(mode.left):
            yield Mode(value.real if is_real else value, mode.left, mode.right)
