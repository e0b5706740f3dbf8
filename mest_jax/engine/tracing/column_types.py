"""The type in which each column reaches the function, so that it keeps its values.

Columns are float64, in which arithmetic cannot wrap. One is int64 if the function needs that, as
for an index or a logical operator, or if float64 would round it. True and false are 1 and 0.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress

import jax
import numpy as np

from mest_jax.engine.graphs import integers
from mest_jax.engine.graphs.graph import Graph
from mest_jax.engine.graphs.integers import Span
from mest_jax.engine.tracing.row_function import BOOL, FLOAT, INT, ColumnType, RowFunction
from mest_jax.errors import InputError
from mest_jax.problem.columns import LARGEST_EXACT

_REAL, _WHOLE, _UNSIGNED = (ColumnType(t, t) for t in (FLOAT, INT, np.dtype(np.uint64)))
_ZERO_ONE, _TRUTH = ColumnType(BOOL, INT), ColumnType(BOOL, BOOL)
_TRACING_ERRORS = (TypeError, ValueError, LookupError, AttributeError)
_FIRST_ROWS = 256

Types = dict[Hashable, ColumnType]


def trace_typed(function: RowFunction) -> tuple[Graph, dict[Hashable, np.dtype]]:
    """The graph, and the key and type of each column that it takes."""
    graph, types = _first_that_traces(function)
    column = function.data.column
    exact = _needed_exactly(graph, {key: column(key) for key in types})
    if exact or any(own != _REAL for own in types.values()):
        graph, types = _with_fewest_integers(function, graph, types, exact)
        spans = [Span() if own == _REAL else Span.of(column(k), True) for k, own in types.items()]
        integers.check_overflow(graph, [Span(), *spans])
    return graph, {key: own.stored for key, own in types.items()}


def _first_that_traces(function: RowFunction) -> tuple[Graph, Types]:
    def discrete(truth: ColumnType) -> Callable[[Hashable], ColumnType]:
        return lambda key: _discrete_type(function.data.column(key), truth)

    for type_of in (lambda _: _REAL, discrete(_ZERO_ONE), discrete(_TRUTH)):
        try:
            return function.trace(type_of)
        except InputError:
            raise
        except _TRACING_ERRORS as error:
            failure = error
    raise function.refusal(failure) from failure


def _with_fewest_integers(
    function: RowFunction, graph: Graph, types: Types, exact: Types
) -> tuple[Graph, Types]:
    def retype(changes: Types) -> bool:
        nonlocal graph, types
        with suppress(*_TRACING_ERRORS):
            if not changes.items() <= types.items():
                graph, types = function.trace({**types, **changes}.__getitem__)
            return True
        return False

    column = function.data.column
    if not retype(exact):
        raise InputError(
            f"{function.data.describe(next(iter(exact)))} holds whole numbers that float64 could "
            "round, and the function fails on integers. Use astype(float) where it needs floats."
        )
    for key in [key for key in types if key not in exact]:
        if not retype({key: _REAL}) and types[key] == _TRUTH:
            retype({key: _ZERO_ONE})
    _refuse_masks(function, types)
    if not integers.has_bitwise_not(graph):
        return graph, types
    retype({k: _ZERO_ONE for k, own in types.items() if own == _WHOLE and _is_binary(column(k))})
    return integers.with_logical_not(graph), types


def _needed_exactly(graph: Graph, columns: dict[Hashable, np.ndarray]) -> Types:
    """Integer columns too large for float64, or whose remainders would show its rounding."""
    whole = {key: column for key, column in columns.items() if column.dtype.kind in "iu"}
    if not any(c.itemsize == 8 and Span.of(c).size >= LARGEST_EXACT for c in whole.values()):
        variables = dict(zip(columns, graph.inputs[1:], strict=True))
        dividing = (op for op in graph.ops if "rem" in {own.name for own in (op, *op.nested())})
        divided = graph.needed_for(v for op in dividing for v in op.inputs)
        whole = {key: column for key, column in whole.items() if variables[key] in divided}
    return {key: _discrete_type(column, _ZERO_ONE) for key, column in whole.items()}


def _refuse_masks(function: RowFunction, types: Types) -> None:
    """As 0 and 1, a vector of truth values would pick entries by position."""
    masks = [k for k, own in types.items() if own == _ZERO_ONE and function.data.column(k).ndim > 1]
    try:
        if masks:
            function.trace({**types, **dict.fromkeys(masks, _TRUTH)}.__getitem__)
    except jax.errors.NonConcreteBooleanIndexError as error:
        raise function.refusal(error) from error
    except _TRACING_ERRORS:
        return


def _discrete_type(column: np.ndarray, truth: ColumnType) -> ColumnType:
    if column.dtype.kind == "f":
        is_whole = _holds(lambda x: ~(x > np.floor(x)) & ~(abs(x) >= 2.0**63), column)
        return _WHOLE if is_whole else _REAL
    if column.dtype == np.uint64 and column.max() >= 2**63:
        return _UNSIGNED
    return truth if column.dtype.kind == "b" else _WHOLE


def _is_binary(column: np.ndarray) -> bool:
    return _holds(lambda x: (x == 0) | (x == 1) | (x != x), column)


def _holds(test: Callable[[np.ndarray], np.ndarray], column: np.ndarray) -> bool:
    """Whether every entry passes. Most columns that do not fail in their first rows."""
    return bool(test(column[:_FIRST_ROWS]).all() and test(column).all())
