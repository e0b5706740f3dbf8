"""The places where a function switches between formulas as the parameters move.

Every `abs`, `maximum`, `minimum`, `clip`, `sign` and comparison that depends on the parameters
is a switch: an argument u, and a state that is naturally `u > 0`. Forcing a state evaluates one
side's formula on the other side, which is how kinks are both recognised and smoothed.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp

from mest_jax.engine.graphs import proof, rewrite
from mest_jax.engine.graphs.graph import Graph, Op, Value, among

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_PAIRWISE = {"max": 1, "min": -1, "reduce_max": 1, "reduce_min": -1}
_SWITCHES = {"abs", "sign", "clamp", *_COMPARISONS, *_PAIRWISE}
_LONGEST_REDUCTION = 32
_FAR = 1e30


class Switches:
    """The switches of a flat graph.

    Attributes:
        count: How many there are, counting each entry of an array.
        others: The other operations that may not be smooth, such as a sort or a switch in a loop.
    """

    def __init__(self, graph: Graph, position: int, unproved: tuple[str, ...]) -> None:
        """`position` is that of theta among the inputs, and `unproved` what `proof` doubts."""
        if proof.OWN_RULE in unproved and any(map(_hides_a_switch, graph.ops)):
            graph = rewrite.opened(graph, position, _hides_a_switch)
        self._graph, theta = graph, graph.inputs[position]
        self._ops: set[Op] = set()
        self.count, varying = 0, {theta}
        differentiated = graph.needed_for(graph.outputs, ("stop_gradient", "is_finite"))
        for op in graph.ops if unproved else ():
            name = op.name
            if not among(op.inputs, varying):
                continue
            if name not in proof.PIECEWISE_CONSTANT:
                varying.update(v for v in op.outputs if v.is_inexact)
            if name not in _SWITCHES or not op.inputs[0].is_float:
                continue
            size, inputs = op.outputs[0].size, op.inputs[0].size
            # `logsumexp` subtracts a maximum that it then adds back, and hides it from autodiff.
            is_hidden = name in _PAIRWISE and op.outputs[0] not in differentiated
            if not is_hidden and inputs <= _LONGEST_REDUCTION * size:
                self._ops.add(op)
                reduces = name.startswith("reduce_")
                self.count += inputs - size if reduces else size * (1 + (name == "clamp"))
        others = proof.unproved(graph, [theta], self._ops) if unproved else ()
        self.others = tuple(sorted({*others, *({proof.OWN_RULE} & {*unproved})}))

    @property
    def has_others(self) -> bool:
        """Whether one of the others is known to step."""
        return proof.may_step(self.others)

    def run(self, inputs: Sequence[Value], sides: jax.Array | None = None) -> tuple[jax.Array, ...]:
        """The function's output, and each switch's argument and state."""
        arguments: list[jax.Array] = []
        states: list[jax.Array] = []

        def switch(argument: jax.Array, natural: jax.Array | None = None) -> jax.Array:
            state = (argument > 0 if natural is None else natural).ravel()
            if sides is not None:
                start = sum(a.size for a in arguments)
                own = sides[start : start + state.size]
                state = jnp.where(own == 0, state, own > 0)
            arguments.append(jnp.nan_to_num(argument, nan=_FAR, posinf=_FAR, neginf=-_FAR).ravel())
            states.append(state)
            return state.reshape(argument.shape)

        def larger(a: jax.Array, b: jax.Array, sense: int) -> jax.Array:
            return jnp.where(switch(sense * (a - b), sense * a > sense * b), a, b)

        def rule(op: Op, operands: list[Value]) -> list[Value]:
            if op not in self._ops:
                return op.bind(operands)
            name, x = op.name, jnp.broadcast_arrays(*operands)
            if name in _COMPARISONS:
                return [switch(_COMPARISONS[name] * (x[0] - x[1]), op.bind(x)[0])]
            if name == "clamp":
                return [larger(larger(x[1], x[0], 1), x[2], -1)]
            if name in ("abs", "sign"):
                sign = jnp.where(switch(x[0]), 1.0, -1.0)
                return [sign * x[0] if name == "abs" else sign]
            if name.startswith("reduce_"):
                axes = op.params["axes"]
                moved = jnp.moveaxis(x[0], axes, range(len(axes)))
                x = list(moved.reshape(-1, *moved.shape[len(axes) :]))
            return [reduce(partial(larger, sense=_PAIRWISE[name]), x)]

        (output,) = self._graph.run(inputs, rule)
        return output, jnp.concatenate(arguments), jnp.concatenate(states)

    def forced(self, inputs: Sequence[Value], sides: jax.Array) -> jax.Array:
        """The output with each switch on where `sides` is positive and off where negative."""
        return self.run(inputs, sides)[0]


def _hides_a_switch(op: Op) -> bool:
    """Whether a derivative rule covers a plain formula with a switch in it."""
    if op.name not in rewrite.CUSTOM or proof.has_smooth_rule(op):
        return False
    names = {inner.name for inner in op.nested()}
    is_opaque = names & {"scan", "while"} or any(inner.is_black_box for inner in op.nested())
    return not is_opaque and bool(names & {*_SWITCHES, "sqrt"})
