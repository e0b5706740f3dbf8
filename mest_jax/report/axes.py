"""What every plot shares. matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING

from mest_jax.errors import optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None" = None, size: tuple[float, float] = (6.4, 4.0)) -> "Axes":
    """The caller's axes, or those of a new figure."""
    if ax is not None:
        return ax
    return optional("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]


def plain(text: str) -> str:
    """The user's text, which matplotlib would read as a formula between dollar signs."""
    return text.replace("$", r"\$")
