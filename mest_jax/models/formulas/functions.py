"""The functions and constants that a formula knows by name, most of them R's."""

import builtins
from collections.abc import Callable
from functools import reduce

import numpy as np

from mest_jax.errors import optional
from mest_jax.models.formulas import levels, splines, transforms
from mest_jax.models.formulas.traced import Operand, Traced, kind_of
from mest_jax.models.formulas.transforms import Counts, quantiles, summary

_FUZZ = 1e-10  # In steps, so that rounding does not cost seq() its last value.


def counted(values: Operand) -> Operand:
    """Booleans as 0 and 1."""
    return values * 1.0 if kind_of(values) == "b" else values


def _of_numbers(function: Callable[[Operand], Operand]) -> Callable[[Operand], Operand]:
    # NumPy would compute a boolean's in half precision, and write into a second argument.
    return lambda x: function(counted(x))


def _special(name: str) -> Callable[[Operand], Operand]:
    return lambda x: getattr(optional("scipy.special", "formula"), name)(counted(x))


def _log(x: Operand, base: Operand = None) -> Operand:
    return np.log(counted(x)) if base is None else np.log(counted(x)) / np.log(base)


def _ifelse(test: Operand, yes: Operand, no: Operand) -> Operand:
    if not isinstance(test, Traced):
        if isinstance(yes, str) != isinstance(no, str):
            yes, no = (np.asarray(x, object) for x in (yes, no))
        return np.where(np.asarray(test, float) != 0, yes, no)
    if isinstance(yes, str) and isinstance(no, str):
        return Traced(1.0 * (test.array == 0), [yes, no])
    return np.where(test != 0, yes, no)


def _as_numeric(x: Operand) -> Operand:
    """Dates count the days since 1970 and durations days. Text must spell numbers."""
    if (kind := kind_of(x)) in ("m", "M"):
        pandas = optional("pandas", "formula")
        x = pandas.Series(x)
        return (x - pandas.Timestamp(0, tz=x.dt.tz) if kind == "M" else x) / pandas.Timedelta("1D")
    if hasattr(x, "cat"):
        if not all(isinstance(level, str) and is_numeral(level) for level in x.cat.categories):
            raise ValueError(
                "Of categories, that could mean their places or their values. Write g.cat.codes "
                "or g.astype(float)."
            )
        return x.astype(float)
    return x * 1.0


def is_numeral(text: str) -> bool:
    return text.strip().lstrip("-").replace(".", "", 1).isdigit()


def _extreme(name: str) -> transforms.Learner:
    def extreme(x: np.ndarray, _: Counts, *more: Operand) -> Operand:
        if more:
            raise ValueError(f"{name}() is one number for all rows. For each row's, use p{name}().")
        return getattr(x, name)()

    return summary(extreme)


def _variance(x: np.ndarray, counts: Counts) -> np.ndarray:
    return np.cov(x, fweights=None if counts is None else counts.astype(np.int64))


def _seq(start: float, to: float, by: float = 1, length_out: int | None = None) -> np.ndarray:
    if length_out is not None:
        return np.linspace(start, to, length_out)
    return start + by * np.arange(np.floor((to - start) / by + _FUZZ) + 1)


def _hashed(data: Operand, levels: int) -> Operand:
    buckets = optional("formulaic.transforms", "formula").hashed(data, levels).__wrapped__
    return optional("pandas", "formula").Categorical(buckets)


_NUMPY = "abs sqrt exp exp2 expm1 log1p log2 log10 sign floor trunc sin cos tan sinh cosh tanh"
_INVERSES = "asin acos atan asinh acosh atanh"

FUNCTIONS: dict[str, Operand] = {
    "I": lambda x: x,
    "C": levels.C,
    **dict.fromkeys(("factor", "as.factor", "droplevels"), levels.factor),
    "relevel": levels.relevel,
    "cut": levels.cut,
    "interaction": levels.interaction,
    "hashed": _hashed,
    "center": transforms.center,
    "scale": transforms.scale,
    "standardize": transforms.standardize,
    "poly": transforms.poly,
    "bs": splines.bs,
    "ns": splines.ns,
    **dict.fromkeys(("cr", "cs"), splines.cr),
    "cc": splines.cc,
    "log": _log,
    **{name: _of_numbers(getattr(np, name)) for name in f"{_NUMPY} {_INVERSES}".split()},
    "exp10": lambda x: np.power(10.0, x),
    "ceiling": _of_numbers(np.ceil),
    "round": lambda x, digits=0: np.round(x, digits),
    "atan2": lambda y, x: np.arctan2(y, x),
    "gamma": _special("gamma"),
    "lgamma": _special("gammaln"),
    "plogis": _special("expit"),
    "qlogis": _special("logit"),
    "pnorm": _special("ndtr"),
    "qnorm": _special("ndtri"),
    "pmin": lambda *columns: reduce(np.minimum, columns),
    "pmax": lambda *columns: reduce(np.maximum, columns),
    "ifelse": _ifelse,
    **dict.fromkeys(("as.numeric", "as.double"), _as_numeric),
    "as.integer": lambda x: np.trunc(_as_numeric(x)),
    "as.logical": lambda x: _as_numeric(x) != 0,
    "mean": summary(lambda x, counts: np.average(x, weights=counts)),
    "var": summary(_variance),
    "sd": summary(lambda x, counts: np.sqrt(_variance(x, counts))),
    "median": summary(lambda x, counts: quantiles(x, 0.5, counts)),
    "quantile": summary(
        lambda x, counts, probs=(0, 0.25, 0.5, 0.75, 1): quantiles(x, probs, counts)
    ),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "c": lambda *items: np.hstack(items),
    "seq": _seq,
}

CONSTANTS: dict[str, Operand] = {
    "TRUE": True,
    "FALSE": False,
    "NULL": None,
    "Inf": np.inf,
    "pi": np.pi,
    **{name: getattr(builtins, name) for name in ("abs", "bool", "float", "int", "str")},
}

NOT_OFFERED = {
    "Surv": 'Write "time ~ x", and pass the indicator as event= to accelerated_failure_time.',
    "cbind": 'Write "successes ~ x", and pass the number of trials as trials= to logistic or '
    "probit. On the right, add the columns as terms.",
    "offset": "It must be a term of its own, in the main formula of a regression that has the "
    "argument offset=.",
    "is.na": "A row is missing if any column that the model names is. Add the indicator and the "
    "filled-in values to the data as columns.",
    "cluster": "Pass cluster= to fit.",
    **dict.fromkeys(
        ("s", "te"), "There are no penalised smooths. For a spline, write ns(x, df=4)."
    ),
}
