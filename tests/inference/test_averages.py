"""Data that are passed again: the fit's rows in the fit's order, or an InputError."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import squared
from numpy.testing import assert_allclose

import mest_jax as mx

N = 600
RNG = np.random.default_rng(0)
# Sorted and binary, so that a shuffle among ties leaves the model's own column as it was.
TABLE = pd.DataFrame(
    {"y": np.sort(RNG.random(N) < 0.4) * 1.0, "z": RNG.normal(size=N), "w": RNG.uniform(1, 9, N)}
).assign(id=[f"unit {k % 30}" for k in range(N)])
WEIGHTS = TABLE.w.to_numpy()
FORMS = {
    "pandas": lambda table: table,
    "reset": lambda table: table.reset_index(drop=True),
    "polars": lambda table: pl.DataFrame(table.to_dict("list")),
    "dict": lambda table: {name: np.array(table[name]) for name in table},
}


def mean_of_y(m, row):
    return squared(m, row["y"])


def z_of(_, row):
    return row["z"]


def swapped(table, i, j):
    order = np.arange(N)
    order[[i, j]] = j, i
    return table.iloc[order]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", [mean_of_y, mx.models.mean("y")])
def test_other_rows_are_refused(model, form):
    convert, table = FORMS[form], TABLE.drop(columns="w")
    res = mx.fit(model, 0.0 if model is mean_of_y else None, convert(table), weights=WEIGHTS)
    for other in (
        table.sort_values("z"),
        table.sort_values(["y", "z"]),
        table[["z"]].sort_values("z"),
        table.assign(y=1 - table.y),
        table[1:],
    ):
        with pytest.raises(mx.InputError, match=r"fit's|rows passed to fit"):
            res.average(z_of, data=convert(other))
    for same in (table, table[["z"]], table.assign(z=2 * table.z, new=1)):
        want = np.average(same.z, weights=WEIGHTS)
        assert_allclose(res.average(z_of, data=convert(same)).params, want)


@pytest.mark.parametrize("design", [{"weights": "w"}, {"cluster": "id"}, {"weights": WEIGHTS}])
def test_two_tied_rows_cannot_change_places(design):
    """The excerpt misses these two, so only the named column or the index shows it."""
    convert = FORMS["pandas" if design.get("weights") is WEIGHTS else "polars"]
    res = mx.fit(mean_of_y, 0.0, convert(TABLE), **design)
    with pytest.raises(mx.InputError, match="differs from the fit's"):
        res.average(z_of, data=convert(swapped(TABLE, 6, 13)))


def test_the_same_rows_may_come_in_another_form():
    table = TABLE.sample(frac=1, random_state=0)
    res = mx.fit(mean_of_y, 0.0, table, weights="w", cluster="id")
    for convert in FORMS.values():
        assert_allclose(
            res.average(z_of, data=convert(table)).params, TABLE.z @ WEIGHTS / WEIGHTS.sum()
        )


def test_arrays_are_checked_too():
    y, z, order = TABLE.y.to_numpy(), TABLE.z.to_numpy(), np.lexsort([TABLE.z, TABLE.y])
    res = mx.fit(lambda m, row: squared(m, row[0]), 0.0, (y, z), weights=WEIGHTS)
    assert_allclose(
        res.average(lambda _, row: row[1], data=(y, z)).params, z @ WEIGHTS / WEIGHTS.sum()
    )
    for g, other in (lambda _, row: row[1], (y[order], z[order])), (lambda _, z: z, z[order]):
        with pytest.raises(mx.InputError, match="fit's"):
            res.average(g, data=other)
    X = np.c_[np.ones(N), z]
    with pytest.raises(mx.InputError, match="differs from the fit's"):
        mx.fit(mx.models.linear(), data=(X, y)).average(lambda b, row: row.x @ b, data=(X + 1, y))


def test_rows_are_matched_by_value_after_a_fit_to_arrays():
    x, y, z = np.random.default_rng(0).uniform(1, 2, (3, 50))
    table, X = pd.DataFrame({"x": x, "y": y, "z": z}), np.c_[np.ones(50), x]
    for res in (
        mx.fit(mx.models.linear(), data=(X, y), weights=z),
        mx.fit(mx.models.mean(table.y), weights=z),
        mx.fit(lambda m, y: (y - m) ** 2, 0.0, y, weights=z),
    ):
        assert_allclose(res.average(lambda _, r: r["z"], data=table).params, z @ z / z.sum())
        with pytest.raises(mx.InputError, match="cannot be matched"):
            res.average(lambda _, r: r["z"], data=table.sort_values("z"))
