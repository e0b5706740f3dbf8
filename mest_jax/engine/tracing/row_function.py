"""Tracing the user's function on one row, and saying what is wrong when that fails."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import errors

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import Graph
from mest_jax.errors import InputError
from mest_jax.problem.data import Data
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import Flat, flatten, flatten_values, in_order_of
from mest_jax.types import Names, PyTree

FLOAT, INT, BOOL = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.bool_)


class ColumnType(NamedTuple):
    """The type in which a column is kept, and that in which the function sees it."""

    stored: np.dtype
    seen: np.dtype


@dataclass(frozen=True)
class RowFunction:
    """The model as a function `(theta, *columns)` of flat arrays, in the form to minimise."""

    model: Model
    layout: Layout
    data: Data
    _outputs: list[tuple[Flat, list[tuple[int, ...]]]] = field(default_factory=list)

    def trace(
        self, type_of: Callable[[Hashable], ColumnType]
    ) -> tuple[Graph, dict[Hashable, ColumnType]]:
        """Return the graph, and the key and type of each column that it takes."""
        types = {key: type_of(key) for key in self.data.known_keys()}

        def shape(key: Hashable) -> tuple[int, ...]:
            return self.data.column(key).shape[1:]

        def function(keys: list[Hashable], theta: jax.Array, *columns: jax.Array) -> jax.Array:
            given = {
                key: column if column.dtype == types[key].seen else column.astype(types[key].seen)
                for key, column in zip(keys, columns, strict=True)
            }
            row = self.data.row(lambda key: given[key] if key in given else placeholder(key))
            params = self.layout.unflatten(theta)
            return self._checked(self.model(params, row), params)

        def placeholder(key: Hashable) -> jax.Array:
            types[key] = type_of(key)
            return jnp.zeros(shape(key), types[key].seen)

        # A table's columns become known by being read, and are arguments of the next trace.
        while True:
            keys = list(types)
            row = [jax.ShapeDtypeStruct(shape(key), types[key].stored) for key in keys]
            theta = jax.ShapeDtypeStruct((self.layout.size,), FLOAT)
            graph = jaxprs.trace(partial(function, keys), theta, *row)
            if len(types) == len(keys):
                return graph, types

    def refusal(self, error: Exception) -> InputError:
        """What to raise for an error in tracing."""
        if advice := explain(error):
            return InputError(advice)
        params = jax.tree.map(_shape_in_words, self.layout.unflatten(np.zeros(self.layout.size)))
        row = self.data.row(lambda key: _shape_in_words(self.data.column(key)[0]))
        return InputError(
            f"The function failed on one row, with {type(error).__name__}: {error}\n"
            f"It is called as f(params, row), where params is {params} and row is {row}."
        )

    def output_layout(self, names: Names | None) -> Layout:
        """The tree that a function of kind "values" returned when it was last traced."""
        return Layout(*self._outputs[-1], names)

    def _checked(self, output: PyTree, params: PyTree) -> jax.Array:
        kind = self.model.kind
        if kind == "values":
            tree, values = flatten_values(output)
            self._outputs.append((tree._replace(leaves=[]), [leaf.shape for leaf in tree.leaves]))
            return values
        are_dicts = isinstance(output, dict) and isinstance(params, dict)
        if kind != "moments" and are_dicts and output.keys() != params.keys():
            raise InputError(
                f"The function returned the keys {list(output)}, but init has {list(params)}."
            )
        leaves = flatten(in_order_of(output, params), "", lambda _: False).leaves
        parts = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in leaves]
        size = sum(part.size for part in parts)
        if not parts:
            raise InputError("The function returned nothing. Is its return statement missing?")
        if any(part.dtype.kind == "c" for part in parts):
            raise InputError("The function returned complex numbers; it must return real ones.")
        hint = " It should use only the row that it is given, not the whole data set."
        whole_data = "" if size % self.data.n_rows else hint
        if kind == "moments" and size < self.layout.size:
            raise InputError(f"{size} moments cannot identify {self.layout.size} parameters.")
        if kind == "equations" and size != self.layout.size:
            raise InputError(
                f"The function returned {size} equations for {self.layout.size} parameters; "
                f"there must be as many of each. With more, use mx.moments.{whole_data}"
            )
        if kind in ("equations", "moments"):
            return jnp.concatenate([part.astype(FLOAT).ravel() for part in parts])
        if size != 1:
            raise InputError(
                f"The function returned {size} values, but a {kind} is one scalar "
                f"for one row.{whole_data} For estimating equations, wrap it in mx.equations."
            )
        value = jax.lax.reshape(jax.lax.convert_element_type(parts[0], FLOAT), ())
        return -value if kind == "loglik" else value


def _shape_in_words(array: np.ndarray) -> str:
    return f"array{np.shape(array)}" if np.ndim(array) else "number"


def explain(error: Exception) -> str | None:
    """How to rewrite a function that JAX cannot trace, if `error` is of that kind."""
    if isinstance(error, errors.TracerBoolConversionError):
        return (
            "The function uses Python's `if`, `and`, `or`, `max` or `min` on a parameter or a "
            "data value. Write jnp.where(condition, a, b), `&`, `|` or jnp.maximum instead."
        )
    if isinstance(error, errors.TracerArrayConversionError):
        return (
            "The function passes a parameter or a data value to NumPy or SciPy. Use jax.numpy "
            "and jax.scipy instead (jnp.exp for np.exp), and index with jnp.asarray(table)[i]."
        )
    if isinstance(error, errors.NonConcreteBooleanIndexError):
        return "The function indexes with a boolean mask. Write jnp.where(mask, x, 0) instead."
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return (
            "The function turns a parameter or a data value into a Python number, as float(), "
            "int(), range(), the math module and list indexing do. Use jax.numpy instead."
        )
    return None
