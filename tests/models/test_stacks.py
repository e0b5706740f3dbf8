"""Stacks, and the causal and measurement models built from them."""

import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from delicatessen import estimating_equations as ee
from helpers import Y4, assert_cov, compilations, irls, ols
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import mest_jax as mx
from mest_jax.models.stages.prepare import prepare

M = mx.models
N = 400
SWAPPED = np.tile([1, 0], (N, 1)), np.ones((N, 2))


def make_table(seed=0):
    rng = np.random.default_rng(seed)
    x, z1, z2, u = rng.normal(size=(4, N))
    a = rng.binomial(1, expit(0.6 * x))
    columns = {
        "y": 1 + x + a * (1 + x) + u,
        "b": rng.binomial(1, expit(a - x)),
        "d": z1 + z2 / 2 + u,
    }
    return pd.DataFrame({"x": x, "a": a, "z1": z1, "z2": z2, "one": 1, **columns})


@pytest.fixture
def table():
    return make_table()


def assert_solves(res, psi, weights=1.0):
    """`psi(theta)`, equations by rows in NumPy, sums to zero and gives the same sandwich."""
    theta = res.estimate
    values = np.vstack(psi(theta)) * weights
    assert_allclose(values.sum(1), 0, atol=1e-5)
    changes = [
        np.vstack(psi(theta + s)) - np.vstack(psi(theta - s)) for s in 1e-5 * np.eye(len(theta))
    ]
    influence = np.linalg.solve((np.array(changes) * weights).sum(2).T / 2e-5, values)
    assert_cov(res.cov, influence @ influence.T, 1e-6)


def columns(table, *names):
    return table[list(names)].to_numpy(float)


def test_a_loss_reads_an_earlier_stage_without_moving_it():
    def spread(variance, y, earlier):
        return ((y - earlier["centre"]) ** 2 - variance) ** 2

    model = mx.stack(centre=(lambda m, y: (y - m) ** 2, 0.0), variance=(spread, 1.0))
    res = mx.fit(model, data=Y4)
    assert res.names == ["centre", "variance"]
    assert_solves(res, lambda t: [Y4 - t[0], (Y4 - t[0]) ** 2 - t[1]])
    assert_allclose(mx.fit(model, data=Y4, fixed={"centre": 0}).params["variance"], np.mean(Y4**2))


def test_a_stage_that_starts_at_a_maximum_finds_a_minimum():
    model = mx.stack(root=(lambda t, y: (t**2 - y) ** 2, 0.0))
    assert_allclose(abs(mx.fit(model, data=Y4).params["root"]), 2)


def test_a_later_stage_cannot_drag_an_earlier_one_to_another_root():
    # This has a root only near the first stage's maximum, at 0, and not at its minimum, 2.
    psi = mx.equations(lambda s, y, earlier: s**2 - y / 4 + earlier["root"] ** 2)
    model = mx.stack(root=(lambda t, y: (t**2 - y) ** 2, 1.0), later=(psi, 1.0))
    with pytest.raises(mx.EstimationError):
        mx.fit(model, data=Y4)


def test_a_kinked_stage_keeps_its_standard_error(table):
    def above(mean, row, earlier):
        return (row["y"] - earlier["median"][0] - mean) ** 2

    y = table[:-1]
    res = mx.fit(mx.stack(median=M.quantile("y"), gap=(above, 0.0)), data=y)
    assert res.status == "nonsmooth"
    assert_allclose(res.estimate, [y.y.median(), y.y.mean() - y.y.median()], rtol=1e-6)
    assert_allclose(res.se["median"], mx.fit(M.quantile("y"), data=y).se, rtol=0.05)


def test_a_weighted_outcome_model_with_missing_outcomes(table):
    def weighted(beta, row, earlier):
        return jnp.where(row["a"], (row.y - row.x @ beta) ** 2, 0) / earlier.predict("seen")

    model = mx.stack(seen=M.logistic("a ~ x"), outcome=mx.formula(weighted, "y ~ z1"))
    res = mx.fit(model, data=table.assign(y=table.y.where(table.a == 1)), missing="pass")
    assert res.names == ["seen.Intercept", "seen.x", "outcome.Intercept", "outcome.z1"]
    W, X, (a, y) = (
        columns(table, "one", "x"),
        columns(table, "one", "z1"),
        columns(table, "a", "y").T,
    )

    def psi(t):
        p = expit(W @ t[:2])
        return W.T * (a - p), X.T * a / p * (y - X @ t[2:])

    assert_solves(res, psi)
    assert_allclose(res.predict(table).estimate, expit(W @ res.params["seen"]))


