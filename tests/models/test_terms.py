"""What a formula's names, functions and dot stand for, in the fit and on other rows."""

import datetime
from math import sqrt  # noqa: F401  A formula must not mistake this for its own.

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from formulaic.transforms import stateful_transform
from numpy.testing import assert_allclose, assert_array_equal
from small_table import T12

import mest_jax as mx
from mest_jax.models.formulas.columns import Source
from mest_jax.models.formulas.inputs import design
from mest_jax.models.formulas.reader import TRACED, Reader
from mest_jax.models.stages.prepare import prepare

M = mx.models


def encoded(terms, table=T12, counts=None):
    reader = Reader(design(terms, "The design"), source := Source(table))
    return reader, reader.learn(np.arange(source.n_rows), counts)


def columns_by_stage(model, table, field="x", **options):
    stages = getattr(model, "stages", None) or {"": model.stage}
    planned = prepare(stages, table, options).stages
    return [own.readers[field].names[1:] for own in planned.values() if field in own.readers]


def hinge(x):
    return np.maximum(x - 3, 0) ** 2


def jax_log(x):
    return jnp.log(jnp.asarray(x))


@stateful_transform
def from_least(x, _state=None):
    return x - _state.setdefault("least", x.min())


# R 4.2.2 with splines: m <- lm(y ~ terms, T12); coef(m); predict(m, the new row below)
@pytest.mark.parametrize(
    ("terms", "beta", "predicted"),
    [
        ("bs(x, knots=c(5, 2), degree=1)", [1.521828, 1.798740, 4.367474, 6.561201], 4.604935),
        ("bs(x, knots=[5, 2], degree=1)", [1.521828, 1.798740, 4.367474, 6.561201], 4.604935),
        ("ns(x, df=2)", [1.559701, 8.223249, 4.711429], 4.671522),
        ("ns(x, knots=c(3), Boundary.knots=c(1, 3.4))", [2.065088, 3.858079, 1.355730], 4.697335),
        ("0 + ns(x, df=3, intercept=TRUE)", [4.336588, 9.946622, 6.164850], 4.671522),
        ("poly(x, 2)", [5.025, 7.084544, -0.631898], 4.633740),
        ("poly(x, 2, raw=TRUE)", [1.009954, 1.160656, -0.035797], 4.633740),
        ("cut(x, 3)", [2.84, 2.593333, 4.61], 5.433333),
        ("cut(x, c(0, 2, 5, Inf))", [2.066667, 2.733333, 4.913333], 4.8),
        ("cut(x, c(0.5, 3, 5.9, 8), right=FALSE, include.lowest=TRUE)", [2.65, 2.325, 4.8], 4.975),
        ('relevel(factor(g), ref="b")', [4.55, -0.425, 1.85], 4.55),
        ('factor(g, levels=c("c", "a", "b"))', [6.4, -2.275, -1.85], 4.55),
        ("sqrt(x) + log(z, 2)", [-7.755731, 3.003107, 0.900784], 5.274954),
        ("log1p(abs(x - 4)) + as.factor(a)", [4.086962, -0.143478, 2.167472], 6.196259),
        ("pmin(x, 3) + ifelse(z > 200, x, 0)", [0.137855, 1.620281, 0.421460], 6.473809),
        (
            "I((x > 2) + (z > 200)) + scale(x, scale=FALSE)",
            [3.566351, 1.166919, 0.713364],
            5.418669,
        ),
        ("x + ceiling(x) + offset(log10(z))", [-0.617053, 1.142787, -0.317585], 4.589481),
        ("plogis(x - 3) + qnorm(z / 600)", [1.856048, 5.528062, 1.446819], 5.297042),
        ("0 + interaction(a, x > 3) + offset(x)", [0.966667, 1.2, 0.066667, 1.175], 4.675),
    ],
)
def test_functions_match_r(terms, beta, predicted):
    res = mx.fit(M.linear(f"y ~ {terms}"), data=T12)
    assert_allclose(res.estimate, beta, atol=1e-6)
    new = {"x": 3.5, "z": 300, "g": "b", "a": 1}
    assert_allclose(res.predict(new).estimate, predicted, atol=1e-6)


