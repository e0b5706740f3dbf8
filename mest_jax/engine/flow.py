"""Following facts about values through a jaxpr, into its calls, branches and loops."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Generic, TypeVar

from mest_jax.engine import jaxprs

Fact = TypeVar("Fact")


class Flow(Generic[Fact]):
    """A forward analysis. `join` must move up a finite order, so that loops settle."""

    def constant(self, value: Any) -> Fact:
        """The fact about a literal or a constant, given its value."""
        raise NotImplementedError

    def join(self, first: Fact, second: Fact) -> Fact:
        """What holds of a value that may be either."""
        raise NotImplementedError

    def chosen(self, fact: Fact, condition: Fact) -> Fact:
        """What holds of a branch's or a loop's output, given its condition."""
        return fact

    def apply(self, eqn: Any, facts: list[Fact]) -> list[Fact]:
        """The facts about an equation's outputs. `within` does this for one with a body."""
        raise NotImplementedError

    def run(self, body: Any, facts: Sequence[Fact]) -> list[Fact]:
        closed = jaxprs.as_closed(body)
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.constvars, map(self.constant, closed.consts), strict=True))
        known.update(zip(jaxpr.invars, facts, strict=True))

        def read(atom: Any) -> Fact:
            return self.constant(atom.val) if jaxprs.is_literal(atom) else known[atom]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def within(self, eqn: Any, facts: list[Fact]) -> list[Fact] | None:
        """None unless the equation is a call, a branch or a loop."""
        name, params = eqn.primitive.name, eqn.params
        if (call := jaxprs.as_call(eqn, facts)) is not None:
            return self.run(*call)
        if name == "cond":
            branches = zip(*(self.run(own, facts[1:]) for own in params["branches"]), strict=True)
            return [self.chosen(reduce(self.join, each), facts[0]) for each in branches]
        if name == "scan":
            # The parameters that count these differ between versions of JAX; their shapes do not.
            body = jaxprs.as_closed(params["jaxpr"]).jaxpr
            unstacked = _same_shapes(eqn.invars, body.invars)
            n_carried = _same_shapes(eqn.outvars, body.outvars)
            return self._settled(params["jaxpr"], facts, slice(unstacked - n_carried, unstacked))
        if name == "while":
            first, count = params["cond_nconsts"], params["body_nconsts"]
            carried = self._settled(params["body_jaxpr"], facts[first:], slice(count, None))
            (condition,) = self.run(params["cond_jaxpr"], facts[:first] + carried)
            return [self.chosen(fact, condition) for fact in carried]
        return None

    def _settled(self, body: Any, facts: list[Fact], carried: slice) -> list[Fact]:
        facts = list(facts)
        while True:
            outputs = self.run(body, facts)
            joined = [*map(self.join, facts[carried], outputs)]
            if joined == facts[carried]:
                return joined + outputs[len(joined) :]
            facts[carried] = joined


def _same_shapes(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))