def test_g_formula_against_delicatessen(table):
    res = mx.fit(M.g_formula(M.logistic("b ~ a * x"), "a"), data=table.astype({"a": bool}))
    X, X1, X0 = (
        np.column_stack([table.one, a, table.x, a * table.x])
        for a in (table.a, table.one, 0 * table.a)
    )
    assert_solves(res, lambda t: ee.ee_gformula(t[[6, 4, 5, 0, 1, 2, 3]], table.b, X, X1, X0))
    arrays = mx.fit(M.g_formula(M.logistic((X, table.b)), table.a, designs=(X1, X0)))
    assert_cov(arrays.cov, res.cov, 1e-8)


def test_doubly_robust_effect_on_the_treated_with_weights_and_gaps(table):
    table["w"] = np.exp(table.z1 / 2)
    gaps = table.assign(y=table.y.where(table.index > 4), a=pd.Categorical(table.a))
    model = M.aipw("y ~ C(a) * x", "a ~ x", target="treated")
    res, rest = mx.fit(model, data=gaps, weights="w", missing="drop"), table[5:]
    W, (a, y, x, w) = columns(rest, "one", "x"), columns(rest, "a", "y", "x", "w").T

    def psi(t):
        p, X = expit(W @ t[:2]), np.column_stack([W[:, 0], a, x, a * x])
        untreated = W @ t[[2, 4]]
        corrected = (1 - a) * p / (1 - p) * (y - untreated) + a * (untreated - t[7])
        effect = np.full(len(a), t[6] - t[7] - t[8])
        return W.T * (a - p), X.T * (y - X @ t[2:6]), a * (y - t[6]), corrected, effect

    assert res.names[-1] == "att"
    assert_solves(res, psi, w)


def test_a_stack_is_extended_resampled_and_reused(table):
    ratio = mx.equations(lambda r, row, earlier: earlier["mean1"] - r * earlier["mean0"])
    model = mx.stack(M.ipw("b", "a ~ x"), ratio=(ratio, 1.0))
    res, W, (a, b) = (
        mx.fit(model, data=table),
        columns(table, "one", "x"),
        columns(table, "a", "b").T,
    )
    boot = res.bootstrap(20)
    p = expit(W @ irls(W, a, counts := boot.weights(0)))
    means = [np.average(b, weights=counts * own) for own in (a / p, (1 - a) / (1 - p))]
    assert_allclose(boot.replicates[0, -1], means[0] / means[1], rtol=1e-5)
    chance = res.average(lambda params, row, stages: stages.predict("propensity"))
    assert_allclose([chance.params, chance.se], [a.mean(), a.std() / np.sqrt(N)])
    with compilations() as seen:
        mx.fit(model, data=make_table(1))
    assert not seen


def test_horvitz_thompson(table):
    table = table.assign(p=expit(0.6 * table.x), seen=table.y.where(table.a == 1))
    res, terms = (
        mx.fit(M.horvitz_thompson("seen", "p", observed="a"), data=table),
        table.a * table.y,
    )
    assert_solves(res, lambda t: [terms / table.p - t[0]])
    res, W = mx.fit(M.horvitz_thompson("seen", "a ~ x"), data=table), columns(table, "one", "x")
    a = table.a.to_numpy()
    assert_solves(res, lambda t: [W.T * (a - expit(W @ t[:2])), terms / expit(W @ t[:2]) - t[2]])


def test_two_stage_least_squares(table):
    formula = "y ~ d + x | z1 + z2 + x"
    res = mx.fit(M.two_stage_least_squares(formula, stacked=True), data=table)
    X, Z = columns(table, "one", "d", "x"), columns(table, "one", "z1", "z2", "x")

    def psi(t):
        fitted = np.column_stack([X[:, 0], Z @ t[:4], X[:, 2]])
        return Z.T * (X[:, 1] - Z @ t[:4]), fitted.T * (table.y.to_numpy() - X @ t[4:])

    assert_solves(res, psi)
    redundant = np.column_stack([Z, Z[:, 1] + Z[:, 2]])
    plain = mx.fit(M.two_stage_least_squares(instruments=redundant), data=(X, table.y))
    assert_allclose(plain.estimate, res.params["second"])
    assert plain.j_test().df == 1
    full, reduced = (np.linalg.lstsq(z, X[:, 1])[1][0] for z in (Z, Z[:, [0, 3]]))
    assert f"x1 {(reduced / full - 1) * (N - 4) / 2:.4g}." in plain.notes[-1]
    assert_allclose(plain.predict(X[:2]).estimate, X[:2] @ plain.estimate)


