"""What a reader needs to know of how a function was treated."""

from mest_jax.engine.graphs.graph import UNREAD
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing import closures
from mest_jax.errors import listing
from mest_jax.solvers.solution import NonsmoothFit

# Ties are worth a note once they widen a standard error by this factor.
_NOTICEABLE = 1.1


def remarks(rows: Rows, nonsmooth: NonsmoothFit | None) -> list[str]:
    """`rows` are under the function as the user wrote it."""
    notes = [] if nonsmooth is None else _of_breaks(nonsmooth)
    if lengths := closures.summed_over(rows.program, rows.consts):
        notes.append(
            f"The function meets {max(lengths):,} values from its closure, which count as "
            f"known exactly, as simulation draws may. {closures.TWO_SAMPLES}"
        )
    if UNREAD in rows.program.primitives:
        notes.append(
            "This version of JAX hides the function's operations, so it was checked on its values "
            "alone: an index past the end of an array, or data in its closure, would go unnoticed. "
            "Upgrade mest_jax."
        )
    return notes


def _of_breaks(nonsmooth: NonsmoothFit) -> list[str]:
    notes = []
    if len(nonsmooth.bandwidths):
        notes.append(
            "The function has kinks. The bread is the derivative of the expected score, from a "
            f"normal kernel of bandwidth {listing([f'{h:.3g}' for h in nonsmooth.bandwidths], 4)} "
            "(Hall-Sheather rule, in the units of each kink's argument)."
        )
    if nonsmooth.measured is not None:
        cause = (
            f"Derivatives miss part of the slope, because of {listing(nonsmooth.measured)}."
            if nonsmooth.measured
            else "The function has kinks close together, or bends as sharply as a kink."
        )
        notes.append(f"{cause} The bread is the score's real change over a few standard errors.")
    if not nonsmooth.is_unique:
        notes.append(
            "The solution is not unique: a small region fits equally well. This is inside it."
        )
    if nonsmooth.for_ties > _NOTICEABLE and nonsmooth.measured is None:
        notes.append(
            "Many observations are tied on a kink, so the estimate moves in steps. The standard "
            "errors allow for one step, and err on the large side."
        )
    return notes
