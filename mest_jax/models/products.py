"""Design matrices whose terms only multiply columns and categories, built without formulaic.

Such a term is a table, with a row for each combination of its labels, times its numeric columns.
formulaic encodes each combination once, and so still decides the names, order and contrasts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_BLOCK_SIZE = 2**16


class _Term(NamedTuple):
    """`places` and `values` hold each combination's few entries that are not zero, in columns."""

    numbers: list[str]
    labels: list[str]
    places: np.ndarray
    values: np.ndarray


class Products:
    """The tables of a formula's terms.

    Args:
        terms: The columns that each term multiplies.
        counts: The number of levels in each column of labels.
        materialise: formulaic's matrix for some columns and their length.
    """

    def __init__(
        self,
        terms: Mapping[Any, Sequence[str]],
        counts: Mapping[str, int],
        materialise: Callable[[dict[str, np.ndarray], int], Any],
    ) -> None:
        labels = {term: [n for n in names if n in counts] for term, names in terms.items()}
        cells = [math.prod(counts[name] for name in own) for own in labels.values()]
        ends, every = np.cumsum(cells), {name for names in terms.values() for name in names}
        probe = {
            n: np.zeros(ends[-1], np.int64) if n in counts else np.ones(ends[-1]) for n in every
        }
        for own, size, end in zip(labels.values(), cells, ends, strict=True):
            for name, codes in zip(own, np.indices([counts[n] for n in own]), strict=True):
                probe[name][end - size : end] = codes.ravel()
        matrix = materialise(probe, int(ends[-1]))
        self.spec, self._counts, self._terms = matrix.model_spec, counts, []
        for (term, names), size, end in zip(terms.items(), cells, ends, strict=True):
            places = np.array(self.spec.term_indices[term], np.int64)
            table = np.asarray(matrix, float)[end - size : end, places]
            order = np.argsort(table == 0, 1, kind="stable")[:, : (table != 0).sum(1).max()]
            numbers, values = (
                [n for n in names if n not in counts],
                np.take_along_axis(table, order, 1),
            )
            self._terms.append(
                _Term(numbers, labels[term], places[order].T.copy(), values.T.copy())
            )

    def encode(self, arrays: Mapping[str, np.ndarray], n_rows: int) -> np.ndarray:
        """The matrix for columns of numbers and of codes."""
        width = len(self.spec.column_names)
        matrix, step = np.zeros((n_rows, width)), max(_BLOCK_SIZE // max(width, 1), 2048)
        for start in range(0, n_rows, step):
            own = {name: array[start : start + step] for name, array in arrays.items()}
            self._fill(matrix[start : start + step], own)
        return matrix

    def _fill(self, block: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        starts = np.arange(len(block)) * block.shape[1]
        for term in self._terms:
            cells: Any = arrays[term.labels[0]] if term.labels else 0
            for name in term.labels[1:]:
                cells = cells * self._counts[name] + arrays[name]
            for places, values in zip(term.places, term.values, strict=True):
                product = math.prod((arrays[name] for name in term.numbers), start=values[cells])
                if term.labels:
                    block.ravel()[starts + places[cells]] = product
                else:
                    block[:, places[0]] = product
