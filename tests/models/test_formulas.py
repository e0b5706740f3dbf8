"""Formulas, arrays and tables as users hold them, and predictions on new rows."""

import subprocess
import sys

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from helpers import assert_cov, compilations, least_squares, ols
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx
from mest_jax.models.formulas.columns import Source
from mest_jax.models.formulas.inputs import design
from mest_jax.models.formulas.reader import Reader
from mest_jax.problem.columns import as_codes

M = mx.models
# Every fit here has four coefficients, and so shares its compiled code.
FORMULA = "y ~ x * g"


def make_table(n=120, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=n), rng.choice(["a", "b"], n)
    y = 1 + x * (g == "b") + rng.normal(size=n)
    more = {"w": rng.uniform(1, 2, n), "id": rng.integers(0, 20, n), "k": rng.integers(1, 4, n)}
    return pd.DataFrame({"y": y, "x": x, "g": g, **more, "note": None})


@pytest.fixture
def table():
    return make_table()


def matrix(table):
    b = table.g == "b"
    return np.column_stack([np.ones(len(table)), table.x, b, table.x * b])


def assert_same(got, want):
    assert got.names == want.names
    assert_allclose(got.estimate, want.estimate, rtol=1e-8)
    assert_cov(got.cov, want.cov, 1e-8)


def test_fit_and_predictions_match_statsmodels(table):
    res, peer = mx.fit(M.linear(FORMULA), data=table), smf.ols(FORMULA, table).fit(cov_type="HC0")
    assert_allclose(res.estimate, peer.params[res.names])
    new = pd.DataFrame({"g": ["b", "b", None], "x": [0.5, 9, 1]}, index=["p", "q", "r"])
    got, want = res.predict(new).to_frame(), peer.get_prediction(new[:2]).summary_frame()
    assert_allclose(got[:2], want.iloc[:, :4])
    assert list(got.index) == ["p", "q", "r"] and got.loc["r"].isna().all()
    assert "1 rows have no prediction" in res.predict(new).summary()
    assert_allclose(res.predict().se, peer.get_prediction().se_mean)


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.astype({"g": pd.CategoricalDtype(["unused", "a", "b"])}),
        lambda t: t.astype({"g": "string", "x": "Float64", "y": object}).set_axis([7] * len(t)),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: {name: t[name].tolist() for name in t},
        pl.from_pandas,
        lambda t: pl.from_pandas(t).cast({"g": pl.Categorical}),
        lambda t: pl.from_pandas(t).cast({"g": pl.Enum(["a", "unused", "b"])}),
        pa.Table.from_pandas,
        lambda t: pa.Table.from_pandas(t.astype({"g": "category"})),
    ],
)
def test_tables_of_any_kind_with_gaps(table, convert):
    options = {"weights": "w", "cluster": "id"}
    want = mx.fit(M.linear(FORMULA), data=table[3:], **options)
    table.loc[0, "g"], table.loc[1, "x"], table.loc[2, "y"] = None, np.nan, np.nan
    got = mx.fit(M.linear(FORMULA), data=convert(table), missing="drop", **options)
    assert_same(got, want)
    assert_array_equal(got.rows, np.arange(3, 120))
    assert_allclose(got.predict(convert(table)).estimate[3:], want.predict().estimate)
    with pytest.raises(mx.InputError, match="Column 'x' is missing in row 1 "):
        mx.fit(M.linear(FORMULA), data=convert(table), **options)


@pytest.mark.parametrize(
    "terms", ["bs(x, df=3)", "center(x) * g", "poly(x, 2) + C(k > 1)", "C(k) + x"]
)
def test_encodings_are_learnt_from_the_rows_used(table, terms):
    model = M.linear(f"y ~ {terms}")
    want = mx.fit(model, data=table[4:], weights="w", cluster="id")
    table.loc[:3, "x"], table.loc[:3, "g"], table.loc[:3, "k"] = 50.0, "rare", 9
    table = table.astype({"k": float, "id": float})
    table.loc[0, "y"], table.loc[1, "w"], table.loc[2, "id"] = np.nan, 0, np.nan
    table.loc[3, ["x", "k"]] = np.nan
    got = mx.fit(model, data=table, weights="w", cluster="id", missing="drop")
    assert_same(got, want)
    assert_allclose(got.predict(table[10:11]).estimate, want.predict().estimate[6])


