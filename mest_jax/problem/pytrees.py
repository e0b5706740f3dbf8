"""Pytrees as users mean them: dicts keep their order, and a list of numbers is a vector."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.types import PyTree


class Flat(NamedTuple):
    """The leaves of a tree with their names, and the way back."""

    names: list[str]
    leaves: list[PyTree]
    shape: "_Shape" = None

    def rebuild(self, leaves: Iterable[PyTree]) -> PyTree:
        return _built(self.shape, iter(leaves))


class _Node(NamedTuple):
    structure: PyTree
    children: list["_Shape"]

    def __reduce__(self) -> tuple[object, ...]:
        # The user's own class may be one that plain pickle cannot find by name.
        return _unpickled, (cloudpickle.dumps(tuple(self)),)


# A dict, any other node, or a leaf.
_Shape: TypeAlias = dict[Hashable, "_Shape"] | _Node | None


def _unpickled(stored: bytes) -> _Node:
    return _Node(*cloudpickle.loads(stored))


def _built(shape: _Shape, leaves: Iterator[PyTree]) -> PyTree:
    if shape is None:
        return next(leaves)
    if isinstance(shape, dict):
        return {key: _built(part, leaves) for key, part in shape.items()}
    return jax.tree.unflatten(shape.structure, [_built(part, leaves) for part in shape.children])


def is_list_of_numbers(node: PyTree) -> bool:
    """True for lists, nested or not, of scalars."""
    if not isinstance(node, list) or not node:
        return False
    first = node[0]
    return first is None or np.isscalar(first) or is_list_of_numbers(first)


def flatten(
    tree: PyTree, root: str, is_leaf: Callable[[PyTree], bool] = is_list_of_numbers
) -> Flat:
    """Flatten `tree`. Leaves are named `root`, `root[0]`, `key` or `key.inner`."""
    names: list[str] = []
    leaves: list[PyTree] = []

    def visit(node: PyTree, name: str) -> _Shape:
        def field(key: PyTree) -> str:
            return f"{name}.{key}" if name else str(key)

        if isinstance(node, dict):
            return {key: visit(child, field(key)) for key, child in node.items()}
        if is_leaf(node) or jax.tree_util.all_leaves([node]):
            names.append(name or root)
            leaves.append(node)
            return None
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        parts = [
            visit(child, field(key.name) if hasattr(key, "name") else f"{name or root}{key}")
            for (key,), child in children
        ]
        return _Node(structure, parts)

    shape = visit(tree, "")
    found = leaves.copy()
    leaves.clear()  # `visit` refers to itself, so it would keep the data alive.
    return Flat(names, found, shape)


def flatten_values(output: PyTree) -> tuple[Flat, jax.Array]:
    """A function's traced output as a tree of arrays, and as one float vector."""

    def is_vector(node: PyTree) -> bool:
        return isinstance(node, list) and all(getattr(x, "shape", None) == () for x in node)

    tree = flatten(output, "g", is_vector)
    leaves = [jnp.asarray(leaf, float) for leaf in tree.leaves]
    if not sum(leaf.size for leaf in leaves):
        raise InputError("The function returned nothing. Is its return statement missing?")
    return tree._replace(leaves=leaves), jnp.concatenate([leaf.ravel() for leaf in leaves])


def in_order_of(tree: PyTree, template: PyTree) -> PyTree:
    """Reorder the dicts in `tree` that have the same keys as their twin in `template`."""
    if isinstance(tree, dict) and isinstance(template, dict) and tree.keys() == template.keys():
        return {key: in_order_of(tree[key], template[key]) for key in template}
    if type(tree) in (tuple, list) and type(template) is type(tree) and len(tree) == len(template):
        return type(tree)(map(in_order_of, tree, template))
    return tree