def test_random_formulas_give_formulaics_matrix():
    factors = [
        *("x", "g", "C(a)", "log(z)", "scale(z)", "center(log(x))", "{x > 3}"),
        *("poly(x, 3)", "poly(z, 2, raw=True)", "standardize(x)", "from_least(x)", "hinge(x)"),
        *("bs(x, df=5)", "bs(z, df=4, degree=2, include_intercept=True)", "bs(x, 3, degree=0)"),
        "bs(x, df=4, lower_bound=1, upper_bound=7, extrapolation='clip')",
        "bs(x, knots=[3], lower_bound=1, upper_bound=7, extrapolation='extend')",
        *("cr(x, df=4, constraints='center')", "cr(x, knots=[5, 2], upper_bound=7)"),
        *("cc(x, df=4, constraints='center')", "cc(x, knots=[5, 2], upper_bound=7)"),
        *("C(g, contr.sum)", "C(g, contr.poly)", "C(g, Treatment('b'))", "C(g, contr.helmert)"),
        *("C(g, levels=['c', 'a', 'b'])", "C(x > 3, contr.diff)", "g.str.upper()"),
        *("z.apply(lambda z: z % 7)", "scale(bs(z))"),
    ]
    rng, new = np.random.default_rng(0), T12[2:9].assign(x=lambda t: t.x + 0.3)
    for first in factors:
        a, b, c = rng.permutation([first, *rng.choice(factors, 2, replace=False)])
        forms = [f"{a} * {b} + {c}", f"0 + {a}:{b} + {c}", f"{a}:{b}:{c}", f"({a} + {b}) / {c}"]
        terms = str(rng.choice(forms))
        want = formulaic.model_matrix(terms, T12, context=globals())
        reader, got = encoded(terms)
        assert reader.names == list(want.columns), terms
        assert_allclose(got, want, 1e-10, 1e-11, err_msg=terms)
        again = want.model_spec.get_model_matrix(new, context=globals())
        assert_allclose(reader.on(Source(new), None, {}), again, 1e-10, 1e-11, err_msg=terms)


def test_names_that_differ_only_in_symbols_share_nothing():
    table = T12.rename(columns={"x": "cost (%)", "z": "cost ($)"})
    res = mx.fit(M.linear("y ~ scale(`cost (%)`) + scale(`cost ($)`)"), data=table)
    assert res.names[1:] == ["scale(`cost (%)`)", "scale(`cost ($)`)"]
    # R: coef(lm(y ~ scale(x) + scale(z), T12))
    assert_allclose(res.estimate, [5.025, 1.96719, 0.96452], atol=1e-5)
    assert_allclose(res.predict(table[3:5]).estimate, res.predict().estimate[3:5])


@pytest.mark.parametrize(
    "name",
    [
        *("area (m²)", "C", "I", "log", "scale", "np", "Intercept", "log(z)", "x:z", "g[T.b]", "."),
        *("class", "yield", "None", "1", "a.b", "it's", 'say "a"', "a\\b", "a~b|c", "µg", "आयु"),
    ],
)
def test_any_name_works_in_any_term(name):
    terms = "{0} + log({0}):C(g) + I(np.sqrt({0}) ** 3) + scale({0}):z + log(z) + g + w:z"
    table = T12.assign(w=T12.y)
    want = encoded(terms.format("x"), table)[1]
    is_word = name.replace(".", "").isidentifier() and name != "None"
    for spelled in (f"`{name}`", f"Q({name!r})", *[name] * is_word):
        reader, got = encoded(terms.format(spelled), table.rename(columns={"x": name}))
        assert_array_equal(got, want)
        assert len(set(reader.names)) == len(reader.names)