@pytest.mark.parametrize(
    "terms", ["x * g * h", "0 + g:h + x:w", "x:h + g:h:w", "C(h) + 2.5:x", "0 + h + x:g", "1"]
)
def test_products_of_columns_give_formulaics_matrix(table, terms):
    table["h"] = pd.Categorical.from_codes(table.k, ["unused", "z", "m", "a"])
    used = table.assign(h=table.h.cat.remove_unused_categories())
    want = formulaic.model_matrix(terms, used)
    reader = Reader(design(terms, "The design"), Source(table))
    assert_allclose(reader.learn(np.arange(len(table))), want, rtol=1e-15)
    assert reader.names == list(want.columns)
    new = table[table.h != "z"].astype({"h": str})
    assert_allclose(reader.on(Source(new), None, {}), want.loc[new.index], rtol=1e-15)


def test_text_gets_the_same_codes_in_any_table():
    text = ["b", None, "é", "10", "B", "9", "b"]
    columns = pl.Series(text), pl.Series(text, dtype=pl.Categorical), pa.chunked_array([text])
    for column in (*columns, columns[2].dictionary_encode(), pd.Series(text)):
        assert_array_equal(as_codes(column, "g"), [3, -1, 4, 0, 2, 1, 3])
    assert_array_equal(as_codes(pa.chunked_array([[10, 9]]).dictionary_encode(), "g"), [1, 0])
    assert_array_equal(as_codes(pl.Series([None], dtype=pl.String), "g"), [-1])


def test_levels_that_are_equal_keep_their_own_names(table):
    for levels in ([0, 1], [False, True]):
        table["h"] = pd.Categorical.from_codes(table.k % 2, levels)
        assert mx.fit(M.linear("y ~ x * h"), data=table).names[2] == f"h[T.{levels[1]}]"


@pytest.mark.parametrize("options", [{"cluster": "id"}, {"cov": "HC3", "fixed": {"x": 0.0}}])
def test_predictions_agree_with_the_delta_method(table, options):
    res, X = mx.fit(M.linear(FORMULA), data=table, **options), matrix(table[:3])
    got = res.predict(table[:3], lambda beta, row: jnp.array([row.x @ beta, beta[2] * beta[3]]))
    want = res.transform(lambda beta: jnp.append(X @ beta, beta[2] * beta[3]))
    assert_allclose(got.conf_int()[:, 0], want.conf_int()[:3])
    assert_allclose(got.conf_int()[0, 1], want.conf_int()[3])


def test_integers_do_not_overflow_and_names_may_be_odd(table):
    big = (table.w * 1e5).astype("int32")
    odd = table.assign(**{"a b": big, "c.d": table.k.astype("uint8"), "scale": table.x})
    power = 4
    res = mx.fit(
        M.linear(f"np.log(w) ~ I(`a b` ** power) + I(Q('c.d') - {power}) + scale"), data=odd
    )
    X = np.column_stack([np.ones(120), big.astype(float) ** 4, table.k - 4.0, table.x])
    assert_allclose(res.estimate, ols(X, np.log(table.w).to_numpy())[0], rtol=1e-7)
    assert mx.fit(M.linear("y ~ ."), data=table[["x", "y", "w", "k"]]).names[1:] == ["x", "w", "k"]


def test_terms_are_selected_and_tested_by_name(table):
    res, columns = mx.fit(M.linear("y ~ C(k) + x"), data=table), ["C(k)[T.2]", "C(k)[T.3]"]
    assert res.select("C(k)").names == columns
    assert_allclose(res.select("x", "C(k)").cov, res.cov[np.ix_([3, 1, 2], [3, 1, 2])])
    assert (res.select("x").params, res.select("x").se) == pytest.approx((res.params[3], res.se[3]))
    beta = res.params[1:3]
    assert_allclose(
        res.wald_test("C(k)").statistic, beta @ np.linalg.solve(res.cov[1:3, 1:3], beta)
    )
    assert res.lr_test("C(k)").df == res.score_test(["C(k)"]).df == 2
    assert_allclose(res.predict(table.iloc[5]).estimate, res.predict().estimate[5])


