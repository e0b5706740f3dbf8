"""Parameters: a pytree for the user, a named flat vector for everything else."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.problem.pytrees import Flat, flatten, in_order_of
from mest_jax.types import Bounds, Fixed, Names, PyTree

MAX_PARAMETERS = 10_000
_INSET = 0.1  # The share of its room by which a start on a bound moves inwards.


class Layout:
    """The mapping between a pytree of arrays and a flat vector with names."""

    def __init__(
        self, tree: Flat, shapes: list[tuple[int, ...]], names: Names | None = None
    ) -> None:
        self._tree = tree._replace(leaves=[])
        self._shapes = shapes
        self._ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
        self.size: int = self._ends[-1]
        if self.size > MAX_PARAMETERS:
            raise InputError(
                f"There are {self.size:,} parameters; the limit is {MAX_PARAMETERS:,}, because "
                "the Hessian and the covariance are dense p-by-p matrices."
            )
        self.positional = [
            f"{name}[{','.join(map(str, index))}]" if shape else name
            for name, shape in zip(tree.names, shapes, strict=True)
            for index in np.ndindex(shape)
        ]
        self.names: tuple[str, ...] = self._renamed(names)

    def unflatten(self, vector: np.ndarray | jax.Array) -> PyTree:
        """The pytree of a NumPy or JAX vector."""
        if self._shapes == [vector.shape]:
            return self._tree.rebuild([vector])
        spans = zip([0, *self._ends], self._ends, self._shapes, strict=False)
        return self._tree.rebuild(
            vector[start:end].reshape(shape) if shape else vector[start]
            for start, end, shape in spans
        )

    def flatten(self, params: PyTree, what: str) -> np.ndarray:
        """The flat vector of `params`, which is a pytree of this layout or already flat."""
        tree = flatten(in_order_of(params, self.unflatten(np.zeros(self.size))), "theta")
        arrays = [_numbers(leaf, what) for leaf in tree.leaves]
        same_tree = tree.names == self._tree.names and [a.shape for a in arrays] == self._shapes
        already_flat = not isinstance(params, dict) and (
            (len(arrays) == 1 and arrays[0].ndim <= 1) or all(a.ndim == 0 for a in arrays)
        )
        if not same_tree and not (already_flat and sum(a.size for a in arrays) == self.size):
            raise InputError(
                f"{what} must be shaped like init, or be a flat vector of {self.size} numbers."
            )
        return np.concatenate([a.ravel() for a in arrays])

    def positions(self, name: str | int, what: str) -> list[int]:
        """Where an element, a leaf or a branch of the tree lies in the flat vector."""
        name = str(name)
        if name in self.names:
            return [self.names.index(name)]
        found = self._branch(name)
        if not found:
            raise InputError(
                f"{what} names {name!r}, which is not a parameter. "
                f"The parameters are {listing(self.names)}."
            )
        return found

    def position(self, name: str | int) -> int:
        """Where one parameter lies, given its name or its place in the flat vector."""
        if isinstance(name, int | np.integer) and -self.size <= name < self.size:
            return int(name) % self.size
        found = self.positions(name, "The argument")
        if len(found) > 1:
            raise InputError(
                f"{name!r} is {len(found)} parameters. Name one, such as {self.names[found[0]]!r}."
            )
        return found[0]

    def extended(self, count: int, name: str) -> "Layout":
        """A flat vector of these parameters and `count` more, which keeps their names."""
        longer, extra = copy.copy(self), [f"({name} {k})" for k in range(count)]
        longer.size = self.size + count
        longer._tree, longer._shapes = Flat([name], []), [(longer.size,)]
        longer._ends = [longer.size]
        longer.positional, longer.names = [*self.positional, *extra], (*self.names, *extra)
        return longer

    def _branch(self, name: str) -> list[int]:
        prefixes = (f"{name}[", f"{name}.")
        return [j for j, n in enumerate(self.positional) if n == name or n.startswith(prefixes)]

    def _renamed(self, names: Names | None) -> tuple[str, ...]:
        result = list(self.positional)
        if isinstance(names, Mapping):
            groups = [(self._branch(str(key)), new, repr(key)) for key, new in names.items()]
        else:
            groups = [] if names is None else [(list(range(self.size)), names, "init")]
        for positions, new, owner in groups:
            new = [new] if isinstance(new, str) else list(new)
            if len(new) != len(positions):
                raise InputError(
                    f"names has {len(new)} entries for the {len(positions)} parameters of {owner}."
                )
            for j, name in zip(positions, new, strict=True):
                result[j] = str(name)
        repeated = [name for name, count in Counter(result).items() if count > 1]
        if repeated:
            raise InputError(f"Parameter names must differ; repeated: {listing(repeated)}.")
        return tuple(result)


@dataclass(frozen=True)
class Parameters:
    """The start point and the constraints, as flat vectors."""

    layout: Layout
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    free: np.ndarray

    def extended(self, start: np.ndarray, more: np.ndarray, name: str) -> "Parameters":
        """These parameters from a new start, and free ones that start at `more`."""
        unbounded = np.full(len(more), np.inf)
        return Parameters(
            self.layout.extended(len(more), name),
            np.r_[start, more],
            np.r_[self.lower, -unbounded],
            np.r_[self.upper, unbounded],
            np.r_[self.free, unbounded > 0],
        )

    def admissible(self, point: np.ndarray) -> np.ndarray:
        """`point` with the fixed values in place, moved strictly inside the bounds."""
        return np.where(self.free, _inside(point, self.lower, self.upper), self.start)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def read_parameters(
    init: PyTree,
    names: Names | None = None,
    bounds: Bounds | None = None,
    fixed: Fixed | None = None,
) -> Parameters:
    """Check `init` and the arguments that refer to it."""
    tree = flatten(init, "theta")
    arrays = [_numbers(leaf, "init") for leaf in tree.leaves]
    if not sum(a.size for a in arrays):
        raise InputError("init holds no parameters. Pass start values, such as np.zeros(3).")
    layout = Layout(tree, [a.shape for a in arrays], names)
    start = np.concatenate([a.ravel() for a in arrays])
    lower, upper = _read_bounds(layout, bounds)
    start = _inside(start, lower, upper)
    free = lower < upper
    for j, value in read_fixed(layout, fixed).items():
        if not lower[j] <= value <= upper[j]:
            raise InputError(f"{layout.names[j]} is fixed at {value}, outside its bounds.")
        start[j], free[j] = value, False
    if not free.any():
        raise InputError("Every parameter is fixed, so there is nothing to estimate.")
    return Parameters(layout, start, lower, upper, free)


def read_fixed(layout: Layout, fixed: Fixed | None) -> dict[int, float]:
    """Turn `{name: value}` into `{position: value}`."""
    if fixed is None:
        return {}
    if not isinstance(fixed, Mapping):
        raise InputError('fixed must be a dict of values by name, such as {"theta[0]": 0.0}.')
    result: dict[int, float] = {}
    for name, value in fixed.items():
        positions = layout.positions(name, "fixed")
        values = _spread(_numbers(value, "fixed"), len(positions), f"fixed[{name!r}]")
        result.update(zip(positions, values.tolist(), strict=True))
    return result


def _read_bounds(layout: Layout, bounds: Bounds | None) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
    if isinstance(bounds, Mapping):
        groups = [(layout.positions(name, "bounds"), pair) for name, pair in bounds.items()]
    else:
        groups = [] if bounds is None else [(list(range(layout.size)), bounds)]
    # The narrowest name wins, whatever the order typed.
    for positions, pair in sorted(groups, key=lambda group: -len(group[0])):
        is_pair = isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
        # SciPy's list of (low, high) pairs would be misread when there are two parameters.
        if not is_pair or (isinstance(pair, list) and any(np.ndim(side) for side in pair)):
            raise InputError(
                "bounds must be a tuple (low, high), or a dict of such tuples by name, "
                'such as {"sigma": (0, None)}.'
            )
        for target, side, open_end in zip((lower, upper), pair, (-np.inf, np.inf), strict=True):
            side = open_end if side is None else _numbers(side, "bounds", infinite=True)
            target[positions] = _spread(np.asarray(side), len(positions), "A bound")
    empty = (lower > upper) | np.isposinf(lower) | np.isneginf(upper)
    if empty.any():
        crossed = [layout.names[j] for j in np.flatnonzero(empty)]
        raise InputError(f"The bounds of {listing(crossed)} leave no value between them.")
    return lower, upper


def _inside(point: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Move values on or past a bound inwards, since functions are often undefined there."""
    point = point.copy()
    for bound, direction in ((lower, 1.0), (upper, -1.0)):
        out = direction * (point - bound) <= 0
        room = np.minimum(upper[out] - lower[out], np.maximum(np.abs(bound[out]), 1.0))
        point[out] = bound[out] + direction * _INSET * room
    return point


def _spread(values: np.ndarray, size: int, what: str) -> np.ndarray:
    if values.size not in (1, size):
        raise InputError(f"{what} has {values.size} values for {size} parameters.")
    return np.broadcast_to(values.ravel(), size)


def _numbers(value: object, what: str, infinite: bool = False) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{what} is being traced; fit cannot run under jit, vmap or grad.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{what} holds a list with entries of unequal shape.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, not {value!r}.")
    array = array.astype(np.float64)
    if np.isnan(array).any() or (not infinite and np.isinf(array).any()):
        raise InputError(f"{what} holds a value that is not finite.")
    return array
