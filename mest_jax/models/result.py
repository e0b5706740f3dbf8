"""The result of a ready-made model, which can also predict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mest_jax.engine.runtime import float64
from mest_jax.errors import InputError, listing
from mest_jax.inference.hypotheses import Test
from mest_jax.inference.predictions import pointwise
from mest_jax.models import syntax
from mest_jax.models.plan import choice
from mest_jax.models.prediction import Prediction
from mest_jax.models.reader import Reader
from mest_jax.models.row import (
    Earlier,
    Joined,
    Key,
    ModelRow,
    Planned,
    Reading,
    row_for,
    takes_earlier,
)
from mest_jax.models.source import Source, broadcast, scattered
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.data import Copied, read_data
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import Sample
from mest_jax.problem.tree import Flat, flatten
from mest_jax.results.estimate import Estimate
from mest_jax.results.result import Result


@dataclass(frozen=True)
class Context:
    """The stages behind a result. A model of one stage names it ""."""

    stages: Mapping[str, Planned]
    main: str | None
    sample: Sample
    notes: tuple[str, ...] = ()

    def concluded(self, params: Any) -> "Context":
        """With the plans' notes written, and without the arrays that only the fit needed."""
        params, notes, stages = self.by_stage(params), list(self.notes), {}
        for name, stage in self.stages.items():
            plan = stage.plan
            notes += plan.notes(params[name], params) if plan.notes else []
            emptied = dict.fromkeys(plan.columns, np.empty(0))
            stages[name] = replace(stage, plan=replace(plan, columns=emptied, notes=None))
        return replace(self, stages=stages, notes=tuple(dict.fromkeys(notes)))

    def by_stage(self, params: Any) -> Any:
        return {"": params} if "" in self.stages else params

    def row(self, name: str, params: Any, reading: Reading) -> ModelRow:
        return row_for(name, self.stages, self.by_stage(params), reading)

    def predicting(self, stage: str | None) -> Planned:
        able = [name for name, own in self.stages.items() if own.plan.quantities]
        if stage is None and self.main is None and len(able) != 1:
            raise InputError(f"Pass stage=, one of {listing(able or self.stages)}.")
        if stage is None:
            return self.stages[able[0] if self.main is None else self.main]
        return self.stages[choice(stage, "stage", self.stages)]


