"""The routes to a solution, and the switch by which tests and benchmarks choose among them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import StrEnum

from mest_jax.errors import InputError, listing
from mest_jax.types import PyTree


class Route(StrEnum):
    """docs/solvers.md describes each."""

    SUBSAMPLE = "subsample"
    FULL_NEWTON = "full-newton"
    BFGS = "bfgs"
    STRUCTURE = "structure"
    INTERIOR_POINT = "interior-point"
    GMM_SUMS = "gmm-sums"
    JOINT_STAGES = "joint-stages"
    VECTORISED = "vectorised"
    BROYDEN = "broyden"

    TRUST_REGION = "trust-region"
    GAUSS_NEWTON = "gauss-newton"
    RESTART = "restart"
    MULTISTART = "multistart"
    FIRST_ORDER = "first-order"
    CONTINUATION = "continuation"
    ANNEALING = "annealing"
    STAGES_IN_TURN = "stages-in-turn"
    ONE_STEP = "one-step"

    @property
    def is_enabled(self) -> bool:
        return self not in current().disabled


# Whatever one of these would have solved falls to the next route.
_SHORTCUTS = list(Route)[: list(Route).index(Route.TRUST_REGION)]


@dataclass(frozen=True)
class Settings:
    """Small limits let small data take the paths of large ones. None leaves it to the machine.

    Attributes:
        chunk_shape: The tiles in a chunk, and the rows in a tile.
        capacity, memory: The bytes of data that may stay on a device, and in a process.
        largest_copy: Memory-mapped data up to this many bytes are copied like any other.
        pack_tiles: The most tiles in one pack of `Segments`.
    """

    disabled: frozenset[str] = frozenset()
    chunk_shape: tuple[int, int] | None = None
    capacity: float | None = None
    memory: float | None = None
    largest_copy: int = 2**29
    pack_tiles: int = 4096
    seconds_between_saves: float = 2.0


_DEFAULTS = Settings()
_settings = ContextVar("settings", default=_DEFAULTS)
current = _settings.get


@contextmanager
def override(**changes: PyTree) -> Iterator[None]:
    """Change some `Settings` within a block, for this thread and the work that it hands out."""
    token = _settings.set(replace(current(), **changes))
    try:
        yield
    finally:
        _settings.reset(token)


def disable_routes(*names: str) -> AbstractContextManager[None]:
    """Within a `with` block, do without the named shortcuts; with no names, without all of them.

    The answers stay the same to the solver's tolerance. `Result.route` says which were taken.

    Example:
        >>> import mest_jax as mx
        >>> with mx.disable_routes("full-newton"):
        ...     print(mx.fit(lambda mean, y: (y - mean) ** 2, 0.0, [1, 2, 4, 9]).route)
        ('trust-region',)
    """
    if unknown := [repr(name) for name in names if name not in _SHORTCUTS]:
        raise InputError(
            f"{listing(unknown)} is no route that can be disabled: {listing(_SHORTCUTS, 20)}."
        )
    return override(disabled=current().disabled.union(names or _SHORTCUTS))
