"""What a solver needs of the rows, wherever they are."""

import copy
from collections.abc import Sequence
from typing import Self

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.tile import Kernel, Sums
from mest_jax.engine.tracing.program import Program


class RowSource:
    """Rows bound to a program and its constants: a sample's own, many small sets, or traced ones.

    Attributes:
        is_traced: Whether its sums are traced, so that a solver must run on the device.
    """

    program: Program
    consts: Sequence[Value]
    is_traced = False

    @property
    def n_rows(self) -> int:
        """Those that one pass reads."""
        raise NotImplementedError

    @property
    def n_obs(self) -> float:
        raise NotImplementedError

    def sum(self, kernel: Kernel, *args: Value) -> Sums:
        """The sum of `kernel(tile, *args)` over all tiles."""
        raise NotImplementedError

    def sum_batch(self, kernel: Kernel, *args: Value, shared: Sequence[Value] = ()) -> Sums:
        """`sum` for a batch: `args` have a leading axis of members, and `shared` follow them."""
        raise NotImplementedError

    def under(self, program: Program, consts: Sequence[Value]) -> Self:
        """The same rows, bound to another function of them."""
        return self._with(program=program, consts=list(consts))

    def in_forward_mode(self) -> Self:
        """The same rows, differentiated the slow and safe way. See `Program.forward_mode`."""
        return self._with(program=self.program.in_forward_mode)

    def _with(self, **changes: object) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin
