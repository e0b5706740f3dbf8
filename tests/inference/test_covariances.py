"""Leverage, multiway clusters, strata and time series, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import Y4, assert_cov, least_squares, linear_data, logit, logit_data, ols, squared
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power, toeplitz

import mest_jax as mx


def test_closed_forms_for_a_mean():
    res = mx.fit(squared, 0, Y4)
    got = [res.with_cov(kind).cov[0, 0] for kind in ("HC0", "HC1", "HC2", "HC3", mx.HAC(1))]
    assert_allclose(got, [2.375, 19 / 6, 19 / 6, 38 / 9, 2.75])
    assert "HAC (Bartlett kernel, lag 1)" in res.with_cov(mx.HAC(1)).summary()


@pytest.mark.parametrize("kind", ["HC2", "HC3"])
@pytest.mark.parametrize("model", [least_squares, mx.equations(jax.grad(least_squares))])
def test_row_leverage_against_statsmodels(kind, model):
    X, y = linear_data(60)
    X[0, 1] = 40
    res = mx.fit(model, np.zeros(3), (X, y), cov=kind)
    assert_cov(res.cov, sm.OLS(y, X).fit(cov_type=kind).cov_params(), 1e-9)
    twice = mx.fit(model, np.zeros(3), (X, y), freq_weights=[2] * 60, cov=kind)
    assert_cov(twice.cov, sm.OLS(np.r_[y, y], np.r_[X, X]).fit(cov_type=kind).cov_params(), 1e-9)


@pytest.mark.parametrize(("kind", "power"), [("HC2", 0.5), ("HC3", 1), ("CR2", 0.5), ("CR3", 1)])
def test_leverage_of_stacked_equations(kind, power):
    def psi(t, y):
        return jnp.array([y - t[0], (y - t[0]) ** 2 - t[1], t[1] / t[0] - t[2]])

    y = np.random.default_rng(0).gamma(4.0, size=12)
    groups = np.arange(12) if kind[0] == "H" else np.minimum(np.arange(12) // 2, 2)
    options = {"cluster": groups} if kind[0] == "C" else {}
    res = mx.fit(mx.equations(psi), [1, 1, 1], y, cov=kind, **options)
    with jax.enable_x64(True):
        jacobians = np.asarray(jax.vmap(jax.jacfwd(psi), (None, 0))(res.estimate, y))
    bread, steps = np.linalg.inv(jacobians.sum(0)), []
    for g in set(groups):
        rest = np.eye(3) - bread @ jacobians[groups == g].sum(0)
        steps.append(
            fractional_matrix_power(rest, -power).real @ bread @ res.scores()[groups == g].sum(0)
        )
    assert_cov(res.cov, np.transpose(steps) @ steps, 1e-7)


def test_leverage_one_costs_only_the_parameters_that_rest_on_it():
    X, y = linear_data(60)
    X[:, 2] = np.arange(60) == 7
    res = mx.fit(least_squares, np.zeros(3), (X, y), cov="HC3")
    rest = sm.OLS(np.delete(y, 7), np.delete(X[:, :2], 7, 0)).fit(cov_type="HC3")
    assert_allclose(res.se, [*rest.bse, np.nan])
    assert "leverage 1" in res.notes[0]

    groups = np.arange(60) % 6
    within = [v - np.bincount(groups, v)[groups] / 10 for v in (X[:, 1], y)]
    X = np.column_stack([X[:, 1], np.eye(6)[groups]])
    res = mx.fit(least_squares, np.zeros(7), (X, y), cluster=groups, cov="CR2")
    want = mx.fit(least_squares, [0], (within[0][:, None], within[1]), cluster=groups, cov="CR2")
    assert_allclose([res.se[0], res.df[0]], [want.se[0], want.df[0]])
    assert np.isnan(res.se[1:]).all()
    assert "Satterthwaite" in res.summary()


def test_leverage_with_kinks():
    res = mx.fit(lambda m, y: jnp.abs(y - m), 0.0, linear_data(41)[1])
    assert res.se < res.with_cov("HC2").se < res.with_cov("HC3").se < 1.1 * res.se


def test_multiway_clusters():
    X, y = linear_data(600)
    labels = pd.DataFrame(
        np.random.default_rng(1).integers(0, [30, 20, 25], (600, 3)), columns=[*"abc"]
    )
    table = labels.assign(x=X[:, 1], y=y)

    def fit(cluster, cov="CR1"):
        return mx.fit(
            lambda t, r: squared(t[0] + t[1] * r["x"], r["y"]),
            [0, 0],
            table,
            cluster=cluster,
            cov=cov,
        )

    groups = labels[["a", "b"]].to_numpy()
    peer = sm.OLS(y, X[:, :2]).fit(cov_type="cluster", cov_kwds={"groups": groups})
    for cluster in (["a", "b"], (labels.a, labels.b), groups):
        assert_cov(fit(cluster, "CR1S").cov, peer.cov_params(), 1e-9)
    assert fit(["a", "b"]).df == 19
    assert "30 by 20 clusters" in fit(["a", "b"]).summary()
    for cov in ("CR1", "CR3"):
        terms = [
            -((-1) ** len(ways)) * fit(labels.groupby([*ways]).ngroup(), cov).cov
            for ways in ("a", "b", "c", "ab", "ac", "bc", "abc")
        ]
        assert_cov(fit([*"abc"], cov).cov, sum(terms), 1e-9)
    with pytest.raises(mx.InputError, match="would ignore"):
        fit(["a", "b"]).bootstrap(10, scheme="wild")


def test_a_negative_multiway_variance_is_repaired_and_reported():
    grid = ([0, 0, 1, 1], [0, 1, 0, 1])
    res = mx.fit(squared, 0, [1, -1, -1, 1], cluster=grid)
    assert np.isnan(res.se)
    res = mx.fit(squared, 0, [1.2, -1, -1, 1], cluster=grid, cov="CR0")
    assert_allclose(res.cov, 4 * 0.1**2 / 16)
    assert "not positive semi-definite" in res.notes[0]


@pytest.mark.parametrize("clustered", [False, True])
def test_strata(clustered):
    rng = np.random.default_rng(0)
    strata, psu, weights = np.arange(120) % 4, rng.integers(0, 3, 120), rng.uniform(1, 4, 120)
    y = 5 * strata + rng.normal(size=120)
    res = mx.fit(squared, 0, y, strata=strata, weights=weights, cluster=psu if clustered else None)
    terms = pd.Series(weights * (y - res.params) / weights.sum())
    totals = terms.groupby([strata, psu if clustered else np.arange(120)]).sum().groupby(level=0)
    assert_allclose(res.cov, (totals.var() * totals.size()).sum())
    assert res.df == (8 if clustered else 116)
    assert_allclose(res.jackknife().se, res.se, rtol=0.03)


@pytest.mark.parametrize("lag", [0, 3, 150])
@pytest.mark.parametrize("kernel", ["bartlett", "parzen", "qs"])
def test_hac_is_the_double_sum_over_time_even_with_gaps(kernel, lag):
    X, y = linear_data()
    y[[5, 6, 90]] = np.nan
    res = mx.fit(least_squares, np.zeros(3), (X, y), cov=mx.HAC(lag, kernel), missing="drop")
    x = np.arange(1, 200) / (lag + 1)
    u = 6 * np.pi * x / 5
    weights = {
        "bartlett": np.maximum(1 - x, 0),
        "parzen": np.where(x < 0.5, 1 - 6 * x**2 + 6 * x**3, 2 * np.maximum(1 - x, 0) ** 3),
        "qs": 3 * (np.sin(u) / u - np.cos(u)) / u**2,
    }[kernel]
    between, each = toeplitz(np.r_[1, weights])[np.ix_(res.rows, res.rows)], res.influence() / 197
    assert_cov(res.cov, each.T @ between @ each, 1e-9)


def test_automatic_bandwidth_follows_the_persistence():
    noise = np.random.default_rng(0).normal(size=20_000)
    y = np.convolve(noise, 0.8 ** np.arange(100), "valid")
    for kernel in ("bartlett", "parzen", "qs"):
        assert_allclose(
            mx.fit(squared, 0, y, cov=mx.HAC(kernel=kernel)).se, 5 / np.sqrt(len(y)), 0.1
        )


def test_simultaneous_band():
    from scipy import stats

    y = np.random.default_rng(0).normal(size=(5000, 6))
    res = mx.fit(lambda m, y: jnp.sum(squared(m, y)), np.zeros(6), y)
    half = (res.conf_int(method="sup-t")[:, 1] - res.estimate) / res.se
    assert_allclose(half, stats.norm.ppf((1 + 0.95 ** (1 / 6)) / 2), rtol=0.005)
    same = res.transform(lambda m: m[0] * jnp.arange(1, 4))
    assert_allclose(same.conf_int(method="sup-t"), same.conf_int(), atol=1e-3)


def test_average_includes_the_rows_own_variance():
    X, y = logit_data()
    res = mx.fit(logit, np.zeros(3), (X, y))

    def effects(b, row):
        p = jax.nn.sigmoid(row[0] @ b)
        return {"marginal": b[1] * p * (1 - p), "risk": p}

    out = res.average(effects)
    with jax.enable_x64(True):
        each = lambda b: jnp.array([*jax.vmap(effects, (None, 0))(b, (X, y)).values()]).T  # noqa: E731
        values, slopes = np.asarray(each(res.estimate)), np.asarray(jax.jacfwd(each)(res.estimate))
    influence = values - values.mean(0) + res.influence() @ slopes.mean(0).T
    assert out.names == ["marginal", "risk"]
    assert_allclose(out.estimate, values.mean(0))
    assert_cov(out.cov, influence.T @ influence / 200**2, 1e-7)
    assert_allclose(out.se["risk"], y.std() / np.sqrt(200))
    boot = out.bootstrap(20)
    assert_allclose(boot.replicates[3, 1], np.average(y, weights=boot.weights(3)), rtol=1e-6)
    assert_allclose(out.transform(lambda m: 2 * m["risk"]).se, 2 * out.se["risk"])


def test_average_over_a_table_with_dropped_rows_and_clusters():
    X, y = linear_data()
    table = pd.DataFrame({"a": X[:, 1], "b": X[:, 2], "y": y, "z": y**2, "id": np.arange(200) // 4})
    table.loc[3, "y"] = np.nan
    loss = lambda t, r: squared(r[["a", "b"]] @ t, r["y"])  # noqa: E731
    res = mx.fit(loss, [0, 0], table, cluster="id", missing="drop")
    kept = table.dropna()
    want = mx.fit(squared, 0, kept.z, cluster=kept.id)
    got = res.average(lambda t, r: r["z"], data=table)
    assert_allclose([got.params, got.se, got.df], [want.params, want.se, 49])
    beta = ols(kept[["a", "b"]].to_numpy(), kept.y.to_numpy())[0]
    assert_allclose(res.average(lambda t, r: t[1] * r["b"]).params, beta[1] * kept.b.mean())
    with pytest.raises(mx.InputError, match="Pass data= again"):
        res.average(lambda t, r: r["z"])


def fit_and_average(loss, X, y):
    res = mx.fit(lambda b, row: loss(row[1] - row[0] @ b), np.zeros(X.shape[1]), (X, y))
    return res, res.average(lambda b, row: b[-1] + 0 * row[1])


@pytest.mark.slow
def test_average_after_a_kinked_fit_has_the_fits_standard_error():
    res, out = fit_and_average(lambda e: jnp.maximum(e, -e), *linear_data(201))
    assert_allclose([out.params, out.se], [res.estimate[-1], res.se[-1]], rtol=1e-4)


@pytest.mark.slow
def test_average_on_tied_data_does_not_depend_on_how_the_kink_is_spelled():
    X, y = linear_data(201)
    spellings = (
        jnp.abs,
        lambda e: jnp.maximum(e, 0) - jnp.minimum(0, e),
        lambda e: jnp.max(jnp.array([1.0, -1.0]) * e),
        lambda e: jnp.maximum(jnp.array([1.0, -1.0]) * e, 0).sum(),
    )
    plain, *others = (fit_and_average(loss, X[:, :1], np.round(4 * y))[1] for loss in spellings)
    for other in others:
        assert_allclose([other.params, other.se], [plain.params, plain.se], rtol=1e-4)


def test_average_after_a_singular_fit():
    X, y = linear_data(201)
    singular = mx.fit(least_squares, np.zeros(4), (X[:, [0, 1, 2, 2]], y))
    out = singular.average(lambda b, row: [row[0] @ b, b[2] * row[1]])
    assert_allclose(out.se, [y.std() / np.sqrt(201), np.nan], rtol=1e-6)


@pytest.mark.parametrize("kind", ["CR2", "CR3"])
def test_satterthwaite_df_are_the_same_for_a_loss_and_its_equations(kind):
    X, y = linear_data()
    options = {"data": (X * [1, 1e4, 1], y), "cluster": np.arange(200) ** 2 % 41, "cov": kind}
    want = mx.fit(least_squares, np.zeros(3), **options).df

    def psi(b, row):
        return (row[1] - row[0] @ b) * row[0]

    assert_allclose(mx.fit(mx.equations(psi), np.zeros(3), **options).df, want, rtol=1e-8)
    mixed = mx.equations(lambda b, row: jnp.cumsum(psi(b, row)[::-1]))
    assert_allclose(mx.fit(mixed, np.zeros(3), **options).df, want, rtol=0.15)


def test_an_equation_that_does_not_vary_leaves_the_others_alone():
    values = np.arange(236.0)
    res = mx.fit(mx.equations(lambda t, y: (y - t[0], 4 - t[1])), [117.5, 4 - 4e-16], values)
    assert_allclose(res.se, [values.std() / 236**0.5, np.nan])
    res = mx.fit(least_squares, np.zeros(3), linear_data(), cluster=np.arange(200) % 17)
    both, one = (res.average(lambda b, row, k=k: (4.0, row[0] @ b)[k:]) for k in (0, 1))
    assert_allclose(both.se, [np.nan, *one.se])


@pytest.mark.parametrize("kind", ["loss", "equations", "moments"])
@pytest.mark.parametrize("unit", ["row", "cluster", "two-way"])
def test_a_lone_unit_is_found_however_it_is_coded(kind, unit):
    rng, groups = np.random.default_rng(3), np.arange(240) // 8
    is_lone = np.arange(240) == 40 if unit == "row" else groups == 5
    cluster = {"row": None, "cluster": groups, "two-way": (np.arange(240) % 24, groups)}[unit]
    x, spare, y = rng.normal(size=(3, 240))
    for treated, unknown in (is_lone, [False, True, False]), (~is_lone, [True, True, False]):
        X = np.c_[np.ones(240), treated, x]
        Z = np.c_[X, spare]
        model = {
            "loss": lambda b, row: (row[2] - row[0] @ b) ** 2,
            "equations": mx.equations(lambda b, row: row[0][::-1] * (row[2] - row[0] @ b)),
            "moments": mx.moments(lambda b, r: r[1] * (r[2] - r[0] @ b), np.linalg.inv(Z.T @ Z)),
        }[kind]
        res = mx.fit(model, np.zeros(3), (X, Z, y), cluster=cluster)
        assert np.isnan(res.se).tolist() == unknown
        assert "leverage 1" in "".join(res.notes)


@pytest.mark.parametrize("outlier", [0, 1000])
def test_leverage_on_many_rows(outlier):
    X, y = linear_data(12_000, 3)
    X[7, 1] += outlier
    w = 1.0 + np.arange(12_000) % 3
    res = mx.fit(least_squares, np.zeros(3), (X, y), weights=w, cov="HC3")
    assert_cov(res.cov, sm.WLS(y, X, w).fit(cov_type="HC3").cov_params(), 1e-8)
