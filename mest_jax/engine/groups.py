"""A kernel's sum over each of many groups of a fit's rows, such as clusters or small resamples.

Each group's rows are copied side by side, so that its sum is a matrix product.
"""

from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mest_jax.engine.passes import Kernel
from mest_jax.engine.rows import Rows
from mest_jax.engine.runtime import in_parallel
from mest_jax.engine.stack import Pool, Stack, side_by_side
from mest_jax.engine.store import power_of_two

# With fewer rows in a cluster, it is quicker to add up the rows' own values.
_FEWEST_ROWS = 8


class Groups:
    """Group g has the rows `order[edges[g]:edges[g + 1]]`, which must be whole and not empty.

    Args:
        counts: The observations at each place of `order`; by default, the rows' own.
        total: The weight at which a sum is a mean; by default, the whole sample's.
        is_kept: Whether to keep the copy for further sums.
    """

    def __init__(
        self,
        rows: Rows,
        order: np.ndarray,
        edges: np.ndarray,
        counts: np.ndarray | None = None,
        total: float | None = None,
        is_kept: bool = True,
    ) -> None:
        tile_rows = min(max(power_of_two(edges[-1] / len(edges) / 4), 16), 256)
        parts = rows.program, rows.consts, rows.columns, rows.sample, order, edges, rows.device
        pool = Pool(*parts, tile_rows, counts, total or rows.sample.n_obs)
        # A group too large for a stack is cut into pieces.
        cuts = np.union1d(edges, np.arange(0, edges[-1], pool.room.tiles * tile_rows))
        self._firsts, pool = np.searchsorted(cuts, edges[:-1]), pool._replace(edges=cuts)
        self._owners = np.searchsorted(edges, cuts[:-1], "right") - 1
        self._runs, self._device = pool.packed(np.arange(len(cuts) - 1)), rows.device
        build = partial(_stack, pool, self._runs)
        self._stack = cache(build) if is_kept else build

    @staticmethod
    def of_clusters(rows: Rows, is_kept: bool = True) -> "Groups | None":
        """None if `Rows.unit_sums` is the better way, or the only one."""
        if (clusters := rows.sample.clusters) is None or not suits_clusters(rows):
            return None
        return Groups(rows, *side_by_side(clusters), is_kept=is_kept)

    def sum(self, kernel: Kernel, *args: Any, shared: Any = (), under: Rows | None = None) -> Any:
        """`args` and the sums have a leading axis of groups. `shared` follow `args`.

        `under` is the same rows bound to another function, such as a smoothed one.
        """

        def run(k: int) -> Any:
            own = (np.asarray(arg)[self._owners[self._runs[k]]] for arg in args)
            stack = (
                self._stack(k)
                if under is None
                else self._stack(k).under(under.program, under.consts)
            )
            return stack.sum_batch(kernel, None, *own, shared=shared)

        def joined(*parts: np.ndarray) -> np.ndarray:
            sums = np.concatenate(parts)
            return sums if len(sums) == len(self._firsts) else np.add.reduceat(sums, self._firsts)

        return jax.tree.map(joined, *in_parallel(run, range(len(self._runs)), self._device))


def suits_clusters(rows: Rows) -> bool:
    return rows.is_whole and rows.sample.n_rows >= _FEWEST_ROWS * rows.sample.n_units


def _stack(pool: Pool, runs: list[np.ndarray], k: int) -> Stack:
    return Stack(pool, runs[k])