def test_integer_labels_and_odd_levels():
    table = pd.DataFrame({0: T12.x, 1: T12.z, "y": T12.y})
    res = mx.fit(M.linear("y ~ ."), data=table)
    assert res.names == ["Intercept", "0", "1"]
    assert_allclose(res.predict(table).estimate, encoded("x + z")[1] @ res.estimate)
    assert_allclose(res.predict(kind=lambda beta, row: row["1"]).estimate, T12.z)
    assert encoded("g", T12.assign(g=["A", "__other__"] * 6))[0].names[1:] == ["g[T.__other__]"]
    assert encoded("C(k)", {"k": [0.1 + 0.2, 0.3, 1]})[0].names[1:] == ["C(k)[T.1]"]


def test_a_callers_own_function_comes_first_but_not_an_import():
    def center(x):
        return x - 1

    scale = 10
    reader = Reader(design("0 + center(x) + I(x / scale) + sqrt(x) + exp10(x)", ""), Source(T12))
    want = np.column_stack([center(T12.x), T12.x / scale, T12.x**0.5, 10**T12.x])
    assert_allclose(reader.learn(np.arange(12)), want)


DAYS = pd.to_datetime(["2020-03-01", "2020-01-10", "2021-01-02"] * 4)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"d": DAYS}),
        pd.DataFrame({"d": DAYS.tz_localize("+09:00")}),
        pd.DataFrame({"d": DAYS.date}),
        pl.DataFrame({"d": DAYS.date.tolist()}),
        pa.table({"d": DAYS.to_numpy()}),
        {"d": DAYS.to_numpy().astype("datetime64[ns]")},
        {"d": DAYS.date.tolist()},
    ],
)
def test_dates_are_levels(table):
    reader, got = encoded("C(d)", table)
    assert reader.names[1:] == ["C(d)[T.2020-03-01]", "C(d)[T.2021-01-02]"]
    assert_array_equal(got[:3], [[1, 1, 0], [1, 0, 0], [1, 0, 1]])
    for day in ("2021-01-02", datetime.date(2021, 1, 2), np.datetime64("2021-01-02")):
        assert_array_equal(reader.on(Source({"d": [day]}), None, {}), [[1, 0, 1]])
        assert_array_equal(reader.at({"d": day})[0], [1, 0, 1])
    reader, got = encoded("0 + as.numeric(d) + d.dt.month", table)
    assert_array_equal(got[:3] - got[1], [[51, 2], [0, 0], [358, 0]])
    assert reader.on(Source({"d": ["2030-07-01"]}), None, {})[0, 1] == 7
    assert encoded("C(d, contr.treatment('2020-03-01'))", table)[0].names[1].endswith("01-10]")
    with pytest.raises(mx.InputError, match=r"Write C\(d\)"):
        encoded("d", table)


def test_what_is_learnt_counts_repeated_rows_and_stays_for_new_ones():
    terms = "scale(x) + poly(z, 2) + bs(x, df=5) + ns(z, 3) + cr(x, 3, constraints='center')"
    terms += " + I((x - median(x)) / sd(x) + mean(z)) + cut(z, quantile(z), include.lowest=True)"
    counts = np.array([1, 3, 1, 2, 5, 1, 1, 4, 1, 1, 2, 1.0])
    reader, got = encoded(terms, counts=counts)
    repeated = encoded(terms, T12.iloc[np.repeat(range(12), counts.astype(int))])[0]
    assert_allclose(got, repeated.on(Source(T12), None, {}), atol=1e-12)
    assert_allclose(reader.on(Source(T12[4:5]), None, {}), got[4:5], atol=1e-12)


def test_spline_bases_at_ties_and_with_two_cyclic_knots():
    basis = encoded("bs(pmin(x, 3), df=5)")[1]
    assert np.linalg.matrix_rank(basis) == 5
    assert_allclose(basis[-1], [1, 0, 0, 0, 0, 1])
    # Through 1, 0, 1 with level ends, the periodic spline is the cubic 1 - 3 t^2 + 2 t^3.
    t = np.array([0, 0.3, 1, 2])
    assert_allclose(encoded("0 + cc(t, knots=[1])", {"t": t})[1][1, 0], 1 - 3 * 0.09 + 2 * 0.027)


