"""Data as people hold them give the clean result, or an error that names the cause."""

import math
import time
from collections import namedtuple
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import Y4, least_squares, linear_data, ols, squared
from numpy.testing import assert_allclose

import mest_jax as mx

X, Y = linear_data(40)
COLUMNS = {"a": X[:, 1], "b": X[:, 2], "y": Y, "id": [f"unit {i // 4}" for i in range(40)]}
TABLES = [pd.DataFrame, pl.DataFrame, pa.table]


def table_loss(p, row):
    return (row["y"] - p["const"] - row[["a", "b"]] @ p["slopes"]) ** 2


INIT = {"slopes": [0, 0], "const": 0}


@pytest.mark.parametrize("make", TABLES)
def test_tables_match_arrays(make):
    junk = {"note": [None, "x"] * 20, "gaps": [np.nan] * 40, "w": np.arange(1, 41)}
    res = mx.fit(table_loss, INIT, make(COLUMNS | junk), cluster="id", weights="w")
    want = mx.fit(
        least_squares, np.zeros(3), (X[:, [1, 2, 0]], Y), cluster=COLUMNS["id"], weights=junk["w"]
    )
    assert res.names == ["slopes[0]", "slopes[1]", "const"]
    assert_allclose(res.estimate, want.estimate)
    assert_allclose(res.cov, want.cov)


def test_dicts_frames_and_series_inside_a_pytree():
    want, frame = ols(X, Y)[0], pd.DataFrame(X)
    Row = namedtuple("Row", "x y")
    for data in [(frame, pd.Series(Y)), [X, Y], Row(X.tolist(), list(Y)), (pl.DataFrame(X), Y)]:
        assert_allclose(mx.fit(least_squares, [0, 0, 0], data).estimate, want)
    data = {"y": Y[:, None], "x": np.asfortranarray(X), "label": COLUMNS["id"], "gap": Y * np.nan}
    res = mx.fit(lambda b, r: least_squares(b, (r["x"], r["y"])), [0, 0, 0], data)
    assert_allclose(res.estimate, want)


def test_a_table_row_can_be_passed_to_a_jitted_function():
    res = mx.fit(jax.jit(table_loss), INIT, pd.DataFrame(COLUMNS))
    assert_allclose(res.params["const"], ols(X, Y)[0][0])


VALUES = [200, 0, 17, 255]
READ_ONLY = np.array(VALUES, float)
READ_ONLY.flags.writeable = False


@pytest.mark.parametrize(
    "y",
    [
        *(np.array(VALUES, dtype) for dtype in ("uint8", "int16", "float16", "float32", ">f8")),
        np.array(VALUES, object),
        np.repeat(VALUES, 3)[::3],
        READ_ONLY,
        np.ma.array(VALUES),
        jnp.array(VALUES),
        tuple(VALUES),
        [Decimal(v) for v in VALUES],
        *(pd.Series(VALUES, dtype=t) for t in ("UInt8", "Float32", "int64[pyarrow]", "category")),
        pl.Series(VALUES, dtype=pl.UInt8),
        pa.chunked_array([VALUES[:1], VALUES[1:]]),
    ],
    ids=lambda y: f"{type(y).__name__}-{getattr(y, 'dtype', '')}",
)
def test_every_numeric_type_acts_as_float64(y):
    res = mx.fit(lambda m, y: squared(m, (y - 1) + y * y + y**9 / 1e18), 0, y)
    assert_allclose(res.params, np.mean(READ_ONLY - 1 + READ_ONLY**2 + READ_ONLY**9 / 1e18), 1e-13)


@pytest.mark.parametrize("dtype", [bool, "uint8", float, "boolean"])
def test_flags_work_in_arithmetic_in_logic_and_as_indexes(dtype):
    frame = pd.DataFrame({"a": [1, 1, 0, 0], "b": [1, 0, 1, 0]}).astype(dtype).assign(y=Y4)
    assert_allclose(mx.fit(lambda m, r: squared(m, r["a"] + r["b"]), 0, frame).params, 1)
    res = mx.fit(lambda m, r: squared(m, r["y"] * (~r["a"] & r["b"]) + ~r["a"]), 0, frame)
    assert_allclose(res.params, 1.5)
    assert_allclose(
        mx.fit(lambda m, r: squared(m[r["a"]], r["y"]), [0, 0], frame).params, [6.5, 1.5]
    )