def test_arrays(table):
    X, y = matrix(table), table.y.to_numpy()
    beta, cov = ols(X, y)
    named = pd.DataFrame(X, columns=list("pqrs"))
    res = mx.fit(M.linear(), data=(named, table.y))
    assert res.names == list("pqrs")
    assert_cov(res.cov, cov, 1e-9)
    assert_allclose(res.predict(named[list("srqp")]).estimate, X @ beta)
    assert_same(mx.fit(M.linear((list("pqrs"), "y")), data=named.assign(y=y)), res)
    res = mx.fit(M.linear((X, y)))
    kept, X[:] = X.copy(), 0
    assert_allclose(res.predict().estimate, kept @ beta)
    assert_allclose(res.predict(kept[:2]).estimate, kept[:2] @ beta)
    with pytest.raises(mx.InputError, match="had 4 columns"):
        res.predict(kept[:, :3])


def test_arrays_need_no_formula_extra():
    code = (
        "import sys; sys.modules.update(pandas=None, formulaic=None)\n"
        "import numpy as np, mest_jax as mx\n"
        "print(mx.fit(mx.models.linear(), data=(np.ones((4, 1)), [1, 2, 4, 9])).params.round(6))\n"
        "mx.fit(mx.models.linear('y ~ x'), data={'y': [1, 2], 'x': [1, 2]})"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "[4.]\n"
    assert 'pip install "mest-jax[formula]"' in run.stderr


def test_other_data_of_the_same_width_do_not_recompile(table):
    mx.fit(M.linear(FORMULA, ridge=1.0), data=table).predict(table)
    with compilations() as seen:
        mx.fit(M.linear("w ~ k * g", ridge=2.0), data=make_table(110, 1)).predict(table[:115])
    assert not seen


def test_a_singular_fit_predicts_only_what_is_identified(table):
    table = table[(table.g == "a") | (table.k == 1)].assign(h=lambda t: t.k > 1)
    res = mx.fit(M.linear("y ~ g * h"), data=table)
    predicted = res.predict({"g": ["b", "b"], "h": [False, True]})
    cell = table.y[table.g == "b"]
    assert_allclose(predicted.se, [cell.std(ddof=0) / np.sqrt(len(cell)), np.nan])
    assert "not identified" in predicted.notes[0]


def test_a_formula_feeds_a_function_of_x_and_y(table):
    want = mx.fit(M.linear(FORMULA), data=table)
    res = mx.fit(mx.formula(least_squares, FORMULA, predict=lambda b, row: row.x @ b), data=table)
    assert_same(res, want)
    assert_allclose(res.predict(table[:3]).se, want.predict().se[:3])


def test_a_function_with_more_parameters_and_columns(table):
    @mx.equations
    def psi(params, row):
        error = row["y"] - row.x @ params["beta"]
        return (
            error * row.x,
            (error**2 - row.z @ params["variance"]) * row.z,
            row["w"] - params["w"],
        )

    model = mx.formula(psi, "~ center(x)", z="0 + g", extra={"variance": "z", "w": 1.0})
    table.loc[0, "w"] = np.nan
    res, rest = mx.fit(model, data=table, missing="drop"), table[1:]
    assert res.names == ["Intercept", "center(x)", "variance:g[a]", "variance:g[b]", "w"]
    X = np.column_stack([np.ones(119), rest.x - rest.x.mean()])
    beta, _ = ols(X, rest.y.to_numpy())
    variances = ((rest.y - X @ beta) ** 2).groupby(rest.g).mean()
    assert_allclose(res.estimate, [*beta, *variances, rest.w.mean()])
    spread = res.predict({"g": ["b"]}, lambda params, row: jnp.sqrt(row.z @ params["variance"]))
    assert_allclose(spread.estimate, np.sqrt(variances["b"]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ z", "no column 'z'"),
        ("y ~ log(z)", "no column 'z'"),
        ("y ~ I(table.w)", "no column 'table'"),
        ("y ~ x +", "cannot be read"),
        ("~ x", "needs a response"),
        ("y ~ x ** 2", r"write I\(x \*\* 2\)"),
        ("y ~ log(w) ^ 2", r"write I\(log\(w\) \*\* 2\)"),
        ("y ~ (x - 1) ** 2", "do no arithmetic"),
        ("y ~ x - 18", "do no arithmetic"),
        ("y ~ I(x ^ 2)", r"as I\(x \*\* 2\)"),
        ("y ~ x:offset(w)", "a term of its own"),
        ("y ~ . - notes", "no column 'notes'"),
        ("y ~ root(x)", r"no function root\(\)"),
        ("y ~ max(x, 0)", "use pmax"),
        ("y ~ bs(w, knots=[0, 1.5])", "strictly between"),
        ("y ~ poly(k, 3)", "less than the number of distinct"),
        ("y ~ cut(x, c(0, 9))", "none of its intervals"),
        ("y ~ as.numeric(factor(k))", "their places or their values"),
        ("y ~ I(x.sort_values())", "reorders"),
        ("y ~ x | id", "cluster="),
        ("y ~ x + (1 | id)", "no random effects"),
        ("Surv(w, k) ~ x", "as event="),
        ("y ~ log(x)", r"log\(x\) is NaN or infinite in rows"),
        ("y ~ lag(x)", "NaN or infinite in row 0"),
        ("y ~ C(k, levels=[1, 2])", "not among its levels"),
        ("y ~ C(pd.cut(x, [0, 1, 9]))", "NaN where no value is missing"),
        ("y ~ text", "numbers as text"),
        ("y ~ note", "'note' is missing"),
    ],
)
def test_bad_formulas(table, formula, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(M.linear(formula), data=table.assign(text=table.x.round(2).astype(str)))


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        (FORMULA, {"g": "c"}, "'g' has 'c', which the fit did not see"),
        ("y ~ C(k) + x", {"k": 7}, "not among its levels"),
        ("y ~ I(x - x.mean()) * g", {}, "depends on other rows"),
        ("y ~ bs(x, df=3)", {"x": 99.0}, "beyond upper and/or lower bounds"),
    ],
)
def test_bad_new_data(table, formula, changes, message):
    res = mx.fit(M.linear(formula), data=table)
    with pytest.raises(mx.InputError, match=message):
        res.predict(table[:5].assign(**changes))


