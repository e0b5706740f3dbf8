"""Where a normal kernel density estimate is highest, closely enough to start from."""

import numpy as np

_CELLS_PER_BANDWIDTH = 8
_MOST_CONTENDERS = 16
_CONTENDING = 0.6  # A peak contends if it has this share of the highest binned density.
_BINNED_REACH, _EXACT_REACH = 5, 10  # Where the kernel is cut off, in bandwidths.


def highest_peak(y: np.ndarray, weights: np.ndarray | None, width: float) -> float:
    """A binned density finds the contenders, and the exact one picks among them."""
    step = width / _CELLS_PER_BANDWIDTH
    cells, mass = _binned(np.rint(y / step), weights)
    density = np.zeros(len(cells))
    reach = _BINNED_REACH * _CELLS_PER_BANDWIDTH
    for shift in range(-reach, reach + 1):
        at = np.minimum(np.searchsorted(cells, cells + shift), len(cells) - 1)
        kernel = np.exp(-((shift / _CELLS_PER_BANDWIDTH) ** 2) / 2)
        density += np.where(cells[at] == cells + shift, mass[at] * kernel, 0.0)
    padded = np.pad(density, 1)
    is_peak = (density >= padded[:-2]) | (np.diff(cells, prepend=-np.inf) > 1)
    is_peak &= (density >= padded[2:]) | (np.diff(cells, append=np.inf) > 1)
    peaks = np.flatnonzero(is_peak & (density > _CONTENDING * density.max()))
    points = cells[peaks[np.argsort(-density[peaks])][:_MOST_CONTENDERS]] * step
    if len(points) == 1:
        return float(points[0])
    return max(_climbed(y, weights, width, point) for point in points)[1]


def _binned(rounded: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of `rounded` in order, and the weight of each."""
    low = rounded.min()
    if rounded.max() - low > len(rounded):
        cells, places = np.unique(rounded, return_inverse=True)
        return cells, np.bincount(places, weights)
    mass = np.bincount((rounded - low).astype(np.intp), weights)
    return np.flatnonzero(mass) + low, mass[mass > 0]


def _climbed(
    y: np.ndarray, weights: np.ndarray | None, width: float, point: float
) -> tuple[float, float]:
    """The height and place after some steps of mean shift from `point`."""
    is_near = np.abs(y - point) < _EXACT_REACH * width
    near, own = y[is_near], 1.0 if weights is None else weights[is_near]
    for _ in range(20):
        pull = own * np.exp(-(((near - point) / width) ** 2) / 2)
        point += pull @ (near - point) / pull.sum()
    return float(pull.sum()), float(point)
