"""What `fit_many` returns."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError, listing, optional
from mest_jax.inference.testing import wald
from mest_jax.problem.parameters import read_only
from mest_jax.problem.pytrees import flatten
from mest_jax.report.numbers import columns_table
from mest_jax.report.summary import Printable, Summary, summary
from mest_jax.types import PyTree

if TYPE_CHECKING:
    from pandas import DataFrame

SOLVED = ("regular", "nonsmooth", "boundary")
_EXAMPLES = 3


@dataclass
class MemberTable:
    """The members' figures, filled in as they are solved. `template` is shaped like `init`."""

    names: tuple[str, ...]
    template: PyTree
    estimate: np.ndarray
    cov: np.ndarray
    df: np.ndarray
    objective: np.ndarray
    n_obs: np.ndarray
    status: np.ndarray
    message: np.ndarray
    route: np.ndarray
    cov_type: str = ""

    @staticmethod
    def empty(size: int, names: tuple[str, ...], template: PyTree) -> "MemberTable":
        p = len(names)
        unknown = np.full((size, p), np.nan), np.full((size, p, p), np.nan)
        rest = np.full((size, p), np.inf), np.full(size, np.nan), np.zeros(size, np.int64)
        words = np.full(size, "", "U9"), np.full(size, "", object), np.full(size, "", object)
        return MemberTable(names, template, *unknown, *rest, *words)

    def store(
        self,
        at: int | np.ndarray,
        estimate: ArrayLike,
        cov: ArrayLike,
        objective: ArrayLike,
        n_obs: ArrayLike,
        cov_type: str,
        route: tuple[str, ...],
    ) -> None:
        self.estimate[at], self.cov[at], self.objective[at] = estimate, cov, objective
        self.n_obs[at], self.status[at], self.cov_type = n_obs, "regular", cov_type
        self.route[at] = ", ".join(route)

    def copy_from(self, single: "MemberTable", at: int) -> None:
        for name in ("estimate", "cov", "df", "objective", "n_obs", "status", "message", "route"):
            getattr(self, name)[at] = getattr(single, name)[0]
        self.cov_type = single.cov_type


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Printable):
    """One fit for each member. Every array is read-only, with members on its first axis."""

    _record: MemberTable
    _labels: np.ndarray

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def groups(self) -> np.ndarray:
        """Each member's label, in sorted order; without `by`, its number."""
        return read_only(self._labels)

    @property
    def names(self) -> list[str]:
        return list(self._record.names)

    @property
    def estimate(self) -> np.ndarray:
        """Members by parameters. NaN where there is no solution, or it is not identified."""
        return read_only(self._record.estimate)

    @property
    def params(self) -> PyTree:
        """The estimates, shaped like `init` behind the members' axis."""
        return self._as_tree(self.estimate)

    @property
    def se(self) -> PyTree:
        """Standard errors, shaped like `params`."""
        return self._as_tree(read_only(self._flat_se))

    @property
    def cov(self) -> np.ndarray:
        return read_only(self._record.cov)

    @property
    def objective(self) -> np.ndarray:
        """The mean of the function as written; NaN for equations."""
        return read_only(self._record.objective)

    @property
    def n_obs(self) -> np.ndarray:
        """The observations used; 0 where there is no fit."""
        return read_only(self._record.n_obs)

    @property
    def status(self) -> np.ndarray:
        """That of a single fit; or "failed" or "invalid", where it would raise an error."""
        return read_only(self._record.status)

    @property
    def ok(self) -> np.ndarray:
        """Which members have a verified solution with every parameter identified."""
        return read_only(np.isin(self.status, SOLVED))

    @property
    def messages(self) -> np.ndarray:
        """Each member's error or notes; empty if it has none."""
        return read_only(self._record.message)

    @property
    def routes(self) -> np.ndarray:
        """Each member's `Result.route`, joined by commas. It starts "vectorised" if in a batch."""
        return read_only(self._record.route)

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Wald intervals, members by parameters by 2. NaN for a member on a boundary."""
        reach = wald.critical_value(level, self._record.df) * self._flat_se
        reach[self.status == "boundary"] = np.nan
        return np.stack([self.estimate - reach, self.estimate + reach], axis=-1)

    def to_frame(self, level: float = 0.95) -> "DataFrame":
        """A pandas frame by group and name: estimate, se, lower, upper, status and n_obs."""
        pandas = optional("pandas", "formula")

        lower, upper = self.conf_int(level).reshape(-1, 2).T
        columns = {"estimate": self.estimate.ravel(), "se": self._flat_se.ravel()}
        shared = {k: np.repeat(getattr(self, k), len(self.names)) for k in ("status", "n_obs")}
        levels = [pandas.Index(self.groups, tupleize_cols=False), self.names]
        index = pandas.MultiIndex.from_product(levels, names=["group", "name"])
        return pandas.DataFrame({**columns, "lower": lower, "upper": upper, **shared}, index=index)

    def summary(self) -> Summary:
        """How the estimates spread over the members, and why some are missing."""
        counts = Counter(self.status.tolist()).most_common()
        facts = {
            "Members": f"{len(self):,}",
            "Status": ", ".join(f"{count:,} {status}" for status, count in counts),
            "Covariance": self._record.cov_type or "none",
        }
        estimate, se = self.estimate.T, self._flat_se.T
        columns = {f"{q}%": _percentiles(estimate, q) for q in (5, 50, 95)}
        table = columns_table(self.names, {**columns, "median se": _percentiles(se, 50)})
        notes = []
        for status, _ in counts:
            members = np.flatnonzero((self.status == status) & (self.messages != ""))
            if len(members):
                notes.append(
                    f"{status.capitalize()}: {listing(self.groups[members], _EXAMPLES)}. "
                    f"{'The first: ' * (len(members) > 1)}{self.messages[members[0]]}"
                )
        return summary("Many fits", facts, table, notes)

    def unless_all_invalid(self) -> "Fits":
        """These fits, unless the fault lies with the call and not with some members."""
        if (self.status == "invalid").all():
            raise InputError(f"No data set can be fitted. In the first: {self.messages[0]}")
        return self

    @property
    def _flat_se(self) -> np.ndarray:
        return np.sqrt(np.diagonal(self._record.cov, 0, 1, 2))

    def _as_tree(self, values: np.ndarray) -> PyTree:
        tree = flatten(self._record.template, "theta")
        parts = np.split(values, np.cumsum([np.size(leaf) for leaf in tree.leaves])[:-1], axis=1)
        return tree.rebuild(
            part.reshape(len(self), *np.shape(leaf))
            for part, leaf in zip(parts, tree.leaves, strict=True)
        )


def _percentiles(rows: np.ndarray, q: float) -> list[float]:
    known = (row[np.isfinite(row)] for row in rows)
    return [float(np.percentile(row, q)) if len(row) else np.nan for row in known]
