"""Whether a function's derivative describes how it changes within a standard error.

The delta method needs that, and autodiff does not promise it: it sees no jump, no kink beside the
point, and nothing behind `stop_gradient` or a custom rule. So the function is followed along lines
through the estimate, drawn so that every combination of the parameters moves by about its own
standard error. Smooth curvature passes, as it does in a function that is never checked.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import proof
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing import compile_cache
from mest_jax.inference.covariances.meat import correlation_root
from mest_jax.inference.linearised import Linearised

_LINES = 64
_STEPS = 16
# Slopes grow without limit at the edge of a domain, so points this near to it are left out.
_MARGIN = 2
_BLOCK_ENTRIES = 2**22
# Rows are checked this many at a time; thousands of entries get fewer lines, and a coarser reach.
_MANY_ENTRIES = 2**14
# In standard errors of the function: a change that its slopes do not add up to, a sudden change
# of slope, and opposite slopes, as on the two sides of a cone.
_MAX_MISS, _MAX_KINK, _MAX_TURN = 0.05, 0.2, 0.5
# This share of the lines crosses a break that is 1 to 1.3 standard errors away.
_SHARE = 0.25
_ROUNDING = 1e-10  # As a share of the function's value.


def misjudged(
    fit: Linearised, meat: np.ndarray, function: Callable[[jax.Array], jax.Array], se: np.ndarray
) -> np.ndarray:
    """The entries of a function of all parameters for which the derivative misleads."""
    return _misjudged(fit, meat, compile_cache.jit(partial(_along, function)), se)


def misjudged_rows(fit: Linearised, meat: np.ndarray, rows: Rows, se: np.ndarray) -> np.ndarray:
    """The same for a function of each row, whose standard errors `se` are rows by outputs."""
    graph, size = rows.program.graph, rows.program.size
    result = np.zeros(se.shape, bool)
    if not proof.unproved(graph, [graph.inputs[rows.program.n_consts]]):
        return result

    def evaluate(some: Rows, points: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return some.by_column(_along_in_rows, points[:, :size], moves[:, :size]).swapaxes(-1, -2)

    for block in np.array_split(np.arange(len(se)), se.size // _MANY_ENTRIES + 1):
        found = _misjudged(fit, meat, partial(evaluate, rows.take(block)), se[block].ravel())
        result[block] = found.reshape(len(block), -1)
    return result


def _along(
    function: Callable[[jax.Array], jax.Array], points: jax.Array, moves: jax.Array
) -> jax.Array:
    """Values and slopes. A custom rule's own value is not taken on trust either."""
    function = jax.vmap(function)
    return jnp.stack([function(points), jax.jvp(function, (points,), (moves,))[1]])


def _along_in_rows(tile: Tile, points: jax.Array, moves: jax.Array) -> jax.Array:
    return _along(tile.outputs, points, moves)


def _misjudged(
    fit: Linearised,
    meat: np.ndarray,
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    se: np.ndarray,
) -> np.ndarray:
    if not (np.isfinite(meat).all() and meat.any()):
        return np.zeros(len(se), bool)
    theta, faults = fit.estimate, []
    moves, radius = _lines(meat, _LINES if len(se) < _MANY_ENTRIES // 4 else _LINES // 8)
    times = np.arange(-_STEPS - _MARGIN, _STEPS + _MARGIN + 1) / _STEPS
    at_once = np.clip(_BLOCK_ENTRIES // (len(times) * max(len(se), len(theta))), 1, len(moves))
    for some in (moves @ fit.right.T).reshape(-1, 2 ** int(np.log2(at_once)), len(theta)):
        points = theta + times[:, None, None] * some
        found = evaluate(np.vstack(points), np.tile(some, (len(times), 1)))
        found = np.asarray(found).reshape(2, len(times), len(some), -1)
        is_allowed = ((fit.lower <= points) & (points <= fit.upper)).all(-1)
        is_known = np.isfinite(found).all(0) & is_allowed[..., None]
        is_known = np.lib.stride_tricks.sliding_window_view(is_known, 2 * _MARGIN + 1, 0).all(-1)
        values, slopes = np.where(is_known, found[:, _MARGIN:-_MARGIN], np.nan)
        faults.append(_is_faulty(values, slopes, radius, se))
    return np.vstack(faults).mean(0) > _SHARE


def _lines(meat: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Fixed steps with the covariance `meat`, and their common length in standard errors."""
    root = np.sqrt(np.abs(meat.diagonal()))[:, None] * correlation_root(meat)
    lines = np.random.default_rng(0).normal(size=(count, root.shape[1]))
    radius = root.shape[1] ** 0.5
    return radius * lines / np.linalg.norm(lines, axis=1, keepdims=True) @ root.T, radius


def _is_faulty(values: np.ndarray, slopes: np.ndarray, radius: float, se: np.ndarray) -> np.ndarray:
    """From arrays of times by lines by entries, which are NaN outside the function's domain."""

    def largest(parts: np.ndarray) -> np.ndarray:
        return np.fmax.reduce(parts, initial=0.0)

    changes, rounding = values - values[_STEPS], _ROUNDING * np.abs(values[_STEPS])
    scale = np.fmax(np.fmax(largest(np.abs(slopes)), largest(np.abs(changes))), se) + rounding
    misses = np.nan_to_num(np.diff(values, axis=0) - (slopes[1:] + slopes[:-1]) / (2 * _STEPS))
    outwards = np.vstack([misses[_STEPS:].cumsum(0), misses[_STEPS - 1 :: -1].cumsum(0)])
    kinks = np.diff(slopes, 3, axis=0) / 2
    near = slopes[np.abs(np.arange(-_STEPS, _STEPS + 1)) * radius <= _STEPS] / radius
    turn = np.minimum(largest(near), largest(-near))
    return (
        (largest(np.abs(outwards)) > _MAX_MISS * scale)
        | (largest(np.abs(kinks)) > _MAX_KINK * scale)
        | (turn > _MAX_TURN * se + rounding)
    )
