"""One fit for each of many data sets."""

from collections import Counter
from collections.abc import Callable
from typing import Unpack

import numpy as np

from mest_jax.api import fit
from mest_jax.batch import vectorised
from mest_jax.batch.datasets import Members, read_members
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.problem.definition import (
    AnyModel,
    FitOptions,
    Recipe,
    SeededOptions,
    only,
    parameters_of,
)
from mest_jax.problem.model import as_model
from mest_jax.problem.read_design import SELECTING
from mest_jax.results.many import Fits, MemberTable
from mest_jax.results.result import Result
from mest_jax.runtime.progress import Bar
from mest_jax.runtime.scope import float64
from mest_jax.runtime.settings import Route
from mest_jax.types import Dataset, PerRow, PyTree

# With any other option, every member is fitted singly.
_VECTORISABLE = {*SELECTING, "cov", "bounds", "fixed", "names", "missing", "seed"}


def fit_many(
    model: AnyModel,
    init: PyTree = None,
    data: Dataset = None,
    *,
    by: PerRow = None,
    progress: bool | None = None,
    **options: Unpack[SeededOptions],
) -> Fits:
    """Fit one model to each of many data sets, or to each group of rows.

    Smooth members are solved together and verified by the test that `fit` applies. Any other
    member goes to `fit` itself. One that `fit` refuses gets a status and a message, not an error.

    Args:
        init: The start values, which all members share.
        data: An array or a pytree of arrays with two leading axes, members by rows. With `by`,
            anything that `fit` takes.
        by: Each row's group: labels, a column's name, or a list of names. In a survey the groups
            are domains, as with `subset=`: the strata and clusters of all rows count for each.
        progress: Whether to show a progress bar; by default, only on long runs.
        options: Those of `fit`. Without `by`, weights and labels are members by rows.

    Raises:
        InputError: If an argument cannot be used, or no member's data can.

    Example:
        >>> import mest_jax as mx
        >>> fits = mx.fit_many(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 4, 9], by=list("aabb"))
        >>> fits.params.round(3)
        array([1.5, 6.5])
    """
    members = read_members(data, by, options)
    members = members if by is None else members.as_domains(options)
    with Bar("Fits", len(members), progress) as bar:
        fits = fit_members(model, init, members, {**options}, bar.update)
    return fits.unless_all_invalid()


@float64()
def fit_members(
    model: AnyModel,
    init: PyTree,
    members: Members,
    options: FitOptions,
    report: Callable[[int], object],
    visit: Callable[[int, Result], object] | None = None,
    singly: bool = False,
) -> Fits:
    """`visit` sees the result of each member that was fitted singly."""
    known = list(FitOptions.__annotations__)
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"There is no option {listing(unknown)}. fit takes {listing(known, 30)}.")
    options = only(options, [name for name, value in options.items() if value is not None])
    record = None
    if not isinstance(model, Recipe):
        model = as_model(model)
        parameters = parameters_of(init, options)
        layout = parameters.layout
        record = MemberTable.empty(len(members), layout.names, layout.unflatten(parameters.start))
        if (
            not singly
            and Route.VECTORISED.is_enabled
            and model.weighting is None
            and options.keys() <= _VECTORISABLE
        ):
            cov, missing = options.get("cov"), options.get("missing", "raise")
            for solved in vectorised.solve(model, parameters, members, cov, missing):
                record.store(*solved)
                report(len(solved.members))

    waiting = np.arange(len(members)) if record is None else np.flatnonzero(record.status == "")
    singles, baselines, refusals = {}, {}, {}
    for m in waiting.tolist():
        data, design = members.one(m)
        own: dict[str, PerRow] = {**options, **design, "progress": False}
        try:
            result = fit(model, init, data, **own)
            if visit is not None:
                visit(m, result)
            singles[m], baselines[m] = _record_of(result), result._baselines
        except (EstimationError, InputError) as error:
            refusals[m] = "invalid" if isinstance(error, InputError) else "failed", str(error)
        report(1)
    return Fits(_merged(record, singles, baselines, refusals, len(members)), members.labels)


def _record_of(result: Result) -> MemberTable:
    """The figures of a single fit, without its hold on the data."""
    record = MemberTable.empty(1, tuple(result.names), result.params)
    estimate = np.where(result._target.unidentified, np.nan, result.estimate)
    record.store(
        0, estimate, result.cov, result.objective, result.n_obs, result.cov_type, result.route
    )
    record.status[0], record.df[0] = result.status, result.df
    record.message[0] = " ".join(result.notes)
    return record


def _merged(
    record: MemberTable | None,
    singles: dict[int, MemberTable],
    baselines: dict[int, tuple[str, ...]],
    refusals: dict[int, tuple[str, str]],
    size: int,
) -> MemberTable:
    if record is None:
        # A model that names its parameters from the data can do so differently in some members.
        usual = Counter(single.names for single in singles.values()).most_common(1)
        like = next((single for single in singles.values() if single.names == usual[0][0]), None)
        names, template = (like.names, like.template) if like else ((), np.zeros(0))
        record = MemberTable.empty(size, names, template)
    alike = [m for m, single in singles.items() if single.names == record.names]
    usual_levels = Counter(baselines[m] for m in alike).most_common(1)
    for m, single in singles.items():
        if single.names != record.names:
            refusals[m] = "invalid", f"Unlike most, it has the parameters {listing(single.names)}."
        elif baselines[m] != usual_levels[0][0]:
            refusals[m] = "invalid", f"Unlike most, its baseline is {listing(baselines[m])}."
        else:
            record.copy_from(single, m)
    for m, (status, message) in refusals.items():
        record.status[m], record.message[m] = status, message
    return record