def test_an_index_column_leaves_other_integer_columns_safe_from_overflow():
    data = {"g": np.array([0, 0, 1, 1], "int8"), "t": 1_700_000_000 + np.array([0, 2, 4, 8])}
    res = mx.fit(lambda m, r: squared(m[r["g"]], r["t"] ** 3), [0, 0], data)
    assert_allclose(res.estimate, (data["t"] ** 3.0).reshape(2, 2).mean(1))


@pytest.mark.parametrize("make", TABLES)
@pytest.mark.parametrize("gap", [None, np.nan])
def test_missing_value_is_named_even_if_only_compared(make, gap):
    table = make({"y": Y4, "age": [1.0, gap, 3.0, gap]})
    with pytest.raises(mx.InputError, match="Column 'age' is missing in rows 1, 3"):
        mx.fit(lambda m, r: squared(m, r["y"] + (r[["y", "age"]] > 2).sum()), 0, table)


def test_missing_values_in_other_containers():
    for y in (
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([1, pd.NA, 3], dtype=object),
        pd.array([1, None, 3], dtype="Int64"),
        [1, None, 3],
    ):
        with pytest.raises(mx.InputError, match="missing in row 1"):
            mx.fit(squared, 0, y)
    with pytest.raises(mx.InputError, match=r"data\[0\] \(column 1\) is missing in row 0"):
        mx.fit(least_squares, [0, 0], (np.array([[1, np.nan], [1, 2], [1, 3]]), [1, 2, 4]))


def test_dropped_rows_leave_every_array_together():
    y, cluster, weights = [1, np.nan, 3, 4, 7, 8], [*"aabb", None, "c"], [1, 9, 2, 3, 1, np.nan]
    res = mx.fit(squared, 0, y, cluster=cluster, weights=weights, missing="drop")
    want = mx.fit(squared, 0, [1, 3, 4], cluster=[*"abb"], weights=[1, 2, 3])
    assert (res.n_obs, res.rows.tolist(), res.df) == (3, [0, 2, 3], 1)
    # Cluster c stays in the weighted design, so G / (G - 1) is 3 / 2 and not 2.
    assert_allclose([res.params, res.se], [want.params, want.se * np.sqrt(3 / 4)])
    assert "3 left out" in res.summary()


def test_the_function_may_handle_nan_itself():
    loss = lambda m, y: jnp.where(jnp.isnan(y), 0.0, squared(m, y))  # noqa: E731
    res = mx.fit(loss, 0, [1, np.nan, 2, 4, 9], missing="pass")
    assert_allclose([res.params, res.cov[0, 0], res.n_obs], [4, 2.375, 5])


def test_rows_of_weight_zero_may_hold_anything():
    res = mx.fit(
        lambda m, y: squared(m, jnp.log(y)), 0, [-1, np.nan, 1, np.e**2], weights=[0, 0, 1, 1]
    )
    assert_allclose([res.params, res.n_obs], [1, 2])


