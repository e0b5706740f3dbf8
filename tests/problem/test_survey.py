"""Domains, finite populations and replicate weights, against R's survey package 4.1.1."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import all_weights, ols, reference_path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mest_jax as mx
from mest_jax.studies.monte_carlo.drawing import key_for

# Two strata of three clusters of two rows. N counts clusters, and M rows.
D = pd.DataFrame(
    {
        "y": [3.0, 5, 9, 8, 2, 1, 12, 15, 9, 10, 17, 16],
        "x": [1.0, 4, 2, 7, 3, 3, 5, 9, 2, 6, 8, 7],
        "v": [1.0, 2, 3, 1, 2, 2, 4, 1, 1, 3, 2, 5],
        "h": np.repeat([1, 2], 6),
        "g": np.repeat([1, 2, 3, 4, 5, 6], 2),
        "N": np.repeat([5, 3], 6),
        "M": np.repeat([10, 30], 6),
    }
)
INSIDE = (D.x > 3).to_numpy()
# With s = subset(svydesign(~g or ~1, strata = ~h, weights = ~v, fpc = ..., data = D), x > 3):
# SE(svymean(~y, s)), degf(s), and that SE after as.svrepdesign(type = "JKn" or "JK1", mse = TRUE).
DOMAINS = {
    "strata, clusters": ({"strata": "h", "cluster": "g"}, 1.864011007756, 3, 2.020707007592),
    "strata": ({"strata": "h"}, 1.455831186795, 5, 1.611284559564),
    "clusters": ({"cluster": "g"}, 1.92834605777, 4, 2.415949391088),
    "census": ({"strata": "h", "cluster": "g", "fpc": "N"}, 0.4684489774185, 3, 0.4830142070497),
    "strata, fpc": ({"strata": "h", "fpc": "M"}, 1.194198941178, 5, 1.327922731833),
    "clusters, fpc": ({"cluster": "g", "fpc": 20}, 1.613370063861, 4, 2.021328281653),
    "fpc": ({"fpc": 20}, 0.9702649851531, 6, 1.111530622874),
}


def mean(m, row):
    return (row["y"] - m) ** 2


def line(beta, row):
    return (row["y"] - beta[0] - beta[1] * row["x"]) ** 2


def jackknife_weights(weights, clusters, strata):
    """Rows by replicates, and their scales."""
    weights, clusters, strata = map(np.asarray, (weights, clusters, strata))
    columns, scales = [], []
    for g in np.unique(clusters):
        within = strata == strata[clusters == g][0]
        m = len(np.unique(clusters[within]))
        columns.append(weights * (clusters != g) * np.where(within, m / (m - 1), 1))
        scales.append((m - 1) / m)
    return np.column_stack(columns), np.array(scales)


def survey(seed=0, n_strata=8, n_clusters=4, n_rows=5):
    rng = np.random.default_rng(seed)
    g = np.arange(n_strata * n_clusters).repeat(n_rows)
    h, x = g // n_clusters, rng.normal(size=len(g))
    y = x + h / 4 + rng.normal(size=g[-1] + 1)[g] + rng.normal(size=len(g))
    w, inside = rng.uniform(1, 3, g[-1] + 1)[g], rng.random(g[-1] + 1)[g] < 0.65
    inside &= rng.random(len(g)) < 0.9
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "h": h, "inside": inside})


def design_variance(terms, table):
    """Of the sum of `terms`, which are zero outside the domain."""
    totals = pd.DataFrame(terms).groupby([table.h.to_numpy(), table.g.to_numpy()]).sum()
    return sum(len(own) * own.cov().to_numpy() for _, own in totals.groupby(level=0))


def test_reference_cases():
    cases = json.loads(reference_path("survey.json").read_text())["cases"]
    strat, clus, health = (
        pd.read_csv(reference_path(f"data/{name}.csv"))
        for name in ("apistrat", "apiclus1", "nhanes")
    )
    by_type = {"data": strat, "weights": "pw", "strata": "stype"}
    by_district = {"data": clus, "weights": "pw", "cluster": "dnum"}
    table, scales = jackknife_weights(clus.pw, clus.dnum, 0 * clus.dnum)
    jk1 = {"data": clus, "weights": "pw", "replicate_weights": table, "replicate_scale": scales[0]}
    nhanes = {"data": health, "weights": "WTMEC2YR", "strata": "SDMVSTRA", "cluster": "SDMVPSU"}
    enroll, score = mx.models.mean("enroll"), mx.models.linear("api00 ~ ell + meals")
    old = (health.race == 4) & (health.agecat == "(59,Inf]")
    fits = [
        mx.fit(enroll, **by_type),
        mx.fit(enroll, **by_type, fpc="fpc"),
        mx.fit(enroll, **by_type, subset=strat.api00 > 750),
        mx.fit(score, **by_type, fpc="fpc", subset=strat.enroll > 500),
        mx.fit(enroll, **by_district),
        mx.fit(enroll, **by_district, subset=clus.api00 > 750),
        mx.fit(enroll, **jk1),
        mx.fit(score, **jk1),
        mx.fit(mx.models.mean("HI_CHOL"), **nhanes, subset=old, missing="drop"),
        mx.fit(mx.models.logistic("HI_CHOL ~ C(race) + RIAGENDR"), **nhanes, missing="drop"),
    ]
    for res, case in zip(fits, cases, strict=True):
        assert_allclose(res.estimate, [*case["estimate"].values()], 1e-7, err_msg=case["call"])
        assert_allclose(np.sqrt(np.diag(res.cov)), case["se"], 1e-6, err_msg=case["call"])


@pytest.mark.parametrize(
    ("clusters", "se", "df"),
    # svymean(~y, subset(svydesign(~g, strata = ~h, weights = 1, data = D), g %in% clusters))
    [
        ([1, 2, 4, 5], 1.600170889312, 2),
        ([1, 4, 5], 2.192157739661, 1),
        ([1, 4], 3.358757210636, 0),
    ],
)
def test_clusters_without_rows_stay_in_the_design(clusters, se, df):
    weights = D.g.isin(clusters) * 1.0
    res = mx.fit(mx.models.mean("y"), data=D, weights=weights, strata="h", cluster="g")
    assert_allclose(res.se, se)
    assert res.df == df
    assert f"in {len(clusters)} of 6 clusters" in res.summary()
    assert np.isnan(res.conf_int()).all() == ("no degrees of freedom" in str(res.notes)) == (not df)
    if not df:
        assert np.isnan(res.conf_int(method="profile")).all()
        assert np.isnan(res.transform(lambda m: (m, m**2)).conf_int(method="sup-t")).all()


@pytest.mark.parametrize("name", DOMAINS)
def test_a_domain_is_the_same_however_rows_leave(name):
    design, se, df, by_jackknife = DOMAINS[name]
    gaps = D.assign(y=D.y.where(INSIDE))
    fits = [
        mx.fit(mean, 0, gaps.assign(s=INSIDE), weights="v", subset="s", **design),
        mx.fit(mean, 0, D, weights=D.v * INSIDE, **design),
        mx.fit(mean, 0, gaps, weights="v", missing="drop", **design),
        mx.fit(mean, 0, D, weights=D.v.where(INSIDE), missing="drop", **design),
        mx.fit(mx.models.mean("y"), data=gaps, weights="v", missing="drop", **design),
        mx.fit(mx.stack(only=(mean, 0.0)), data=gaps, weights="v", subset=INSIDE, **design),
    ]
    for res in fits:
        assert_allclose([*res.estimate, res.cov[0, 0] ** 0.5, res.df], [12.5, se, df])
    for model, init in (mean, 0), (mx.models.mean("y"), None):
        many = mx.fit_many(model, init, D, by=INSIDE, weights="v", **design)
        assert_allclose(many.cov[1], se**2)
    assert_allclose(fits[0].jackknife().cov_about_estimate, by_jackknife**2)
    average = fits[0].average(lambda m, row: row["y"])
    assert_allclose(average.se, se)


def test_the_dot_of_a_domains_formula_leaves_out_the_design():
    table = D[["y", "x", "v", "h"]].assign(s=D.g > 1)
    design = {"weights": "v", "strata": "h", "subset": "s"}
    fits = mx.fit_many(mx.models.linear("y ~ ."), data=table, by=np.zeros(12), **design)
    assert fits.names == ["Intercept", "x"]


def test_rows_that_were_never_observed_and_plain_clusters_are_not_counted():
    rest = D[D.g != 3]
    for design, leaving in [
        ({"strata": "h", "cluster": "g"}, {"data": D, "freq_weights": D.g != 3}),
        ({"cluster": "g"}, {"data": D.assign(y=rest.y), "missing": "drop"}),
    ]:
        want = mx.fit(mean, 0, rest, **design)
        assert_allclose(mx.fit(mean, 0, **design, **leaving).cov, want.cov)
    assert_allclose(mx.fit_many(mean, 0, D, by=D.g != 3, cluster="g").cov[1], want.cov)


def test_frequency_weights_outside_a_domain_are_repeated_rows():
    repeated = D.loc[D.index.repeat(D.v.astype(int))]
    design = {"strata": "h", "fpc": 0.25}
    res = mx.fit(mean, 0, D, freq_weights="v", subset=INSIDE, **design)
    want = mx.fit(mean, 0, repeated, subset=repeated.x > 3, **design)
    assert_allclose([res.se, res.df], [want.se, want.df])
    assert_allclose(res.jackknife().cov, want.jackknife().cov)


def test_fpc_may_be_fractions_and_allows_a_certain_unit():
    design = {"weights": "v", "strata": "h", "cluster": "g", "subset": INSIDE}
    assert_allclose(mx.fit(mean, 0, D, fpc=3 / D.N, **design).se, DOMAINS["census"][1])
    # A census adds no variance, so it matters not how its rows are cut into clusters.
    merged = D.assign(g=np.minimum(D.g, 4), N=np.repeat([5, 1], 6))
    res = mx.fit(mean, 0, merged, fpc="N", **design)
    assert_allclose(
        [res.se, res.jackknife().cov_about_estimate[0, 0] ** 0.5], DOMAINS["census"][1::2]
    )
    assert_allclose(res.bootstrap(5).weights(0)[2:], res._fitted.sample.weights[2:])
    assert "fpc sets no weights" in mx.fit(mean, 0, D, strata="h", fpc="M").notes[0]
    census = mx.fit(mean, 0, D, fpc=12)
    assert census.se == 0
    with pytest.raises(mx.InputError, match="nothing to resample"):
        census.bootstrap()


TABLE, SCALES = jackknife_weights(D.v, D.g, D.h)
REPLICATED = {"weights": "v", "replicate_weights": TABLE, "replicate_scale": SCALES}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"subset": [0, 3, 4]}, "true or false for each"),
        ({"subset": np.arange(12)}, "neither true nor false in rows 2"),
        ({"subset": D.x > 99}, "true in none"),
        ({"subset": (D.x > 3).astype("boolean").where(D.g > 1)}, "subset is missing in rows 0, 1"),
        ({"subset": D.g > 1, "cluster": D.g.where(D.g > 1)}, "cluster is missing"),
        ({"strata": np.minimum(D.g, 2), "cluster": "g", "subset": INSIDE}, "single cluster"),
        ({"strata": "h", "fpc": "N"}, "less than the number of rows"),
        ({"strata": "h", "fpc": D.M + D.g}, "varies within a stratum"),
        ({"strata": "h", "fpc": np.repeat([0.5, 30], 6)}, "mixes"),
        ({"strata": "h", "fpc": 100}, "own population size"),
        ({"fpc": -D.M}, "negative"),
        ({"fpc": 20, "cluster": ["g", "h"]}, "multiway"),
        ({"fpc": 20, "cov": "HC3"}, "strata or fpc"),
        ({"replicate_scale": 1.0}, "needs replicate_weights"),
        ({"cov": "replicates"}, "needs replicate_weights"),
        ({**REPLICATED, "replicate_scale": None}, "needs replicate_scale"),
        ({**REPLICATED, "replicate_scale": [1, 2]}, "each of the 6 replicates"),
        ({**REPLICATED, "replicate_scale": -1}, "positive"),
        ({**REPLICATED, "replicate_weights": TABLE.T}, "transposed"),
        ({**REPLICATED, "replicate_weights": TABLE - 1}, "negative"),
        ({**REPLICATED, "replicate_weights": TABLE * (np.arange(6) > 0)}, "replicate 0"),
        ({**REPLICATED, "replicate_weights": np.where(TABLE, TABLE, np.nan)}, "missing"),
        ({**REPLICATED, "replicate_weights": ["v", "v"]}, "more than once"),
        ({**REPLICATED, "replicate_weights": TABLE / D[["v"]].to_numpy()}, "multipliers"),
        ({**REPLICATED, "weights": None}, "weights="),
        ({**REPLICATED, "strata": "h"}, "combined with strata"),
        ({**REPLICATED, "cluster": "g"}, "combined with cluster"),
        ({**REPLICATED, "cov": "HC0"}, "would ignore the replicate weights"),
    ],
)
def test_a_design_that_cannot_be_valid_is_refused(options, cause):
    with pytest.raises(mx.InputError, match=cause):
        mx.fit(mean, 0, D, **options)


def test_replicate_weights_in_every_form_follow_a_domain():
    names = [f"r{k}" for k in range(6)]
    table = D.assign(**dict(zip(names, TABLE.T, strict=True)))
    se = DOMAINS["strata, clusters"][3]
    for given in TABLE, table[names], names, table.columns[-6:]:
        design = {**REPLICATED, "replicate_weights": given}
        res = mx.fit(mean, 0, table, subset=INSIDE, **design)
        # degf(subset(as.svrepdesign(...), x > 3))
        assert_allclose([res.se, res.df], [se, 4])
        assert_allclose(mx.fit_many(mean, 0, table, by=INSIDE, **design).se[1], se)
    gaps = D.assign(y=D.y.where(INSIDE))
    for model in mx.models.mean("y"), mx.stack(only=(mean, 0.0)):
        assert_allclose(mx.fit(model, data=gaps, missing="drop", **REPLICATED).cov, se**2)
    both = {name: np.array([D[name]] * 2) for name in "yv"}
    assert_allclose(mx.fit_many(mean, 0, both, subset=INSIDE, **REPLICATED).se, se)
    for call in res.bootstrap, res.jackknife:
        with pytest.raises(mx.InputError, match="replicate weights"):
            call()


def test_replicate_weights_hold_through_what_follows_a_fit():
    res = mx.fit(mx.models.linear("y ~ x"), data=D, **REPLICATED)
    X, y = np.column_stack([np.ones(12), D.x]), D.y.to_numpy()

    def by_refits(statistic):
        own, *others = (statistic(ols(X, y, w)[0], w) for w in (D.v.to_numpy(), *TABLE.T))
        deviations = np.array(others).reshape(6, -1) - own
        return (deviations.T * SCALES) @ deviations

    cov = by_refits(lambda beta, w: beta)
    assert_allclose(res.cov, cov)
    assert_allclose(res.transform(jnp.sum).cov, cov.sum())
    assert_allclose(np.ravel(res.predict({"x": [1.0]}).se), cov.sum() ** 0.5)
    t = res.estimate[1] / cov[1, 1] ** 0.5
    assert_allclose(res.wald_test("x").pvalue, 2 * stats.t.sf(abs(t), 4))
    average = res.average(lambda beta, row: (row.x @ beta) ** 2)
    assert_allclose(average.cov, by_refits(lambda beta, w: np.average((X @ beta) ** 2, weights=w)))


def test_two_stage_least_squares_is_refitted_in_both_stages():
    res = mx.fit(mx.models.two_stage_least_squares("y ~ x | g + h"), data=D, **REPLICATED)
    X, Z = (np.column_stack([np.ones(12), D[names]]) for names in (["x"], ["g", "h"]))
    own, *others = (
        ols(Z @ np.linalg.solve(Z.T * w @ Z, Z.T * w @ X), D.y.to_numpy(), w)[0]
        for w in (D.v.to_numpy(), *TABLE.T)
    )
    assert_allclose(res.cov, (others - own).T * SCALES @ (others - own))


def test_a_replicate_without_an_answer_withholds_what_it_cannot_show():
    res = mx.fit(mean, 0, D, subset=D.g == 1, **REPLICATED)
    assert np.isnan(res.se)
    assert "1 cluster cannot show" in res.notes[0]
    res = mx.fit(mx.models.linear("y ~ x + I(g == 1)"), data=D, **REPLICATED)
    assert_array_equal(np.isnan(res.se), [False, False, True])
    events = D.assign(y=D.g.isin([1]) & (D.x > 2))
    res = mx.fit(mx.models.logistic("y ~ 1"), data=events, **REPLICATED)
    assert np.isnan(res.se)
    assert "has no solution" in res.notes[0]


def test_a_median_is_refitted_unless_the_replicates_are_a_jackknife():
    rng = np.random.default_rng(0)
    y, table = rng.normal(size=201), rng.exponential(size=(201, 4))

    def fit(**design):
        return mx.fit(lambda m, y: jnp.abs(y - m), 0, y, **design)

    medians = [np.quantile(y, 0.5, weights=w, method="inverted_cdf") for w in table.T]
    want = np.mean((medians - np.median(y)) ** 2)
    assert_allclose(fit(replicate_weights=table, replicate_scale=1 / 4).cov, want, 1e-5)
    res = fit(replicate_weights=1 - np.eye(201), replicate_scale=200 / 201)
    assert_allclose(res.cov, fit(cov="HC1").cov)


@pytest.mark.parametrize(
    "design",
    [
        {"strata": "h", "cluster": "g", "fpc": 0.6},
        {"strata": "h"},
        {"cluster": "g"},
    ],
    ids=str,
)
def test_the_bootstrap_of_a_domain_has_the_variance_of_the_design(design):
    table = survey()
    res = mx.fit(mean, 0, table, weights="w", subset="inside", **design)
    boot = res.bootstrap(600)
    weights, y = all_weights(boot), table.y[table.inside].to_numpy()
    assert_allclose(boot.replicates[:, 0], weights @ y / weights.sum(1), atol=1e-5 * res.se)
    # The total of the influence values is linear in the weights, so its variance is exact.
    assert_allclose(np.std(weights @ (y - res.params) / len(y)), res.se, rtol=3 / np.sqrt(2 * 600))
    # Draws fall on the absent units too, so the domain's size varies.
    units = table.g if "cluster" in design else table.index
    first = np.unique(units[table.inside], return_index=True)[1]
    assert np.std((weights / res._fitted.sample.weights)[:, first].sum(1)) > 1


def test_a_domain_is_studentized_and_accelerated_as_with_its_zeros_written_out():
    table, f = survey(), 0.5
    res = mx.fit(mean, 0, table, weights="w", subset="inside", strata="h", cluster="g", fpc=f)
    boot, own = res.bootstrap(39), np.zeros(len(table))
    own[res.rows] = res._fitted.sample.weights

    def error(estimate, weights, times):
        """From the clusters drawn, each of which is written out as often as `times` says."""
        totals = np.bincount(table.g, own * (table.y - estimate)).reshape(8, 4) / weights.sum()
        drawn = np.array([np.repeat(*pair) for pair in zip(totals, times, strict=True)])
        return np.sqrt((1 - f) * 16 * np.sum(drawn.var(1, ddof=1)) / drawn.shape[1])

    ratios = []
    for estimate, weights in zip(boot.replicates[:, 0], all_weights(boot), strict=True):
        counts = np.full(32, np.nan)
        counts[table.g[res.rows]] = 1 + (weights / own[res.rows] - 1) / np.sqrt(1 - f)
        times = np.rint(np.nan_to_num(counts) * 3 / 4).astype(int).reshape(8, 4)
        times[np.arange(8), np.isnan(counts).reshape(8, 4).argmax(1)] += 3 - times.sum(1)
        ratios.append((estimate - res.params) / error(estimate, weights, times))
    se = error(res.params, own, np.ones((8, 4), int))
    assert_allclose(se, res.se)
    want = res.params - se * np.sort(ratios)[[-2, 1]]
    assert_allclose(boot.conf_int(0.9, "studentized")[0], want, 1e-6)
    totals = np.bincount(table.g, own * (table.y - res.params)).reshape(8, 4)
    skewness = stats.skew((totals - totals.mean(1, keepdims=True)).ravel())
    with jax.enable_x64(True):
        assert_allclose(boot._draws.source.acceleration(), skewness / (6 * np.sqrt(32)))


def test_a_resample_that_misses_the_whole_domain_fails():
    design = {"subset": D.g.isin([1, 2]), "cluster": "g", "weights": "v"}
    with pytest.warns(RuntimeWarning, match="failed"):
        boot = mx.fit(mean, 0, D, **design).bootstrap(100)
    assert_array_equal(boot.ok, all_weights(boot).any(1))


def test_removing_rows_to_flip_a_conclusion_keeps_the_design():
    table = survey(n_clusters=2, n_rows=1).assign(y=lambda t: t.y - t.y.mean() + 0.2)
    design = {"strata": "h", "cluster": "g"}
    flip = mx.fit(mean, 0, table, **design).fewest_to_flip("theta")
    rest = ~table.index.isin(flip.rows)
    terms = rest * (table.y - flip.estimate) / rest.sum()
    assert_allclose(flip.se**2, design_variance(terms.to_numpy(), table))


def test_gee_keeps_the_design():
    table, model = survey(), mx.models.gee("y ~ x", correlation="exchangeable")
    design = {"data": table, "weights": "w", "cluster": "g", "subset": "inside"}
    res = mx.fit(model, strata="h", fpc=0.25, **design)
    terms, present = np.zeros((len(table), 4)), np.unique(table.g[table.inside])
    terms[5 * present] = res.influence() / len(present)
    assert_allclose(res.cov, 0.75 * design_variance(terms, table))
    weights, scales = jackknife_weights(table.w, table.g, table.h)
    replicated = mx.fit(model, replicate_weights=weights, replicate_scale=scales, **design)
    assert_allclose(0.75 * replicated.cov, res.jackknife().cov_about_estimate, 1e-6)


def test_every_test_and_weight_matrix_uses_the_designs_meat():
    table = survey(n_strata=20, n_clusters=2)
    design = {"strata": "h", "cluster": "g", "subset": "inside"}
    x, y, inside = (table[name].to_numpy() for name in ("x", "y", "inside"))

    res = mx.fit(mx.loglik(lambda m, row: -mean(m, row) / 2), 0, table, **design)
    terms = inside * (y - 2.0)
    statistic = terms.sum() ** 2 / design_variance(terms, table)[0, 0]
    test = res.score_test({"theta": 2.0})
    assert_allclose([test.statistic, test.pvalue], [statistic, stats.f.sf(statistic, 1, res.df)])
    variance = design_variance(inside * (y - res.params), table)[0, 0]
    assert_allclose(res.with_cov("CR0").cov, variance / res.n_obs**2)
    assert_allclose(res.tic, 2 * variance / res.n_obs - 2 * res.loglik)
    gaps = inside * ((y - res.params) ** 2 - 1)
    statistic = gaps.sum() ** 2 / design_variance(gaps, table)[0, 0]
    assert_allclose(res.information_test().statistic, statistic)

    def moments(m, row):
        return jnp.array([row["y"] - m, row["x"]])

    gmm = mx.fit(mx.moments(moments, weighting="iterated"), 0, table, **design)
    terms = inside[:, None] * np.column_stack([y - gmm.params, x])
    statistic = terms.sum(0) @ np.linalg.solve(design_variance(terms, table), terms.sum(0))
    test = gmm.j_test()
    assert_allclose(
        [test.statistic, test.pvalue], [statistic, stats.f.sf(statistic, 1, res.df)], 1e-6
    )


def test_a_study_does_not_pool_its_replicates_into_one_survey():
    def draw(key, n):
        rng = np.random.default_rng(np.asarray(key))
        return {"y": rng.normal(size=n), "h": np.arange(n) % 2, "s": np.arange(n) > 2}

    design = {"strata": "h", "subset": "s", "fpc": 0.5}
    study = mx.studies.simulate(mean, 0.0, draw, n=10, reps=2, truth=0.0, **design)
    first = draw(jax.random.fold_in(key_for(0, 10), 0), 10)
    assert_allclose(study.se[0], mx.fit(mean, 0.0, first, **design).se)


def test_score_and_j_tests_of_a_true_null_have_their_size_in_a_paired_design():
    rng, g = np.random.default_rng(0), np.arange(200)
    moments = mx.moments(lambda m, row: (row["y"] - m) * jnp.array([1, row["x"]]))
    pvalues = []
    for _ in range(150):
        data = {"x": rng.normal(size=200), "y": rng.normal(np.linspace(-1, 1, 100).repeat(2))}
        design = {"data": data, "strata": g // 2, "cluster": g}
        tests = mx.fit(mean, 0, **design).score_test("theta"), mx.fit(moments, 0, **design).j_test()
        pvalues.append([test.pvalue for test in tests])
    # Without the strata's factor, 17% of them lie below 0.05.
    assert (stats.kstest(pvalues, "uniform").pvalue > 0.01).all()
    assert (np.mean(np.less(pvalues, 0.05), 0) < 0.1).all()


def test_replicate_weights_reveal_what_rests_on_one_cluster():
    from scipy.linalg import hadamard

    rng, psu = np.random.default_rng(0), np.arange(140) // 10
    signs = hadamard(8)[1:][psu // 2] * np.where(psu % 2, 1, -1)[:, None]
    # Fay's weights, after a calibration that moves each a little.
    fay = (1 + signs / 2) * rng.uniform(0.97, 1.03, signs.shape)
    design = {"replicate_weights": fay, "replicate_scale": 1 / 2}
    data = {"y": rng.normal(size=14)[psu] + rng.normal(size=140), "t": psu == 0, "none": 0 * psu}
    treated = mx.fit(mx.models.linear("y ~ t"), data=data, **design)
    assert_array_equal(np.isnan(treated.cov.diagonal()), [False, True])
    assert np.isnan(mx.fit(mx.models.mean("y"), data=data, subset=psu == 0, **design).cov).all()
    coin = mx.models.bernoulli("none")
    by_clusters = mx.fit(coin, data=data, strata=psu // 2, cluster=psu)
    assert_allclose(mx.fit(coin, data=data, **design).conf_int(), by_clusters.conf_int())
    with pytest.raises(mx.InputError, match="not a bootstrap's"):
        treated.bootstrap(weights=fay.T)