def test_an_instrumented_fit_with_a_fixed_coefficient_is_the_restricted_one(table):
    res = mx.fit(M.two_stage_least_squares("y ~ d + x | z1 + x"), data=table, fixed={"d": 0.5})
    want = np.linalg.lstsq(columns(table, "one", "x"), table.y - 0.5 * table.d)[0]
    assert_allclose(res.estimate[[0, 2]], want)


def test_misclassification(table):
    test, checked = np.where(table.z1 > 1, 1 - table.a, table.a), np.arange(N) < 150
    res = mx.fit(M.misclassification(test, np.where(checked, table.a, np.nan)))
    assert res.names == ["sensitivity", "specificity", "apparent", "prevalence"]
    truth = np.where(checked, table.a, 0)
    assert_solves(res, lambda t: ee.ee_rogan_gladen(t[[3, 2, 0, 1]], truth, test, 1 - checked))
    res = mx.fit(M.misclassification(test, sensitivity=0.9, specificity=0.8))
    want = [(test.mean() - 0.2) / 0.7, test.std() / np.sqrt(N) / 0.7]
    assert_allclose([res.params["prevalence"], res.se["prevalence"]], want)


def test_regression_calibration(table):
    known = np.arange(N) < 150
    data = table.assign(proxy=table.x + table.z1 / 2, x=table.x.where(known))
    res = mx.fit(M.regression_calibration(M.logistic("b ~ a * x"), "x ~ proxy + a"), data=data)
    W, (a, b, x) = columns(data, "one", "proxy", "a"), columns(table, "a", "b", "x").T
    assert_allclose(res.params["calibration"], ols(W[known], x[known])[0])

    def psi(t):
        X = np.column_stack([W[:, 0], a, W @ t[:3], a * (W @ t[:3])])
        return W.T * known * (x - W @ t[:3]), X.T * (b - expit(X @ t[3:]))

    assert_solves(res, psi)
    assert (np.isnan(res.predict().estimate) != known).all()
    assert_allclose(res.predict({"a": 1, "x": 1}).estimate, expit(res.params["outcome"].sum()))


def test_convex_stages_are_solved_at_once_to_the_same_root(table):
    model = M.aipw(M.poisson("b ~ a * x"), M.probit("a ~ x"))
    in_turn = mx.fit(model, data=table, solver=mx.Newton())
    at_once = mx.fit(model, data=table)
    assert (in_turn.route[0], at_once.route[0]) == ("stages-in-turn", "joint-stages")
    assert_allclose(at_once.estimate, in_turn.estimate, atol=1e-8)
    assert_cov(at_once.cov, in_turn.cov, 1e-7)


def test_a_weight_keeps_its_digits_where_the_propensity_is_nearly_one(table):
    table.loc[0, ["a", "z1"]] = 0, 28
    model = M.ipw("y", M.logistic("a ~ x", offset="z1"), normalized=False)
    res = mx.fit(model, data=table)
    weights = 1 + np.exp(columns(table, "one", "x") @ res.params["propensity"] + table.z1)
    assert_allclose(res.params["mean0"], np.mean((1 - table.a) * table.y * weights), rtol=1e-9)


def test_a_failure_names_its_stage(table):
    with pytest.raises(mx.EstimationError, match=r"Stage 'propensity' failed.*propensity\.x"):
        mx.fit(M.ipw("y", "a ~ x"), data=table.assign(a=table.x > 0))
    with pytest.raises(mx.EstimationError, match="on a bound"):
        mx.fit(mx.stack(share=M.bernoulli("one")), data=table)


