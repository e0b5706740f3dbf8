"""The result of a ready-made model, which can also predict."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from mest_jax.errors import InputError
from mest_jax.inference.delta_method.predictions import pointwise
from mest_jax.models.formulas.columns import Source, broadcast, numbers_of, scattered
from mest_jax.models.formulas.reader import check_not_set
from mest_jax.models.prediction import Prediction
from mest_jax.models.stages.context import Context
from mest_jax.models.stages.row import Earlier, Joined, Key, Reading, takes_earlier
from mest_jax.models.stages.simulated import Simulable
from mest_jax.problem.data import RowLabels, StoredColumns, read_data
from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import Flat, flatten
from mest_jax.problem.sample import Sample
from mest_jax.results.estimate import Chosen, Estimate
from mest_jax.results.result import Result
from mest_jax.runtime.scope import default_device, float64
from mest_jax.storage.container import Entries
from mest_jax.types import Dataset, Function, Names, PerRow, PyTree

_OUT_OF_DOMAIN = (
    "If the function computes a value for row.at, that may lie outside a term's domain: a level "
    'that the fit did not see, or beyond the range of bs() without extrapolation="extend". A '
    "categorical term has no derivative, so take a difference of two levels."
)


@dataclass(frozen=True, eq=False, repr=False)
class ModelResult(Result):
    """A fit of a model from `mx.models`, `mx.formula` or `mx.stack`."""

    _context: Context = field(kw_only=True)

    @classmethod
    def of_model(cls, context: Context, title: str, result: Result) -> Self:
        estimates = replace(result._estimates, target=replace(result._target, label=title))
        fitted, context = result._fitted, context.concluded(result.params)
        if any(isinstance(key, Key) for key in fitted.data.keys):
            fitted = replace(fitted, data=Simulable.of(fitted.data, context.stages))
        return cls(result._fit, result._covariance, estimates, fitted, _context=context)

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *self._context.notes]

    @property
    def _baselines(self) -> tuple[str, ...]:
        readers = (own for stage in self._context.stages.values() for own in stage.readers.values())
        return tuple(dict.fromkeys(level for reader in readers for level in reader.baselines))

    @float64()
    def select(self, *names: str) -> Estimate:
        """Some of the estimates, by the names of parameters, of a formula's terms or of stages.

        It reads like a result. One parameter alone gives a number for `params` and `se`.
        """
        layout, chosen = self._target.layout, self._expanded(list(names))
        places = [j for name in chosen for j in layout.positions(name, "select")]
        places = list(dict.fromkeys(places))
        if not places:
            raise InputError("Name what to select: a parameter, a term or a stage.")
        shape = () if len(places) == 1 else (len(places),)
        own = Layout(flatten(0.0, "theta"), [shape], [layout.names[j] for j in places])
        return self._derived(self._target.part(np.array(places), own, self._target.label))

    @float64()
    def predict(
        self,
        data: Dataset = None,
        kind: str | Function | None = None,
        *,
        stage: str | None = None,
        **given: PerRow,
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
        for name in given.keys() & chosen.readers.keys():
            if chosen.readers[name].wanted.form == "matrix" and np.isscalar(given[name]):
                raise InputError(f"{name}= is a whole design. Put new values in the table.")

        def g(params: PyTree, reading: Reading) -> PyTree:
            own = self._context.by_stage(params)[chosen.name]
            return quantity.function(own, self._context.row(chosen.name, params, reading))

        if data is None:
            changes = {(chosen.name, name): value for name, value in given.items()}
            joined, index = self._own_rows(changes), self._context.index
        else:
            joined = self._context.new_rows(chosen, Source(broadcast(data, given.values())), given)
            index = joined.index
        device = default_device() if self._live is None else self._live.rows.device
        found = pointwise(self._fit, self._covariance, g, joined, device, quantity.is_users)
        name = next((k for k, q in chosen.plan.quantities.items() if q is quantity), "prediction")
        title = "Predictions" + f" ({name})" * (name != "prediction")
        return Prediction(found, quantity.inverse, quantity.outputs, index, title)

    @float64()
    def average(
        self, g: Callable[..., PyTree], *, data: Dataset = None, names: Names | None = None
    ) -> Estimate:
        """The weighted mean of `g(params, row)`, such as a marginal effect or a standardised mean.

        `row.x` is the design row, `row.at(a=1).x` the same with a column set, and `row["name"]` a
        column. Pass the fit's `data` again if g reads a column that the model does not. In a stack,
        g may take `stages` as a third argument, which works as `earlier` does.
        """
        rows = self._all_rows(data)
        try:
            return super().average(partial(self._of_reading, g), data=rows, names=names)
        except InputError as error:
            if "NaN or infinite" in str(error) and "where no value is missing" not in str(error):
                error.args = (f"{error} {_OUT_OF_DOMAIN}",)
            raise

    def _expanded(self, given: Chosen) -> Chosen:
        return self._context.columns_of(given, self.names)

    def _entries(self) -> Entries:
        context = self._context
        own = {"main": context.main, "terms": dict(context.owners), "notes": context.notes}
        return super()._entries() | {"model": own}

    @property
    def _sample(self) -> Sample:
        """Of the observations, where the fit's own rows may be whole clusters."""
        return self._fitted.sample.members or self._context.sample or self._fitted.sample

    def _all_rows(self, data: Dataset) -> Joined:
        """The rows that were passed to the fit, with NaN in those that it left out."""
        sample, own = self._sample, self._own_rows({})
        n_rows = sample.n_rows + sample.n_left_out
        spread = partial(scattered, positions=sample.positions, n_rows=n_rows)
        copied = self._copied()
        base = (
            copied.with_columns([*map(spread, copied.columns)]) if data is None else read_data(data)
        )
        if base.n_rows != n_rows:
            raise InputError(f"data must have the {n_rows:,} rows passed to fit.")
        if data is not None:
            source = Source(data)
            for stage in self._context.stages.values():
                for reader in stage.readers.values():
                    reader.check_unchanged(source)
            # The fit's own sample has every label, unless its rows are whole clusters.
            used = self._fitted.sample
            self._fitted.origin.check(
                data, copied, used if used.n_rows == sample.n_rows else sample
            )
        return Joined(base, lambda key: spread(own.column(key)), n_rows, [], {})

    def _of_reading(self, g: Callable[..., PyTree], params: PyTree, reading: Reading) -> PyTree:
        stages, main = self._context.stages, self._context.main
        row = reading.own if main is None else self._context.row(main, params, reading)
        if not takes_earlier(g):
            return g(params, row)
        return g(params, row, Earlier(reading, stages, self._context.by_stage(params)))

    @property
    def _read(self) -> StoredColumns:
        data = self._fitted.data
        return data.read if isinstance(data, Simulable) else data

    def _copied(self) -> StoredColumns:
        """The fit's own copy of its rows, with the numeric columns that its formulas read."""
        copied = self._read
        known = dict(zip(copied.keys, self._columns_used(), strict=True))
        keys: dict[str, Hashable] = (
            {name: k for k, name in enumerate(copied.form.names)}
            if isinstance(copied.form, Flat)
            else {str(label): label for label in copied.form}
        )
        for stage in self._context.stages.values():
            for reader in stage.readers.values():
                for name, column in reader.columns.items():
                    if isinstance(column, np.ndarray):
                        known.setdefault(keys[name], column)
        return replace(copied, keys=[*known]).with_columns([*known.values()])

    def _columns_used(self) -> list[np.ndarray]:
        return self._fitted.rows_as_written.columns

    def _own_rows(self, given: Mapping[tuple[str, str], PerRow]) -> Joined:
        """The rows that the fit used, with other values for some stages' fields."""
        copied = self._copied()

        def derive(key: Key) -> np.ndarray:
            if (key.stage, key.field) in given:
                check_not_set(key.field, dict(key.settings))
                return _per_row(given[key.stage, key.field], key.field, self._context.index)
            if key in copied.keys:
                return copied.column(key)
            if not (reader := self._context.reader(key)).is_array:
                return reader.at(dict(key.settings))
            # Two fields may share a reader, as a survival model's response and time do.
            for name, other in self._context.stages[key.stage].readers.items():
                if other is reader and Key(key.stage, name) in copied.keys:
                    return copied.column(Key(key.stage, name))
            raise InputError(
                f"{reader.what} is an array that the fit did not keep. Make it a column of the "
                f"data, or pass it to predict as {key.field}=."
            )

        return Joined(copied, derive, copied.n_rows, [], {})


def _per_row(value: PerRow, name: str, index: RowLabels) -> np.ndarray:
    """A keyword of `predict` for the fit's own rows, which `index` labels."""
    if isinstance(value, str):
        raise InputError(f"For {name}= to name a column, pass predict the table too.")
    source = Source(None)
    source.n_rows = len(index)
    source.indexes = {"data": index if hasattr(index, "equals") else None}
    return numbers_of(source.beside(value, name), name)