def test_a_term_that_depends_on_other_rows_is_refused_only_if_they_change():
    reader, got = encoded("a + I(x - x.mean()) + x.shift(-1).fillna(0)")
    assert_array_equal(reader.at({"a": 1})[:, 2:], got[:, 2:])
    with pytest.raises(mx.InputError, match="depends on other rows"):
        encoded("x.shift(-1).fillna(0)")[0].on(Source(T12), None, {})
    with pytest.raises(mx.InputError, match="depends on other rows"):
        reader.completed(lambda: jnp.zeros(1), {"x": jnp.ones(())})


@pytest.mark.parametrize(
    "terms",
    [
        "x * g + I(x ** 2):z + log(x):C(g, contr.sum) + I(x * (g == 'a')) + hinge(x)",
        "jax_log(x) + poly(x, 3) + scale(log1p(x)) + bs(x, df=5):a + I((x - mean(x)) / sd(z))",
        "ns(x, df=3) + cr(x, df=3) + cc(x, df=3) + pmax(x, 3.3) + x.clip(upper=5) + plogis(x)",
        "cut(x, 3):x + C(x > 3) + ifelse((z > 200) & (x < 6), sqrt(x), z) + np.where(a, x, 0)",
    ],
)
@jax.enable_x64()
def test_a_computed_value_and_its_slope_reach_every_term(terms):
    reader, x = encoded(terms)[0], 0.9 * T12.x.to_numpy() + 0.21

    def row(parts, x):
        return jax.jvp(lambda x: reader.completed(lambda: parts, {"x": x}), (x,), (1.0,))

    parts = reader.at({"x": TRACED}) if reader.columns.keys() - {"x"} else x
    values, slopes = jax.jit(jax.vmap(row))(parts, x)
    at, up, down = (reader.on(Source(T12.assign(x=x + h)), None, {}) for h in (0, 1e-6, -1e-6))
    assert_allclose(values, at, 1e-12, 1e-12)
    assert_allclose(slopes, (up - down) / 2e-6, 1e-6, 1e-7)


def test_marginal_effects_match_their_closed_forms():
    table = T12.assign(k=np.rint(T12.y))
    res = mx.fit(M.poisson("k ~ x + I(x ** 2)"), data=table)

    def effects(beta, row):
        slope = jax.grad(lambda x: row.at(x=x).predict(beta))(row["x"])
        return jnp.array([slope, row.at(x=row["x"] + 1).predict(beta) - row.predict(beta)])

    def closed(beta, row):
        now, then = (
            jnp.exp(beta[0] + beta[1] * x + beta[2] * x**2) for x in row["x"] + np.r_[0, 1]
        )
        return jnp.array([now * (beta[1] + 2 * beta[2] * row["x"]), then - now])

    got, want = res.average(effects), res.average(closed)
    assert_allclose([got.estimate, got.se], [want.estimate, want.se], 1e-9)
    assert_allclose(res.predict({"x": [2, 9]}, effects).se, res.predict({"x": [2, 9]}, closed).se)


def test_a_computed_value_outside_a_terms_domain_gives_no_number():
    res = mx.fit(M.linear("y ~ C(a) + bs(x, df=2, degree=1)"), data=T12)
    flipped = res.predict(kind=lambda beta, row: row.at(a=1 - row["a"]).predict(beta))
    assert_allclose(flipped.estimate, res.predict(T12.assign(a=1 - T12.a)).estimate)
    for g in (
        lambda beta, row: row.at(a=row["a"] + 1).predict(beta),
        lambda beta, row: row.at(x=row["x"] + 1).predict(beta),
        lambda beta, row: jax.grad(lambda a: row.at(a=a).predict(beta))(row["a"]),
    ):
        with pytest.raises(mx.InputError, match=r"row\.at"):
            res.average(g)


def test_the_dot_keeps_the_outcome_out_of_the_propensity():
    res = mx.fit(M.ipw("y", "a ~ ."), data=T12[["y", "a", "x"]])
    # R: p <- fitted(glm(a ~ x, binomial, T12)), and the difference of the two weighted means.
    assert_allclose(res.params["ate"], 1.08224, atol=1e-5)
    assert "another role: y." in res.notes[0]