@dataclass(frozen=True, eq=False, repr=False)
class ModelResult(Result):
    """A fit of a model from `mx.models`, `mx.formula` or `mx.stack`."""

    _context: Context = None  # type: ignore[assignment]

    @classmethod
    def of_model(cls, result: Result, context: Context, title: str) -> Self:
        parts = {field.name: getattr(result, field.name) for field in fields(result)}
        estimates = replace(result._estimates, target=replace(result._target, label=title))
        return cls(
            **{**parts, "_estimates": estimates, "_context": context.concluded(result.params)}
        )

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *self._context.notes]

    def with_cov(self, kind: Any) -> Self:
        """The same estimates with another covariance, without refitting."""
        return replace(super().with_cov(kind), _context=self._context)

    @float64()
    def select(self, *names: str) -> Estimate:
        """Some of the estimates, by the names of parameters, of a formula's terms or of stages.

        It reads like a result. One parameter alone gives a number for `params` and `se`.
        """
        layout, chosen = self._target.layout, self._columns_of(list(names))
        places = [j for name in chosen for j in layout.positions(name, "select")]
        places = list(dict.fromkeys(places))
        if not places:
            raise InputError("Name what to select: a parameter, a term or a stage.")
        shape = () if len(places) == 1 else (len(places),)
        own = Layout(flatten(0.0, "theta"), [shape], [layout.names[j] for j in places])
        span: Any = np.array(places)
        return Estimate.of(
            self._fitted, self._covariance, self._target.part(span, own, self._target.label)
        )

    def wald_test(self, hypothesis: Any, value: Any = 0.0) -> Test:
        """As `Result.wald_test`. A term's name stands for all of its columns."""
        return super().wald_test(self._columns_of(hypothesis), value)

    def score_test(self, fixed: Any) -> Test:
        """As `Result.score_test`. A term's name stands for all of its columns."""
        return super().score_test(self._columns_of(fixed))

    def lr_test(self, fixed: Any, *, classical: bool = False) -> Test:
        """As `Result.lr_test`. A term's name stands for all of its columns."""
        return super().lr_test(self._columns_of(fixed), classical=classical)

    @float64()
    def predict(
        self, data: Any = None, kind: Any = None, *, stage: str | None = None, **given: Any
    ) -> Prediction:
        """Predict for each row of `data`, with delta-method standard errors and intervals.

        Args:
            data: A table, which is encoded as the fit's was, or a design matrix if the fit had
                arrays. By default, the rows that the fit used. In a dict, a single value stands
                for all rows.
            kind: What to predict: by default the mean, or the model's nearest equivalent;
                "link" for the linear predictor; or your own function `(params, row)`.
            stage: In a stack, the stage that predicts.
            given: New values of an input that was an array, such as `offset=`; or `time=` for a
                survival probability. A number stands for all rows.
        """
        chosen = self._context.predicting(stage)
        quantity = chosen.quantity(kind, given)

        def g(params: Any, reading: Reading) -> Any:
            own = self._context.by_stage(params)[chosen.name]
            return quantity.function(own, self._context.row(chosen.name, params, reading))

        index: Any
        if data is None:
            joined, index = self._own_rows(given), self._context.sample.positions
        else:
            joined = self._new_rows(chosen, Source(broadcast(data, given.values())), given)
            index = joined.indexes.get("data")
        found = pointwise(self._fitted, self._covariance, g, joined)
        name = next((k for k, q in chosen.plan.quantities.items() if q is quantity), "prediction")
        title = "Predictions" + f" ({name})" * (name != "prediction")
        return Prediction(found, quantity.inverse, quantity.outputs, index, title)

    @float64()
    def average(self, g: Callable[..., Any], *, data: Any = None, names: Any = None) -> Estimate:
        """The weighted mean of `g(params, row)`, such as a marginal effect or a standardised mean.

        `row.x` is the design row, `row.at(a=1).x` the same with a column set, and `row["name"]` a
        column. Pass the fit's `data` again if g reads a column that the model does not. In a stack,
        g may take `stages` as a third argument, which works as `earlier` does.
        """
        return super().average(partial(self._of_reading, g), data=self._all_rows(data), names=names)

    def _columns_of(self, given: Any) -> Any:
        """A name or a list of names with each term replaced by its columns; else `given`."""
        wanted, names = [given] if isinstance(given, str) else given, self.names
        if not isinstance(wanted, list | tuple) or not all(isinstance(x, str) for x in wanted):
            return given
        terms = {name: syntax.term_of(name) for name in names}
        found = ([x] if x in terms else [n for n in names if terms[n] == x] or [x] for x in wanted)
        return [name for columns in found for name in columns]

    def _all_rows(self, data: Any) -> Joined:
        """The rows that were passed to the fit, with NaN in those that it left out."""
        sample, own = self._context.sample, self._own_rows({})
        n_rows = sample.n_rows + sample.n_left_out
        spread = partial(scattered, positions=sample.positions, n_rows=n_rows)
        copied = self._copied()
        base = (
            copied.with_columns([*map(spread, copied.columns)]) if data is None else read_data(data)
        )
        if base.n_rows != n_rows:
            raise InputError(f"data must have the {n_rows:,} rows passed to fit.")
        return Joined(base, lambda key: spread(own.column(key)), n_rows, [], {})

    def _of_reading(self, g: Callable[..., Any], params: Any, reading: Reading) -> Any:
        stages, main = self._context.stages, self._context.main
        row = reading.own if main is None else self._context.row(main, params, reading)
        if not takes_earlier(g):
            return g(params, row)
        return g(params, row, Earlier(reading, stages, self._context.by_stage(params)))

    def _copied(self) -> Copied:
        """The fit's own copy of its rows, with the numeric columns that its formulas read."""
        copied = self._fitted.data
        known = dict(zip(copied.keys, self._columns_used(), strict=True))
        for stage in self._context.stages.values():
            for reader in stage.readers.values():
                for name, column in reader.columns.items():
                    key = copied.form.names.index(name) if isinstance(copied.form, Flat) else name
                    if isinstance(column, np.ndarray):
                        known.setdefault(key, column)
        return replace(copied, keys=[*known]).with_columns([*known.values()])

    def _columns_used(self) -> list[np.ndarray]:
        return self._fitted.rows_as_written.columns

    def _own_rows(self, given: Mapping[str, Any]) -> Joined:
        copied = self._copied()

        def derive(key: Key) -> np.ndarray:
            if key.field in given:
                return _per_row(given[key.field], key.field, copied.n_rows)
            if key in copied.keys:
                return copied.column(key)
            return self._reader(key).at(dict(key.settings))

        return Joined(copied, derive, copied.n_rows, [], {})

    def _new_rows(self, chosen: Planned, source: Source, given: Mapping[str, Any]) -> Joined:
        n_rows = source.n_rows or 0

        def derive(key: Key) -> np.ndarray:
            array = given.get(key.field) if key.stage == chosen.name else None
            if array is not None and key.field not in chosen.readers:
                value = source.column(array) if isinstance(array, str) else array
                return _per_row(value, key.field, n_rows)
            reader = self._reader(key)
            is_by_name = source.names and reader.headers
            if array is None and key.field == "x" and reader.is_array and not is_by_name:
                array = source.given
            array = np.full(n_rows, array) if np.isscalar(array) else array
            return reader.on(source, array, dict(key.settings))

        return Joined(source.data, derive, n_rows, [], source.indexes)

    def _reader(self, key: Key) -> Reader:
        readers = self._context.stages[key.stage].readers
        if key.field not in readers:
            raise InputError(f"This prediction needs {key.field}=.")
        return readers[key.field]


def _per_row(value: Any, name: str, n_rows: int) -> np.ndarray:
    if isinstance(value, str):
        raise InputError(f"For {name}= to name a column, pass predict the table too.")
    values = as_numbers(value, name).astype(float)
    if values.shape[:1] not in ((), (n_rows,)):
        raise InputError(f"{name} must be a number, or hold one for each of the {n_rows:,} rows.")
    return values if values.ndim else np.full(n_rows, values)
