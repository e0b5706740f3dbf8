"""Names for a function's values, from the estimates that they are made of."""

import copy
import re

import jax
import numpy as np

from mest_jax.problem.parameters import Layout

_UNNAMED = re.compile(r"g(\[[\d,]+\])*")


def inherited(layout: Layout, inner: Layout, slopes: np.ndarray, is_smooth: bool) -> Layout:
    """`layout`, in which each entry that is a function of one estimate has that estimate's name.

    That must hold for all entries, each with an estimate of its own. Keys that the function chose
    are kept, and `g[0]` still finds the first entry.

    Args:
        slopes: The function's Jacobian. Unless it `is_smooth`, a zero may be only local.
    """
    reads = slopes != 0
    sources = reads.argmax(1)
    if (reads.sum(1) != 1).any() or len(set(sources)) < len(sources):
        return layout
    if all(_UNNAMED.fullmatch(inner.names[j]) for j in sources):
        return layout
    is_elementwise = np.array_equal(sources, np.arange(inner.size))
    own, theirs = (x.unflatten(np.zeros(x.size)) for x in (layout, inner))
    is_unnamed = not isinstance(own, dict) and all(_UNNAMED.fullmatch(n) for n in layout.names)
    is_alike = jax.tree.structure(own) == jax.tree.structure(theirs)  # type: ignore[operator]
    if not ((is_unnamed or is_alike) if is_elementwise else (is_unnamed and is_smooth)):
        return layout
    renamed = copy.copy(layout)
    renamed.names = tuple(inner.names[j] for j in sources)
    return renamed