@pytest.mark.parametrize(
    ("model", "options", "want"),
    [
        (M.poisson("y ~ .", exposure="z", offset="log(x)"), {}, [["a"]]),
        (M.poisson("y ~ . + offset(log(z))"), {"weights": T12.x}, [["a"]]),
        (M.linear("y ~ . + z"), {"cluster": ["z", "a"]}, [["x", "z"]]),
        (M.linear("y ~ ."), {"freq_weights": "z", "strata": T12.a.to_numpy()}, [["x"]]),
        (M.linear("y ~ ."), {"subset": "a", "fpc": "z"}, [["x"]]),
        (M.linear("y ~ ."), {"replicate_weights": ["x", "z"], "replicate_scale": 1}, [["a"]]),
        (M.logistic("a ~ .", trials="z"), {}, [["x", "y"]]),
        (M.accelerated_failure_time("y ~ .", event="a == 1"), {}, [["x", "z"]]),
        (M.aipw("y ~ .", "a ~ ."), {}, [["x", "z"], ["x", "z", "a"]]),
        (M.g_formula("y ~ .", "a"), {}, [["x", "z", "a"]]),
        (M.regression_calibration("y ~ .", "x ~ z"), {}, [["z"], ["x", "a"]]),
        (M.regression_calibration("y ~ x", "x ~ ."), {}, [["z", "a"], ["x"]]),
        (mx.stack(one=M.linear("y ~ ."), two=M.linear("z ~ .")), {}, [["x", "a"], ["x", "a"]]),
    ],
)
def test_the_dot_leaves_out_columns_with_another_role(model, options, want):
    assert columns_by_stage(model, T12.drop(columns="g"), **options) == want


@pytest.mark.parametrize(
    ("formula", "regressors", "instruments"),
    [
        ("y ~ . + a | z + a", ["x", "a"], ["z", "a"]),
        ("y ~ . - z | z + a", ["x", "a"], ["z", "a"]),
        ("y ~ x + a | . - x", ["x", "a"], ["z", "a"]),
        ("y ~ . - z | . - x", ["x", "a"], ["z", "a"]),
        ("y ~ x | .", ["x"], ["z", "a"]),
    ],
)
def test_the_dot_beside_instruments(formula, regressors, instruments):
    model, table = M.two_stage_least_squares(formula), T12.drop(columns="g")
    assert columns_by_stage(model, table) == [regressors]
    assert columns_by_stage(model, table, "z") == [instruments]


def test_the_dot_of_a_further_design_leaves_out_the_response():
    model = M.zero_inflated("a ~ x", zero=".", exposure="z")
    assert columns_by_stage(model, T12.drop(columns="g"), "zero") == [["x", "y"]]


def test_the_dot_leaves_out_the_column_that_an_argument_was_made_from():
    table = T12[["x", "z", "a"]]
    assert mx.fit(M.poisson("a ~ .", offset=np.log(T12.z)), data=table).names == ["Intercept", "x"]
    linear = M.linear("a ~ .")
    assert mx.fit(linear, data=table, weights=T12.z / 7).names == ["Intercept", "x"]
    assert mx.fit(linear, data=table, weights=1 / T12.z).names == ["Intercept", "x", "z"]


def test_a_product_with_the_treatment_is_refused_however_it_is_transformed():
    x, y = np.random.default_rng(0).normal(size=(2, 60))
    table = {"x": x, "y": y, "a": np.arange(60) % 2, "ax": np.arange(60) % 2 * x}
    with pytest.raises(mx.InputError, match="ax varies in one arm"):
        mx.fit(M.g_formula("y ~ a + center(x) + scale(ax)", "a"), data=table)


def test_groups_with_another_reference_level_are_not_compared():
    table = T12.assign(g=list("acac" * 2 + "bcbc"), site=np.arange(12) // 4)
    fits = mx.fit_many(M.linear("y ~ g"), data=table, by="site")
    assert list(fits.status) == ["regular", "regular", "invalid"]
    assert "g = b" in fits.messages[2]
