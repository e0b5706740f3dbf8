"""Damage that shows in replicates which have no checksums, without their model.

A changed digit does not show. A job that resumes therefore checks each one against the model.
"""

import numpy as np

from mest_jax.storage.container import Entries

_REPLICATES_FOR_A_RATE = 200
_SHORTEST_RUN = 8
_BEYOND_CHANCE = 1e-12
# The least change to the leading byte of a float64 multiplies it by 2^16.
_STRAY = 1e4
_NEARLY_ZERO = 1e-12


def signs_of_damage(header: Entries, blocks: list[Entries]) -> list[str]:
    """What no job could have written, in words."""
    plan, subject = header["plan"], header["subject"]
    close, points = header["identity"]["close"], header["identity"]["points"]
    is_untransformed = np.array_equal(points, close["transform"])
    found = {
        "its two copies of the estimate differ": (
            is_untransformed and not np.array_equal(subject["estimate"], close["estimate"])
        ),
        "its replicates are misnumbered": not all(_is_in_order(block, plan) for block in blocks),
        "its replicates contradict their outcomes": not all(map(_has_its_outcomes, blocks)),
    }
    centres = {
        "parameters": close["estimate"],
        "estimates": subject["estimate"],
        "errors": subject["studentizing_error"],
    }
    for key, centre in centres.items():
        tables = [_table(blocks, size, key) for size in {block["size"] for block in blocks}]
        tables = [table for table in tables if table.size]
        found[f"a stretch of its {key} is zeroed"] = any(_has_zeroed_run(t, centre) for t in tables)
        if key == "parameters":
            found["a value is out of all proportion"] = any(_has_stray(t, points) for t in tables)
    return [words for words, holds in found.items() if holds]


def _table(blocks: list[Entries], size: int, key: str) -> np.ndarray:
    """In order of number. In order of writing, replicates that were slow to solve lie together."""
    blocks = [block for block in blocks if block["size"] == size]
    first = np.unique(np.concatenate([block["numbers"] for block in blocks]), return_index=True)[1]
    if not any(key in block for block in blocks):
        return np.empty(0)
    return np.concatenate([block.get(key, block["parameters"]) for block in blocks])[first]


def _is_in_order(block: Entries, plan: Entries) -> bool:
    others = _REPLICATES_FOR_A_RATE * (plan["rate"] in (None, "estimate"))
    limit = plan["reps"] if block["size"] == plan["size"] else others
    edges = np.r_[-1, block["numbers"], limit]
    return bool((edges[1:] > edges[:-1]).all())


def _has_its_outcomes(block: Entries) -> bool:
    outcomes, parameters = block["outcomes"], block["parameters"]
    has_failed = np.isin(outcomes, (1, 2)) & np.isnan(parameters).all(1)
    return bool(np.where(outcomes == 0, np.isfinite(parameters).all(1), has_failed).all())


def _has_zeroed_run(table: np.ndarray, centre: np.ndarray) -> bool:
    """Replicates are independent, so the zeros elsewhere say how long a run of them can be."""
    is_zero, width = table == 0, table.shape[1]
    edges = np.flatnonzero(np.diff(is_zero.ravel(), prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return False
    start, stop = edges[np.diff(edges).argmax()]
    inside = np.bincount(np.arange(start, stop) % width, minlength=width)
    shares = (is_zero.sum(0) - inside + 1) / (len(table) - inside + 1)
    logs = inside * np.log(np.where(np.abs(centre) < _NEARLY_ZERO, 1, shares))
    # A replicate's entries may well vanish together.
    log_chance = logs.min() if start % width == stop % width == 0 else logs.sum()
    return stop - start >= _SHORTEST_RUN and log_chance + np.log(table.size / _BEYOND_CHANCE) < 0


def _has_stray(table: np.ndarray, around: np.ndarray) -> bool:
    """Whether a value dwarfs all others of its column, and the points `around` the estimate."""
    sizes = np.sort(np.nan_to_num(np.abs(np.vstack([table, around]))), axis=0)
    return bool(((sizes[-1] / _STRAY > sizes[-2]) & (sizes[-2] > _NEARLY_ZERO)).any())