def test_an_offset_must_line_up(table):
    with pytest.raises(mx.InputError, match="different pandas indexes"):
        mx.fit(M.linear(FORMULA, offset=table.w[::-1]), data=table)
    with pytest.raises(mx.InputError, match="has 5 rows"):
        mx.fit(M.linear(FORMULA, offset=np.ones(5)), data=table)


@pytest.mark.parametrize("labels", [["a", "[0, 1)", "[1, 2)"], ["a", "b:c]", "it's (d"]])
def test_a_term_has_all_of_its_columns_whatever_the_labels(table, labels):
    table["band"] = pd.Categorical.from_codes(table.k - 1, labels)
    res = mx.fit(M.linear("y ~ x + band"), data=table)
    assert res.select("band").names == res.names[2:]
    assert res.wald_test("band").df == 2


def test_terms_in_any_order_and_of_every_label(table):
    assert mx.fit(M.linear(FORMULA), data=table).select("g : x").names == ["x:g[T.b]"]
    assert mx.fit(M.multinomial("k ~ x"), data=table).select("x").names == ["2:x", "3:x"]


def test_predictions_line_up_with_a_shuffled_table(table):
    table = table.sample(frac=1, random_state=0)
    table.loc[5, "x"] = np.nan
    res = mx.fit(M.linear(FORMULA, offset="w"), data=table, missing="drop")
    table["fitted"] = res.predict().to_frame().estimate
    assert_allclose(table.fitted, matrix(table) @ res.estimate + table.w)
    assert_allclose(res.predict(table, offset="k").estimate, table.fitted - table.w + table.k)
    for rows, offset in ((table, table.w), (None, table.w.drop(5))):
        with pytest.raises(mx.InputError, match="different pandas indexes"):
            res.predict(rows, offset=offset.sort_index())


def test_an_average_refuses_data_that_are_not_the_fits(table):
    res = mx.fit(M.linear(FORMULA), data=table)
    for other in (table.iloc[::-1], table.assign(g="b")):
        with pytest.raises(mx.InputError, match="differs from the fit's"):
            res.average(lambda p, row: row["w"] * row.predict(p), data=other)


