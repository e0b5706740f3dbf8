"""The names and the tree of a set of parameters, as plain values that hold no code."""

from collections import namedtuple

import jax
import numpy as np

from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import flatten
from mest_jax.storage.container import Entries
from mest_jax.types import PyTree


def encode(layout: Layout) -> Entries:
    return {"names": list(layout.names), "tree": _outline(layout.unflatten(np.zeros(layout.size)))}


def decode(entry: Entries) -> Layout:
    tree = flatten(_zeros(entry["tree"]), "theta")
    return Layout(tree, [leaf.shape for leaf in tree.leaves], entry["names"])


def _outline(node: PyTree) -> Entries:
    if hasattr(node, "shape"):
        return {"shape": node.shape}
    if isinstance(node, dict):
        return {"dict": [(k if type(k) is int else str(k), _outline(v)) for k, v in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [*map(_outline, node)]}
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    if not all(hasattr(key, "name") for (key,), _ in children):
        return _outline([child for _, child in children])
    return {"fields": [(key.name, _outline(child)) for (key,), child in children]}


def _zeros(outline: Entries) -> PyTree:
    ((kind, parts),) = outline.items()
    if kind == "shape":
        return np.zeros(parts)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_zeros, parts))
    entries = {key: _zeros(part) for key, part in parts}
    if kind == "dict":
        return entries
    return namedtuple("Params", entries, rename=True)(*entries.values())
