"""Names for the types that many signatures share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

# The user's own structures, about which nothing can be said in advance.
PyTree: TypeAlias = Any
# An array, a pytree of arrays with one leading length, or a pandas, Polars or Arrow table.
Dataset: TypeAlias = Any
# One value for each row, as an array or a series of any library; or a column's name.
PerRow: TypeAlias = Any

# NumPy's; or under a trace JAX's, which has the same methods.
Array: TypeAlias = np.ndarray

# A function of the parameters, and one of the parameters and a row.
Transform: TypeAlias = Callable[[PyTree], PyTree]
Function: TypeAlias = Callable[[PyTree, PyTree], PyTree]

# A name for each parameter, or the names in each leaf.
Names: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]
_Ends: TypeAlias = tuple[ArrayLike | None, ArrayLike | None]
Bounds: TypeAlias = _Ends | Mapping[str, _Ends]
Fixed: TypeAlias = Mapping[str, ArrayLike]
# Values by name, or the names of parameters that are zero.
Restriction: TypeAlias = str | Sequence[str] | Fixed
Path: TypeAlias = str | os.PathLike[str]
