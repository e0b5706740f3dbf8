"""Following facts about values through a graph, into its calls, branches and loops."""

from collections.abc import Sequence
from functools import reduce
from typing import Generic, TypeVar

from mest_jax.engine.graphs.graph import Graph, Op, Value, Var

Fact = TypeVar("Fact")


class Flow(Generic[Fact]):
    """A forward analysis. `join` must move up a finite order, so that loops settle."""

    def constant(self, value: Value) -> Fact:
        """The fact about a literal or a constant, given its value."""
        raise NotImplementedError

    def join(self, first: Fact, second: Fact) -> Fact:
        """What holds of a value that may be either."""
        raise NotImplementedError

    def chosen(self, fact: Fact, condition: Fact) -> Fact:
        """What holds of a branch's or a loop's output, given its condition."""
        return fact

    def apply(self, op: Op, facts: list[Fact]) -> list[Fact]:
        """The facts about an operation's outputs. `within` does this for one with a body."""
        raise NotImplementedError

    def run(self, graph: Graph, facts: Sequence[Fact]) -> list[Fact]:
        known = dict(zip(graph.captured, map(self.constant, graph.consts), strict=True))
        known.update(zip(graph.inputs, facts, strict=True))

        def read(v: Var) -> Fact:
            return self.constant(v.value) if v.is_literal else known[v]

        for op in graph.ops:
            known.update(zip(op.outputs, self.apply(op, [*map(read, op.inputs)]), strict=True))
        return [*map(read, graph.outputs)]

    def within(self, op: Op, facts: list[Fact]) -> list[Fact] | None:
        """None unless the operation is a call, a branch or a loop."""
        name, params = op.name, op.params
        if (call := op.as_call(facts)) is not None:
            return self.run(*call)
        if name == "cond":
            branches = zip(*(self.run(own, facts[1:]) for own in op.bodies), strict=True)
            return [self.chosen(reduce(self.join, each), facts[0]) for each in branches]
        if name == "scan":
            # The settings that count these differ between versions of JAX; their shapes do not.
            body = params["jaxpr"]
            unstacked = _same_shapes(op.inputs, body.inputs)
            n_carried = _same_shapes(op.outputs, body.outputs)
            return self._settled(body, facts, slice(unstacked - n_carried, unstacked))
        if name == "while":
            first, count = params["cond_nconsts"], params["body_nconsts"]
            carried = self._settled(params["body_jaxpr"], facts[first:], slice(count, None))
            (condition,) = self.run(params["cond_jaxpr"], facts[:first] + carried)
            return [self.chosen(fact, condition) for fact in carried]
        return None

    def _settled(self, body: Graph, facts: list[Fact], carried: slice) -> list[Fact]:
        facts = list(facts)
        while True:
            outputs = self.run(body, facts)
            joined = [*map(self.join, facts[carried], outputs)]
            if joined == facts[carried]:
                return joined + outputs[len(joined) :]
            facts[carried] = joined


def _same_shapes(outer: Sequence[Var], inner: Sequence[Var]) -> int:
    return sum(a.shape == b.shape for a, b in zip(outer, inner, strict=True))