def reads_ahead(t, row, earlier):
    return (row["y"] - t - earlier["second"]) ** 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: mx.stack(first=(reads_ahead, 0), second=M.mean("y")), "not an earlier stage"),
        (lambda: mx.stack(first=reads_ahead), r"a pair \(function, init\)"),
        (lambda: mx.stack(s=(mx.equations(lambda t, row: row["y"]), [0, 0])), "1 equations for 2"),
        (lambda: mx.stack(s=M.two_stage_least_squares("y ~ d | z1 + z2")), "cannot be stacked"),
        (lambda: M.aipw("y ~ x", "a ~ x"), "that the outcome model names"),
        (lambda: M.aipw("y ~ d + x", M.linear("d ~ x")), "propensity must be"),
        (lambda: M.aipw(M.quantile("y ~ a"), "a ~ x"), "must predict a mean"),
        (lambda: M.g_formula("y ~ d + x", "d"), "must be 0 or 1"),
        (lambda: M.g_formula((["one", "a"], "y"), "a", designs=SWAPPED), "swapped"),
        (lambda: M.ipw("y", "I(a + b) ~ x"), "must be 0 or 1"),
        (lambda: M.ipw("y", "one ~ x"), "the same in every row"),
        (lambda: M.two_stage_least_squares("y ~ d + x | z1"), "include the exogenous"),
        (lambda: M.horvitz_thompson("y", "one / 2", observed="one"), "Every row is observed"),
        (lambda: M.regression_calibration("y ~ I(x ** 2)", "x ~ z1"), "linear in x"),
        (lambda: M.misclassification("a", sensitivity=0.4, specificity=0.5), "than chance"),
    ],
)
def test_bad_input(table, model, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(model(), data=table)


@pytest.mark.parametrize("cluster", [None, np.arange(N) // 10])
def test_an_effect_that_rests_on_one_row_has_no_standard_error(table, cluster):
    table["a"] = 1.0 * (table.index == 5)
    res = mx.fit(M.g_formula("y ~ a + x", "a"), data=table, cluster=cluster)
    alone = mx.fit(M.linear("y ~ a + x"), data=table, cluster=cluster)
    assert_array_equal(np.isnan(alone.se), [False, True, False])
    assert_allclose(res.se["outcome"], alone.se)
    assert np.isnan([res.se["mean1"], res.se["ate"]]).all()
    assert_allclose(res.se["mean0"], table.y.std() / np.sqrt(N), rtol=0.3)
    assert np.isnan(alone.average(lambda beta, row: row.at(a=1).predict(beta)).se)


def test_unnormalised_weights_refuse_an_arm_of_one_unit(table):
    table["g"] = np.arange(N) // 10
    for treated, cluster, unit in (table.index == 5, None, "row"), (table.g == 3, "g", "cluster"):
        for model in M.ipw("y", "a ~ x", normalized=False), M.horvitz_thompson("y", "a ~ x"):
            with pytest.raises(mx.InputError, match=f"is 1 in a single {unit}"):
                mx.fit(model, data=table.assign(a=1.0 * treated), cluster=cluster)


def test_dropping_the_censored_rows_names_them(table):
    def weighted(mean, row, earlier):
        return jnp.where(row["a"], (row["y"] - mean) ** 2, 0) / earlier.predict("seen")

    table["y"], rows = (
        table.y.where(table.a == 1),
        ", ".join(map(str, table.index[table.a == 0][:3])),
    )
    for outcome in ((weighted, 0.0), M.linear("y ~ x")):
        model = mx.stack(seen=M.logistic("a ~ x"), outcome=outcome)
        with pytest.raises(mx.InputError, match=f"0 in rows {rows}.*missing=\"drop\".*'y'"):
            mx.fit(model, data=table, missing="drop")
    res = mx.fit(model, data=table.assign(y=table.y.fillna(table.z1[:100])), missing="drop")
    assert "lost no other rows" in res.notes[0]


def test_an_interaction_made_beforehand_is_refused(table):
    for product in (table.a * table.x, (1 - table.a) * table.x):
        with pytest.raises(mx.InputError, match="ax is x in one arm"):
            mx.fit(M.g_formula("y ~ a + x + ax", "a"), data=table.assign(ax=product))


def test_the_first_stages_f_allows_for_clusters_and_other_regressors(table):
    def strengths(formula, **options):
        stage = M.two_stage_least_squares(formula).stage
        (note,) = prepare({"": stage}, table, options).stages[""].plan.notes()
        return [float(x) for x in re.findall(r"[de] ([\d.]*\d)", note)], "weak" in note

    # With one instrument, the effective F is the square of its clustered t statistic.
    table["id"] = np.arange(N) // 20
    options = {"cov_type": "cluster", "cov_kwds": {"groups": table.id, "use_correction": False}}
    t = smf.ols("d ~ z1 + x", table).fit(**options).tvalues["z1"]
    assert_allclose(strengths("y ~ d + x | z1 + x", cluster="id")[0], t**2, 1e-3)
    # Sanderson and Windmeijer regress the residual of d on e, by 2SLS, on the instruments.
    table["e"] = table.d + table.x
    Z, W = columns(table, "one", "z1", "z2"), columns(table, "one", "e")
    residual = table.d - W @ np.linalg.solve(
        (fitted := Z @ np.linalg.lstsq(Z, W)[0]).T @ W, fitted.T @ table.d
    )
    found, is_weak = strengths("y ~ d + e | z1 + z2")
    assert_allclose(found[0], 2 * sm.OLS(residual, Z).fit().fvalue, 1e-3)
    assert is_weak
