"""Pytrees as users mean them: dicts keep their order, and a list of numbers is a vector."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError


class Flat(NamedTuple):
    """The leaves of a tree with their names, and the way back."""

    names: list[str]
    leaves: list[Any]
    build: Callable[[Iterator[Any]], Any]

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        return self.build(iter(leaves))


def is_list_of_numbers(node: Any) -> bool:
    """True for lists, nested or not, of scalars."""
    if not isinstance(node, list) or not node:
        return False
    first = node[0]
    return first is None or np.isscalar(first) or is_list_of_numbers(first)


def flatten(tree: Any, root: str, is_leaf: Callable[[Any], bool] = is_list_of_numbers) -> Flat:
    """Flatten `tree`. Leaves are named `root`, `root[0]`, `key` or `key.inner`."""
    names: list[str] = []
    leaves: list[Any] = []

    def visit(node: Any, name: str) -> Callable[[Iterator[Any]], Any]:
        def field(key: Any) -> str:
            return f"{name}.{key}" if name else str(key)

        if isinstance(node, dict):
            parts = {key: visit(child, field(key)) for key, child in node.items()}
            return lambda values: {key: part(values) for key, part in parts.items()}
        if is_leaf(node) or jax.tree_util.all_leaves([node]):
            names.append(name or root)
            leaves.append(node)
            return next
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        builders = [
            visit(child, field(key.name) if hasattr(key, "name") else f"{name or root}{key}")
            for (key,), child in children
        ]
        return lambda values: jax.tree.unflatten(structure, [part(values) for part in builders])

    rebuild = visit(tree, "")
    found = leaves.copy()
    leaves.clear()  # `visit` refers to itself, so it would keep the data alive.
    return Flat(names, found, rebuild)


def flatten_values(output: Any) -> tuple[Flat, jax.Array]:
    """A function's traced output as a tree of arrays, and as one float vector."""

    def is_vector(node: Any) -> bool:
        return isinstance(node, list) and all(getattr(x, "shape", None) == () for x in node)

    tree = flatten(output, "g", is_vector)
    leaves = [jnp.asarray(leaf, float) for leaf in tree.leaves]
    if not sum(leaf.size for leaf in leaves):
        raise InputError("The function returned nothing. Is its return statement missing?")
    return tree._replace(leaves=leaves), jnp.concatenate([leaf.ravel() for leaf in leaves])


def in_order_of(tree: Any, template: Any) -> Any:
    """Reorder the dicts in `tree` that have the same keys as their twin in `template`."""
    if isinstance(tree, dict) and isinstance(template, dict) and tree.keys() == template.keys():
        return {key: in_order_of(tree[key], template[key]) for key in template}
    if type(tree) in (tuple, list) and type(template) is type(tree) and len(tree) == len(template):
        return type(tree)(map(in_order_of, tree, template))
    return tree
