"""Proving that autodiff gives a function's true slopes, from a list of smooth operations.

An operation that the parameters reach and that is not on the list may hide a kink, a jump or a
wrong derivative. Its name is passed on to every value that it touches.
"""

from collections.abc import Container, Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mest_jax.engine.graphs import stable_derivatives
from mest_jax.engine.graphs.flow import Flow
from mest_jax.engine.graphs.graph import REARRANGING, Graph, Op, Value, Var

OWN_RULE = "a custom derivative rule"
TO_INTEGER = "astype(int)"
PIECEWISE_CONSTANT = {"ceil", "floor", "round", "sign"}

_MOVING = {
    *REARRANGING,
    *("convert_element_type", "device_put", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("name", "optimization_barrier", "rev", "select_n", "split", "tile", "unstack"),
}
_SUMS = {"add", "add_any", "cumsum", "reduce_sum"}
_LINEAR = {*_MOVING, *_SUMS, "neg", "sub"}
_PRODUCTS = {"div", "dot_general", "mul"}
_SMOOTH = {
    *_LINEAR,
    *_PRODUCTS,
    *("asinh", "atan", "atanh", "complex", "conj", "cos", "cosh", "exp", "exp2", "expm1", "imag"),
    *("integer_pow", "log", "log1p", "logistic", "real", "sin", "sinh", "square", "tan", "tanh"),
    *("bessel_i1e", "digamma", "erf", "erf_inv", "erfc", "igamma", "igammac", "lgamma"),
    *("polygamma", "regularized_incomplete_beta", "zeta"),
    *("conv_general_dilated", "cumlogsumexp", "cumprod", "fft", "reduce_prod", "reduce_window_sum"),
    *("scatter", "scatter-add", "scatter-mul", "scatter-sub", "scatter_add", "scatter_mul"),
    *("cholesky", "custom_linear_solve", "lu", "triangular_solve", "tridiagonal_solve"),
}
POLYNOMIAL = {*_LINEAR, "dot_general", "integer_pow", "iota", "mul", "square"}
# These have a kink where a square touches zero, as in sqrt(r * r).
_ROOTS = {"cbrt", "pow", "rsqrt", "sqrt"}
# The root of a square plus less than this is as good as a kink.
_CLEAR_OF_ZERO = 1e-4
_ALWAYS_POSITIVE = {"cosh", "exp", "exp2", "logistic"}
# True or false at single points only.
_POINT_TESTS = {"eq", "is_finite", "ne"}
# JAX's own functions with derivative rules, less the affixes that vary between its versions.
_SMOOTH_RULES = {
    *("det", "det_2x2", "det_3x3", "slogdet", "slogdet_lu", "slogdet_small", "lstsq_solve"),
    *("expit", "log1mexp", "logaddexp", "logaddexp2", "logit", "logsumexp", "softmax"),
    *("erfcx", "log_ndtr", "ndtr", "ndtri", "log_ndtr_grad_and_shift", "exp_neg_half_sq"),
    *("i0", "poch", "sinc_maclaurin", "xlog1py", "xlogx", "xlogy", "zeta"),
}
_NAMES = {
    "convert_element_type": TO_INTEGER,
    "custom_jvp_call": OWN_RULE,
    "custom_vjp_call": OWN_RULE,
    **dict.fromkeys(("ge", "gt", "le", "le_to", "lt", "lt_to"), "a comparison"),
    **dict.fromkeys(("max", "reduce_max"), "maximum"),
    **dict.fromkeys(("min", "reduce_min"), "minimum"),
    "clamp": "clip",
    "pow": "a fractional power",
    "rem": "a remainder",
}
_PLACES = {"cond": "lax.cond", "scan": "a loop (scan or fori_loop)", "while": "a while_loop"}
_STEPS = {
    *(TO_INTEGER, "a comparison", "a remainder", "abs", "clip", "maximum", "minimum", "sign"),
    *("argmax", "argmin", "ceil", "cummax", "cummin", "floor", "round", "sort", "top_k"),
}


class _Degree(IntEnum):
    CONSTANT = 0
    PIECEWISE_CONSTANT = 1
    AFFINE = 2
    OTHER = 3


class _Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class _Fact(NamedTuple):
    """How a value depends on the sources. `is_peak` marks the largest entry of an array."""

    degree: _Degree = _Degree.CONSTANT
    sign: _Sign = _Sign.ANY
    doubts: frozenset[str] = frozenset()
    is_peak: bool = False


def unproved(graph: Graph, sources: Iterable[Var], known: Container[Op] = ()) -> tuple[str, ...]:
    """The operations between the variables `sources` and the output that may not be smooth.

    `known` holds the operations whose breaks are dealt with elsewhere.
    """
    varying = set(sources)
    facts = [_Fact(_Degree.AFFINE if v in varying else _Degree.CONSTANT) for v in graph.inputs]
    outputs = _Proof(known).run(graph, facts)
    return tuple(sorted(frozenset().union(*(fact.doubts for fact in outputs))))


def may_step(operations: Iterable[str]) -> bool:
    """Whether one of those is known to change from one formula to another."""
    return any(name.partition(" inside ")[0] in _STEPS for name in operations)


class _Proof(Flow[_Fact]):
    def __init__(self, known: Container[Op]) -> None:
        self._known, self._places = known, list[str]()

    def constant(self, value: Value) -> _Fact:
        if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
            return _Fact()
        return _Fact(sign=_Sign(int(value >= 0) + int(value >= _CLEAR_OF_ZERO)))

    def join(self, first: _Fact, second: _Fact) -> _Fact:
        degree, sign = max(first.degree, second.degree), min(first.sign, second.sign)
        return _Fact(degree, sign, first.doubts | second.doubts)

    def chosen(self, fact: _Fact, condition: _Fact) -> _Fact:
        return self.join(fact, condition._replace(sign=fact.sign))

    def apply(self, op: Op, facts: list[_Fact]) -> list[_Fact]:
        name = op.name
        if name in ("jit", "remat2", "closed_call", *_PLACES):
            self._places.append(_PLACES.get(name, ""))
            outputs = self.within(op, facts)
            self._places.pop()
            assert outputs is not None
            return outputs
        if name == "custom_linear_solve":
            # Its derivative comes from the matrix and the right-hand side, not from the solver.
            lengths = op.params["const_lengths"]
            facts[lengths.matvec : sum(lengths)] = [_Fact()] * (sum(lengths) - lengths.matvec)
        sign, doubts = _sign_of(op, facts), frozenset[str]().union(*(f.doubts for f in facts))
        moving = [fact for fact in facts if fact.degree >= _Degree.AFFINE]
        if not moving or not op.outputs or name in _POINT_TESTS:
            # What still depends on the sources has come through a step, which is named already.
            degree = _Degree.PIECEWISE_CONSTANT if doubts else _Degree.CONSTANT
            return [_Fact(degree, sign, doubts)] * len(op.outputs)
        if name == "stop_gradient":
            # `logsumexp` subtracts a maximum that it then adds back, and hides it from autodiff.
            doubts = frozenset([] if facts[0].is_peak else [name])
            return [_Fact(_Degree.OTHER if doubts else _Degree.CONSTANT, sign, doubts)]
        if op not in self._known and not _is_smooth(op, facts):
            doubts |= {self._named(name)}
        is_scaling = len(moving) == 1 and (name != "div" or facts[1].degree < _Degree.AFFINE)
        is_linear = name in _LINEAR or (name in _PRODUCTS and is_scaling)
        degree = max(fact.degree for fact in moving) if is_linear else _Degree.OTHER
        keeps_peak = name in (*_MOVING, "max") and all(fact.is_peak for fact in moving)
        fact = _Fact(degree, sign, doubts, name == "reduce_max" or keeps_peak)
        level = _Fact(_Degree.PIECEWISE_CONSTANT, sign, doubts)
        is_level = name in PIECEWISE_CONSTANT
        return [fact if v.is_inexact and not is_level else level for v in op.outputs]

    def _named(self, name: str) -> str:
        name, place = _NAMES.get(name, name), next(filter(None, self._places), None)
        return f"{name} inside {place}" if place and name in _STEPS else name


def _is_smooth(op: Op, facts: list[_Fact]) -> bool:
    name, first = op.name, facts[0]
    if name == "convert_element_type":
        return op.outputs[0].is_inexact
    if name in _ROOTS:
        # An affine argument crosses zero, which ends the domain, and does not merely touch it.
        return first.degree < _Degree.OTHER or first.sign == _Sign.POSITIVE or _is_whole_power(op)
    if name == "abs":
        return first.sign == _Sign.POSITIVE
    return name in _SMOOTH or has_smooth_rule(op)


def has_smooth_rule(op: Op) -> bool:
    """Whether it calls a smooth function of JAX's or ours that has its own derivative."""
    if op.name != "custom_jvp_call":
        return False
    (body,) = op.bodies
    is_listed = body.function.removeprefix("_").removesuffix("_impl") in _SMOOTH_RULES
    return (is_listed and not body.is_users) or body.source.startswith(stable_derivatives.__file__)


def _is_whole_power(op: Op) -> bool:
    exponent = op.inputs[-1]
    return op.name == "pow" and exponent.is_literal and exponent.value % 1 == 0


def _sign_of(op: Op, facts: list[_Fact]) -> _Sign:
    name, signs = op.name, [fact.sign for fact in facts]
    if not op.outputs or not op.outputs[0].is_float:
        return _Sign.ANY
    if name in _ALWAYS_POSITIVE:
        return _Sign.POSITIVE
    is_square = name == "square" or (name == "mul" and op.inputs[0] is op.inputs[1])
    if is_square or name == "abs" or (name == "integer_pow" and op.params["y"] % 2 == 0):
        return max(signs[0], _Sign.NOT_NEGATIVE)
    if name == "add" and any(v.is_literal for v in op.inputs) and min(signs) > _Sign.ANY:
        return signs[op.inputs[1].is_literal]
    if name in (*_SUMS, *_PRODUCTS, *REARRANGING, "convert_element_type"):
        return min(signs)
    return signs[0] if name in (*_ROOTS, "integer_pow") else _Sign.ANY
