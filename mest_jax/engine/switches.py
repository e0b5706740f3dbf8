"""The places where a function switches between formulas as the parameters move.

Every `abs`, `maximum`, `minimum`, `clip`, `sign` and comparison that depends on the parameters
is a switch: an argument u, and a state that is naturally `u > 0`. Forcing a state evaluates one
side's formula on the other side, which is how kinks are both recognised and smoothed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine import jaxprs

# For a switch's position, its natural state and its argument: the state to use.
Chooser = Callable[[slice, jax.Array], jax.Array]

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_PAIRWISE = {"max": 1, "min": -1, "reduce_max": 1, "reduce_min": -1}
_SWITCHES = {"abs", "sign", "clamp", *_COMPARISONS, *_PAIRWISE}
_OTHER_KINKS = {"argmax", "argmin", "ceil", "cummax", "cummin", "floor", "rem", "round", "sort"}
_OTHER_KINKS |= {"lt_to", "le_to", "top_k"}
_PIECEWISE_CONSTANT = {"sign", "floor", "ceil", "round"}
_LONGEST_REDUCTION = 32
_FAR = 1e30


class Switches:
    """The switches of a flat jaxpr.

    Attributes:
        count: How many there are, counting each entry of an array.
        has_others: Whether it may have kinks of another sort, such as a sort or one in a loop.
    """

    def __init__(self, closed: Any, theta: Any) -> None:
        self._closed = closed
        self._eqns: set[int] = set()
        self.count, self.has_others = 0, False
        varying, differentiated = {theta}, _reaching_output(closed.jaxpr)
        for eqn in closed.jaxpr.eqns:
            name = eqn.primitive.name
            if not jaxprs.among(eqn.invars, varying):
                continue
            if name not in _PIECEWISE_CONSTANT:
                varying.update(v for v in eqn.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating))
            size, inputs = (math.prod(v.aval.shape) for v in (eqn.outvars[0], eqn.invars[0]))
            # `logsumexp` subtracts a maximum that it then adds back, and hides it from autodiff.
            if name in _PAIRWISE and eqn.outvars[0] not in differentiated:
                continue
            if name in _SWITCHES and inputs <= _LONGEST_REDUCTION * size:
                self._eqns.add(id(eqn))
                reduces = name.startswith("reduce_")
                self.count += inputs - size if reduces else size * (1 + (name == "clamp"))
            elif name in _SWITCHES | _OTHER_KINKS or _hides_a_switch(eqn):
                self.has_others = True

    def run(self, inputs: Sequence[Any], choose: Chooser | None = None) -> tuple[Any, Any, Any]:
        """The function's output, and each switch's argument and state."""
        arguments: list[jax.Array] = []
        states: list[jax.Array] = []

        def switch(argument: jax.Array, natural: Any = None) -> jax.Array:
            start = sum(a.size for a in arguments)
            state = (argument > 0 if natural is None else natural).ravel()
            state = state if choose is None else choose(slice(start, start + state.size), state)
            arguments.append(jnp.nan_to_num(argument, nan=_FAR, posinf=_FAR, neginf=-_FAR).ravel())
            states.append(state)
            return state.reshape(argument.shape)

        def larger(a: Any, b: Any, sense: int) -> jax.Array:
            return jnp.where(switch(sense * (a - b), sense * a > sense * b), a, b)

        def rule(eqn: Any, operands: list[Any]) -> list[Any]:
            if id(eqn) not in self._eqns:
                return jaxprs.bind(eqn, operands)
            name, x = eqn.primitive.name, jnp.broadcast_arrays(*operands)
            if name in _COMPARISONS:
                return [switch(_COMPARISONS[name] * (x[0] - x[1]), jaxprs.bind(eqn, x)[0])]
            if name == "clamp":
                return [larger(larger(x[1], x[0], 1), x[2], -1)]
            if name in ("abs", "sign"):
                sign = jnp.where(switch(x[0]), 1.0, -1.0)
                return [sign * x[0] if name == "abs" else sign]
            if name.startswith("reduce_"):
                axes = eqn.params["axes"]
                moved = jnp.moveaxis(x[0], axes, range(len(axes)))
                x = list(moved.reshape(-1, *moved.shape[len(axes) :]))
            result = x[0]
            for other in x[1:]:
                result = larger(result, other, _PAIRWISE[name])
            return [result]

        (output,) = jaxprs.evaluate(self._closed, inputs, rule)
        return output, jnp.concatenate(arguments), jnp.concatenate(states)

    def forced(self, inputs: Sequence[Any], sides: jax.Array) -> Any:
        """The output with each switch on where `sides` is positive and off where negative."""
        return self.run(inputs, lambda at, own: jnp.where(sides[at] == 0, own, sides[at] > 0))[0]


def _hides_a_switch(eqn: Any) -> bool:
    # JAX's own functions with derivative rules are smooth, however they are computed.
    is_trusted = eqn.primitive.name == "custom_jvp_call"
    return not is_trusted and any(
        inner.primitive.name in _SWITCHES | _OTHER_KINKS
        and jnp.issubdtype(inner.invars[0].aval.dtype, jnp.floating)
        for inner in jaxprs.equations_within(eqn)
    )


def _reaching_output(jaxpr: Any) -> set[Any]:
    """The variables that reach the output other than through `stop_gradient`."""
    live = {v for v in jaxpr.outvars if not jaxprs.is_literal(v)}
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name not in ("stop_gradient", "is_finite") and live & set(eqn.outvars):
            live.update(v for v in eqn.invars if not jaxprs.is_literal(v))
    return live