@pytest.mark.parametrize(
    "labels",
    [
        [*"bbaa"],
        [2.5, 2.5, -1, -1],
        [1, 1, "1", "1"],
        pd.Categorical([*"bbaa"], categories=[*"abcd"]),
        pl.Series([*"bbaa"], dtype=pl.Enum([*"abcd"])),
        pd.to_datetime(["2020", "2020", "2021", "2021"]),
        np.array([2**62, 2**62, 2**62 + 1, 2**62 + 1]),
    ],
)
def test_cluster_labels_of_any_type(labels):
    res = mx.fit(squared, 0, Y4, cluster=labels)
    assert_allclose([res.cov[0, 0], res.df], [6.25, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": ["a", None, "b", "b"]}, "cluster is missing in row 1"),
        ({"cluster": ["a", np.nan, "b", "b"]}, "cluster is missing in row 1"),
        ({"cluster": [1, 2, 3]}, "cluster needs one value for each of the 4 rows"),
        ({"cluster": "firm"}, "no column 'firm'"),
        ({"weights": [1, -1, 1, 1]}, "weights is negative in row 1"),
        ({"weights": [1, np.inf, 1, 1]}, "weights is infinite in row 1"),
        ({"weights": [0, 0, 0, 0]}, "Every row has weight zero"),
        ({"freq_weights": [1, 1.5, 1, 1]}, "not a whole number"),
        ({"missing": "ignore"}, "missing must be"),
        ({"cov": "HC9"}, "cov must be one of"),
        ({"cov": "CR1"}, "needs cluster labels"),
        ({"cov": "HC0", "cluster": [1, 1, 2, 2]}, "would ignore the clusters"),
        ({"cov": mx.HAC(1), "cluster": [1, 1, 2, 2]}, "would ignore the clusters"),
        ({"cov": mx.HAC(1), "freq_weights": [1, 1, 2, 2]}, "cannot take freq_weights"),
        ({"cov": mx.HAC(4)}, "lag below the 4 rows"),
        ({"cov": "HC3", "strata": [1, 1, 2, 2]}, "not defined with strata"),
        ({"cov": "efficient"}, "for mx.moments"),
        ({"strata": [1, 1, 1, 2]}, "stratum has a single row.*row 3"),
        ({"strata": [1] * 4, "cluster": ([1, 1, 2, 2], [1, 2, 1, 2])}, "cannot be combined"),
        ({"cov": "model"}, "only for a log-likelihood"),
        ({"bounds": (1, 0)}, "leave no value"),
        ({"bounds": [(0, 1), (0, 1)]}, "bounds must be a tuple"),
        ({"bounds": {"sigma": (0, 1)}}, "'sigma', which is not a parameter"),
        ({"fixed": {"theta": 1}}, "Every parameter is fixed"),
        ({"fixed": {"theta": 5}, "bounds": (0, 1)}, "outside its bounds"),
        ({"names": ["a", "b"]}, "names has 2 entries"),
        ({"solver": "newton"}, "solver must be"),
        ({"starts": 0}, "starts must be"),
        ({"starts": [[1, 2]]}, "shaped like init"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(squared, 0.0, Y4, **options)


@pytest.mark.parametrize(
    ("init", "data", "message"),
    [
        (0, (Y4, Y4[:3]), r"data\[0\] has 4, data\[1\] has 3"),
        (0, np.zeros(0), "no rows"),
        (0, [], "no rows"),
        (0, None, "no data"),
        (0, (Y4, 3.0), "single value"),
        (0, ["1", "2"], "not real numbers, such as '1'"),
        (0, Y4 + 1j, "not real numbers"),
        (0, pd.Series(pd.to_datetime(["2020", "2021"])), "dates or durations"),
        (0, pl.DataFrame({"y": Y4}).lazy(), "collect"),
        (0, pd.DataFrame([[1, 2]], columns=["y", "y"]), "repeated column names"),
        (np.nan, Y4, "init holds a value that is not finite"),
        ("0", Y4, "init must hold real numbers"),
        (None, Y4, "no parameters"),
    ],
)
def test_bad_data_or_start(init, data, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(squared, init, data)


def test_pandas_objects_in_different_orders_are_ambiguous():
    y = pd.Series(Y4)
    with pytest.raises(mx.InputError, match="different pandas indexes"):
        mx.fit(lambda m, r: squared(m, r[0] * r[1]), 0, (y, y[::-1]))
    with pytest.raises(mx.InputError, match="different pandas indexes"):
        mx.fit(squared, 0, y, weights=y[::-1])


LONG = np.linspace(0, 1, 300)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda t, y: y - t, "returned 2 values.*mx.equations"),
        (lambda t, y: None, "return statement"),
        (mx.equations(lambda t, y: y - t[0]), "1 equations for 2 parameters"),
        (lambda t, y: jnp.mean((LONG - t[0]) ** 2), "closure"),
        (lambda t, y: jnp.sum((y - LONG * t[0]) ** 2), "closure"),
        (lambda t, y: (LONG - t[0]) ** 2, "whole data set"),
        (lambda t, y: np.exp(t[0]) - y, "jax.numpy"),
        (lambda t, y: math.exp(t[0]) - y, "Python number"),
        (lambda t, y: t[0] if y > 0 else t[1], "jnp.where"),
        (lambda t, y: (y - t[2]) ** 2, "past the end"),
        (lambda t, y: (y - t[(y > 0.5) + 1]) ** 2, "past the end of an array in rows 150"),
        (lambda t, y: jnp.sum((y - t[jnp.array([0, 2])]) ** 2), "past the end"),
        (lambda t, y: jax.lax.cond(y > 2, lambda: t[0], lambda: t[5] ** 2), "past the end"),
        (lambda t, y: jnp.ones(3) @ t - y, r"params is array\(2,\) and row is number"),
        (lambda t: t, "f\\(params, row\\)"),
        ("y ~ x", "must be a function"),
    ],
)
def test_functions_written_wrongly(model, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(model, [0.0, 0.0], LONG)


def test_labels_that_count_from_one():
    with pytest.raises(mx.InputError, match=r"rows 2, 3 .*subtract 1"):
        mx.fit(lambda t, r: squared(t[r[0]], r[1]), [0, 0], ([1, 1, 2, 2], Y4))


def test_a_label_of_minus_one_is_not_the_last_category():
    codes = pd.Categorical(["a", None, "b", "b"]).codes
    with pytest.raises(mx.InputError, match=r"row 1 .*-1 for missing"):
        mx.fit(lambda t, r: squared(t[r[0]], r[1]), [0, 0], (codes, Y4))


def test_a_discarded_read_past_the_end_is_harmless():
    loss = lambda t, r: squared(jnp.where(r[0] == 2, 0.0, t[r[0]]), r[1])  # noqa: E731
    assert_allclose(mx.fit(loss, [0, 0], ([0, 1, 1, 2], Y4)).estimate, [1, 3])


def test_rows_where_the_function_is_undefined_are_named_as_the_caller_counts_them():
    psi = mx.equations(lambda t, y: jnp.log(y) - t)
    with pytest.raises(mx.InputError, match="in row 1 "):
        mx.fit(psi, 0, [1, -1, 2])
    with pytest.raises(mx.InputError, match="in row 2 "):
        mx.fit(psi, 0, [np.nan, 1, -1, 2], missing="drop")


def test_text_that_the_function_reads():
    for data in (pd.DataFrame(COLUMNS), COLUMNS):
        for use in (lambda label: label == "unit 0", lambda label: 2.0 * jnp.asarray(1) * label):
            with pytest.raises(mx.InputError, match=r"id'? holds values that are not real"):
                mx.fit(lambda m, r, use=use: squared(m, r["y"] + use(r["id"])), 0, data)
    with pytest.raises(mx.InputError, match="no column 'z'"):
        mx.fit(lambda m, r: squared(m, r["z"]), 0, pd.DataFrame(COLUMNS))


def test_fit_refuses_to_run_under_a_transform():
    for run in (
        lambda x: mx.fit(squared, x, Y4),
        lambda x: mx.fit(squared, 0, x * Y4),
        lambda x: mx.fit(lambda m, y: squared(m, x * y), 0, Y4),
    ):
        with pytest.raises(mx.InputError, match="under jit"):
            jax.jit(run)(1.0)


def test_limits_are_refused_at_once():
    began = time.perf_counter()
    with pytest.raises(mx.InputError, match="limit is 10,000"):
        mx.fit(lambda t, y: squared(t[0], y), np.zeros(10**7), Y4)
    assert time.perf_counter() - began < 5
    res = mx.fit(lambda t, y: squared(t[0], y), np.zeros(401), Y4)
    with pytest.raises(mx.InputError, match="limit is 400"):
        res.third_derivatives()


def test_names_follow_the_tree_in_the_order_typed():
    Pair = namedtuple("Pair", "z a")
    init = {"w": np.zeros((1, 2)), "inner": {"b": 0, "a": (0, [0])}, "pair": Pair(0, 0)}

    def loss(p, y):
        w, inner, pair = p.values()
        flat = jnp.hstack([w.ravel(), inner["b"], *inner["a"], *pair])
        return jnp.sum(squared(flat, y + jnp.arange(7)))

    res = mx.fit(loss, init, Y4, names={"w": ["left", "right"]}, fixed={"inner.a": [7, 8]})
    assert res.names == [
        "left",
        "right",
        "inner.b",
        "inner.a[0]",
        "inner.a[1][0]",
        "pair.z",
        "pair.a",
    ]
    assert_allclose(res.estimate, 4 + np.arange(7))
    assert list(res.params) == list(res.se) == ["w", "inner", "pair"]
    assert res.params["w"].shape == (1, 2)
    assert_allclose(res.params["pair"].a, 10)


def test_equations_shaped_like_the_parameters_are_matched_by_key():
    psi = mx.equations(lambda p, y: {"a": 2 * y - p["a"], "z": y - p["z"]})
    res = mx.fit(psi, {"z": 0, "a": 0}, Y4)
    assert_allclose(res.hessian(), -np.eye(2))
    assert_allclose(res.estimate, [4, 8])