def test_a_threshold_that_new_rows_would_move_is_refused():
    x = np.arange(121.0) % 120
    res = mx.fit(M.linear("y ~ I(x > x.quantile(0.3))"), data={"x": x, "y": np.sin(x)})
    with pytest.raises(mx.InputError, match="depends on other rows"):
        res.predict({"x": [45, 50, 55, 58, 59]})


def test_ordered_categories_compare_and_may_be_held_by_arrow(table):
    want = mx.fit(M.linear(FORMULA), data=table).estimate
    held = pd.arrays.ArrowExtensionArray(pa.array(table.g.tolist()).dictionary_encode())
    assert_allclose(mx.fit(M.linear(FORMULA), data=table.assign(g=held)).estimate, want)
    table["g"] = pd.Categorical(table.g, ["b", "a"], ordered=True)
    assert_allclose(mx.fit(M.linear("y ~ x * I(g < 'a')"), data=table).estimate, want)


@pytest.mark.parametrize("convert", [lambda table: table, pl.from_pandas, pa.table])
def test_long_identifiers_are_never_merged(table, convert):
    table["long"] = (10**17 + table.id).astype("Int64").where(table.index > 0)
    data, options = convert(table.drop(columns="note")), {"missing": "drop"}
    got = mx.fit(M.linear(FORMULA), data=data, cluster="long", **options)
    assert_same(got, mx.fit(M.linear(FORMULA), data=table[1:], cluster="id"))
    with pytest.raises(mx.InputError, match="too long to be told apart"):
        mx.fit(M.linear("y ~ C(long)"), data=data, **options)


@pytest.mark.parametrize("term", ["I(~b)", "I(b & (x > 0))"])
def test_logic_on_a_boolean_column_says_what_to_write(table, term):
    with pytest.raises(mx.InputError, match="write b == 0"):
        mx.fit(M.linear(f"y ~ {term}"), data=table.assign(b=table.k == 1))


def test_a_start_in_another_order_keeps_each_name_with_its_estimate(table):
    def loss(p, row):
        return (row.y - row.x @ p["beta"]) ** 2 + (row["w"] - p["mean_w"]) ** 2

    model = mx.formula(loss, "y ~ x + g", extra={"mean_w": 0.0})
    start = {"mean_w": 1.0, "beta": np.zeros(3)}
    for init in (start, {"x": 1}, [0, 0, 0, 1]):
        assert_allclose(mx.fit(model, init, table).select("mean_w").params, table.w.mean())
    stacked = mx.fit(mx.stack(own=model), {"own": start}, table)
    assert_allclose(stacked.select("own.mean_w").params, table.w.mean())


@pytest.mark.parametrize("form", ["table", "dict", "arrays"])
def test_the_parametric_bootstrap_redraws_the_response(table, form):
    name, X = "y" if form == "arrays" else "out", matrix(table)
    table = table.rename(columns={"y": "out"})
    data = {"table": table, "dict": dict(table), "arrays": (X, table.out)}[form]
    res = mx.fit(M.linear(None if form == "arrays" else "out ~ x * g"), data=data)

    def sampler(key, params, row):
        return {name: row.predict(params) + 3 * jax.random.normal(key)}

    want = 3 * np.sqrt(np.linalg.inv(X.T @ X)[1, 1])
    assert_allclose(res.select(res.names[1]).bootstrap(1000, sampler=sampler).se, want, rtol=0.1)


def test_a_sampler_cannot_change_a_column_for_some_stages_only(table):
    model = mx.stack(first=M.mean("y"), second=(lambda m, row: (row["y"] - m) ** 2, 0.0))
    with pytest.raises(mx.InputError, match="not available"):
        mx.fit(model, data=table).bootstrap(10, sampler=lambda key, p, row: {"y": 0.0})


def test_columns_that_both_sum_to_zero_are_not_the_same_column():
    ids, a = np.arange(-3, 4).repeat(4), np.tile([1.0, -1], 14)
    table = {"y": np.sin(np.arange(28.0)), "a": a}
    assert mx.fit(mx.models.linear("y ~ ."), data=table, cluster=ids).names == ["Intercept", "a"]
