"""Results as data: pickled, copied, returned from workers, and saved."""

import copy
import pickle
import threading
from collections import namedtuple
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import least_squares, linear_data, logit, logit_data, logit_loglik, squared
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx
from mest_jax.storage import container, saved

M = mx.models
STORED = Path(__file__).parents[1] / "stored"
X, y = linear_data(120)
GROUPS = np.arange(120) % 15


def table(n=120):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"x": rng.normal(size=n), "z": rng.normal(size=n), "id": np.arange(n) // 4}
    )
    frame["g"], frame["a"] = rng.choice(list("abc"), n), 1.0 * (frame.x + rng.logistic(size=n) > 0)
    frame["y"], frame["k"] = frame.x + frame.a + rng.normal(size=n), rng.poisson(2, n)
    return frame.assign(t=np.exp(frame.y / 3))


def named_tuple_fit():
    Line = namedtuple("Line", "level slope")
    return mx.fit(lambda t, r: (r[1] - t.level - t.slope * r[0][1]) ** 2, Line(0.0, 0.0), (X, y))


def ols(data=(X, y), **options):
    return mx.fit(least_squares, np.zeros(data[0].shape[1]), data, **options)


def kinked_at_the_estimate(res):
    return res.transform(lambda b: [jnp.abs(b[1] - res.estimate[1]), b[0]])


FITS = {
    "likelihood": lambda: mx.fit(
        mx.loglik(logit_loglik), np.zeros(3), logit_data(120), cluster=GROUPS
    ),
    "tree": named_tuple_fit,
    "CR2": lambda: ols(cluster=GROUPS, cov="CR2"),
    "HAC": lambda: ols(cov=mx.HAC(kernel="parzen"), fixed={"theta[0]": 0.0}),
    "survey": lambda: ols(strata=GROUPS % 3, weights=1 + GROUPS, subset=GROUPS > 2),
    "singular": lambda: ols((np.c_[X, X[:, 1]], y)),
    "leverage one": lambda: ols((np.c_[X, np.arange(120) == 0], y)),
    "boundary": lambda: ols(bounds={"theta[2]": (2, None)}),
    "kinked": lambda: mx.fit(lambda b, row: jnp.abs(row[1] - row[0] @ b), np.zeros(3), (X, y)),
    "GMM": lambda: mx.fit(
        mx.moments(lambda b, r: (r[1] - r[0][:2] @ b) * r[0]), np.zeros(2), (X, y)
    ),
    "formula": lambda: mx.fit(M.poisson("k ~ x + g"), data=table()),
    "transform": lambda: fitted("CR2").transform(lambda b: {"r": jnp.exp(b[1]), "s": b[:2]}),
    "kinked transform": lambda: kinked_at_the_estimate(ols()),
    "average": lambda: ols().average(lambda b, row: row[0] * b),
}


@cache
def fitted(name):
    return FITS[name]()


@pytest.fixture(params=["pickle", "save"])
def stored(request, tmp_path):
    def through_a_file(result):
        result.save(tmp_path / "result")
        return mx.load(tmp_path / "result")

    return through_a_file if request.param == "save" else lambda x: pickle.loads(pickle.dumps(x))


def outcome(call):
    try:
        return call()
    except mx.InputError as error:
        return str(error)


@pytest.mark.parametrize("name", FITS)
def test_what_needs_no_rows_is_the_same(name, stored):
    live = fitted(name)
    again = stored(stored(live))
    assert type(again) is type(live) and again.summary() == live.summary()
    assert again._repr_html_() == live._repr_html_()
    assert_array_equal(again.conf_int(0.9), live.conf_int(0.9))
    assert jax.tree.map(np.shape, jax.tree.leaves(again.se)) == jax.tree.map(
        np.shape, jax.tree.leaves(live.se)
    )
    assert not again.estimate.flags.writeable and again.plot().lines

    def g(params):
        flat = jnp.hstack(jax.tree.leaves(params))
        return flat[0] + 2 * flat[-1], jnp.exp(flat[1]), flat[1] + flat[-1]

    got, want = again.transform(g), live.transform(g)
    assert got.summary() == want.summary()
    assert_allclose(got.cov, want.cov, rtol=1e-12)
    assert_allclose(got.df, want.df, rtol=1e-9)
    got, want = (outcome(lambda r=r: repr(r.wald_test(r.names[-1], 0.1))) for r in (again, live))
    assert got == want
    if isinstance(live, mx.Result):
        for key in ("objective", "aic", "bic", "tic", "n_obs", "route", "flat_directions"):
            assert_array_equal(getattr(again, key), getattr(live, key))
        assert_array_equal(again.trace.estimates, live.trace.estimates)


def test_what_needs_the_rows_says_so(stored):
    again = stored(fitted("likelihood"))
    plain = ("bootstrap", "jackknife", "influence", "scores", "hessian", "diagnose", "bias")
    calls = [getattr(again, name) for name in (*plain, "convergence", "information_test")]
    calls += [
        lambda f=f: f("theta[1]")
        for f in (again.score_test, again.lr_test, again.profile, again.wild_test)
    ]
    calls += [lambda: stored(fitted("kinked transform")).with_cov("HC1")]
    calls += [lambda: again.with_cov("CR2"), lambda: again.average(lambda b, row: b)]
    calls += [lambda: stored(fitted("boundary")).conf_int(0.8), stored(fitted("formula")).bootstrap]
    for call in calls:
        with pytest.raises(mx.InputError, match="needs the rows"):
            call()


def test_covariances_that_need_no_rows(stored):
    independent = mx.fit(mx.loglik(logit_loglik), np.zeros(3), logit_data(120))
    for live, kinds in (
        (independent, ["HC1", "model", "opg"]),
        (fitted("likelihood"), ["CR0", "CR1S"]),
    ):
        for kind in kinds:
            assert stored(live).with_cov(kind).summary() == live.with_cov(kind).summary()
            assert_allclose(stored(live).with_cov(kind).cov, live.with_cov(kind).cov, rtol=1e-12)


def test_with_many_parameters_only_known_degrees_of_freedom_are_given(stored):
    live = ols(linear_data(600, 33), cluster=np.arange(600) % 60, cov="CR2")
    again = stored(live)
    assert_allclose(again.transform(jnp.exp).conf_int(), live.transform(jnp.exp).conf_int())
    assert np.isnan(again.transform(jnp.sum).conf_int()).all()
    with pytest.raises(mx.InputError, match="needs the rows"):
        again.wald_test(jnp.sum)


MODELS = {
    "splines": M.logistic("a ~ bs(x, df=4) + C(g) * scale(z)"),
    "counts": M.negative_binomial("k ~ x", exposure="t"),
    "zero-inflated": M.zero_inflated("I(k * a) ~ z"),
    "multinomial": M.multinomial("g ~ x"),
    "ordered": M.ordered("k ~ x"),
    "survival": M.accelerated_failure_time("t ~ x", event="a"),
    "tobit": M.tobit("k ~ x", lower=0),
    "huber": M.huber("y ~ x"),
    "gee": M.gee("y ~ x", correlation="exchangeable"),
    "instruments": M.two_stage_least_squares("y ~ a", instruments="x + z"),
    "stack": M.g_formula(M.linear("y ~ a * x"), "a"),
    "own": mx.formula(lambda b, r: (r.y - r.x @ b) ** 2, "y ~ x", predict=lambda b, r: r.x @ b),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.slow] * (j > 1)) for j, k in enumerate(MODELS)]
)
def test_a_pickled_model_predicts_and_holds_no_rows(name):
    smaller, live = (mx.fit(MODELS[name], data=table(n), cluster="id") for n in (2000, 4000))
    data, new = pickle.dumps(live), table(9)
    again = pickle.loads(data)
    assert len(data) < len(pickle.dumps(smaller)) + 1000
    assert again.summary() == live.summary() and len(again.rows) == 4000
    assert_array_equal(again.predict(new).conf_int(), live.predict(new).conf_int())
    assert_array_equal(pickle.loads(pickle.dumps(again)).predict(new).se, live.predict(new).se)
    with pytest.raises(mx.InputError, match="needs the rows"):
        again.predict()


def test_terms_are_known_without_the_code(tmp_path):
    lock = threading.Lock()
    own = mx.formula(lambda b, r: (r.y - r.x @ b) ** 2, "y ~ g", predict=lambda b, r: lock and b[0])
    live = mx.fit(own, data=table())
    live.save(tmp_path / "fit")
    for again in mx.load(tmp_path / "fit"), pickle.loads(pickle.dumps(live)):
        assert again.wald_test("g") == live.wald_test("g")
        assert again.select("g").summary() == live.select("g").summary()
        with pytest.raises(mx.InputError, match="model's code"):
            again.predict(table(3))


@pytest.mark.parametrize(
    ("design", "options", "method"),
    [
        ({}, {}, "bca"),
        ({}, {"studentize": True}, "studentized"),
        ({"cluster": GROUPS}, {"scheme": "wild"}, None),
        ({}, {"m": 40, "rate": "estimate"}, None),
    ],
)
def test_bootstraps(design, options, method, stored):
    boot = ols(**design).bootstrap(400, **options)
    for live in boot, boot.transform(jnp.exp):
        want, again = live.conf_int(0.8, method), stored(stored(live))
        assert again.summary() == live.summary() and again.routes == live.routes
        assert_array_equal(again.conf_int(0.8, method), want)
        assert_array_equal(again.transform(jnp.sum).replicates, live.transform(jnp.sum).replicates)
        with pytest.raises(mx.InputError, match="rows"):
            again.weights(0)


def test_a_copy_keeps_the_rows():
    live = fitted("formula")
    for twin in copy.copy(live), copy.deepcopy(live):
        assert_array_equal(twin.predict().estimate, live.predict().estimate)
        assert_array_equal(
            copy.deepcopy(twin.bootstrap(5)).weights(0), live.bootstrap(5).weights(0)
        )


def every_other_result():
    def draw(key, n):
        return jax.random.normal(key, (n,))

    res, data = fitted("formula"), logit_data(100)
    return [
        res.jackknife(),
        res.transform(jnp.exp).jackknife(exact=False),
        res.diagnose(),
        res.predict(),
        res.wald_test("g"),
        res.summary(),
        mx.fit_many(squared, 0.0, y, by=GROUPS),
        mx.studies.simulate(squared, 0.0, draw, n=20, reps=10, truth=0.0),
        mx.studies.compare_solvers(logit, np.zeros(3), data, [mx.Newton()]),
    ]


@pytest.mark.slow
def test_every_other_result_is_data():
    for live in every_other_result():
        assert repr(pickle.loads(pickle.dumps(live))) == repr(copy.deepcopy(live)) == repr(live)


@pytest.mark.slow
def test_results_return_from_workers():
    def work(seed):
        rng = np.random.default_rng(seed)
        res = mx.fit(mx.models.linear("y ~ x"), data={"x": np.arange(9.0), "y": rng.normal(size=9)})
        return res, res.transform(jnp.exp), res.bootstrap(50), res.jackknife()

    (returned,) = joblib.Parallel(2)([joblib.delayed(work)(0)])
    assert [*map(repr, returned)] == [*map(repr, work(0))]
    assert_allclose(returned[0].predict({"x": 0}).estimate, returned[0].estimate[0])


def test_a_file_holds_no_data(tmp_path):
    sizes = []
    for n in 200, 4000:
        data, codes = linear_data(n), np.arange(n)
        ols(data, cluster=codes // 2, cov="CR2", subset=codes % 7 > 0).save(tmp_path / "fit")
        sizes.append((tmp_path / "fit").stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 100
    with pytest.raises(mx.InputError, match="needs the rows"):
        _ = mx.load(tmp_path / "fit").rows


def test_any_damage_is_refused(tmp_path):
    path = tmp_path / "fit"
    ols().save(path)
    data = path.read_bytes()
    flipped = (data[:k] + bytes([data[k] ^ 1]) + data[k + 1 :] for k in range(0, len(data), 13))
    for damaged in (*flipped, data[:-1], data[:20], data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(mx.InputError, match="damaged"):
            mx.load(path)
    path.write_bytes(container.framed([{}], 0, saved.MARK, saved.VERSION + 1))
    with pytest.raises(mx.InputError, match="upgrade"):
        mx.load(path)


def test_nothing_is_lost_to_a_failure_or_a_mix_up(tmp_path, monkeypatch):
    res, path, job = ols(), tmp_path / "fit", tmp_path / "job"
    res.save(path)
    boot = res.bootstrap(20, checkpoint=job)
    before = path.read_bytes(), job.read_bytes()
    with pytest.raises(mx.InputError, match="checkpoint"):
        boot.save(job)
    with pytest.raises(mx.InputError, match="not a checkpoint"):
        res.bootstrap(20, checkpoint=path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        boot.save(path)
    assert (path.read_bytes(), job.read_bytes()) == before and len([*tmp_path.iterdir()]) == 2


def stored_results():
    """What the files in stored/ were saved from."""
    res = mx.fit(M.linear("y ~ x + g"), data=table(), cluster="id", cov="CR2")
    return {"fit": res, "transform": res.transform(jnp.exp), "bootstrap": res.bootstrap(50)}


def test_files_of_format_1_open():
    for name, live in stored_results().items():
        again = mx.load(STORED / f"saved-1-{name}.mest")
        assert again.names == live.names
        assert_allclose(again.conf_int(0.9), live.conf_int(0.9), rtol=1e-5)
        assert_allclose(
            again.transform(jnp.sum).conf_int(0.9), live.transform(jnp.sum).conf_int(0.9), rtol=1e-5
        )


@pytest.mark.parametrize("form", [pd.DataFrame, lambda columns: {"x": np.array(columns["x"])}])
def test_data_that_a_function_refers_to_stay_out_of_a_pickle(form):
    held = form(table())
    model = M.nonlinear(lambda b, x: b * (x - held["x"].mean()), "y ~ x", start=0.0)
    data = pickle.dumps(mx.fit(model, data=table()))
    assert np.asarray(held["x"])[5].tobytes() not in data
    with pytest.raises(mx.InputError, match="refers to a table"):
        pickle.loads(data).predict(table(9))


def test_a_pickle_holds_no_response():
    data = pickle.dumps(mx.fit(M.linear("I(2 * y) ~ x"), data=table()))
    assert np.asarray(table()["y"])[5].tobytes() not in data


@pytest.mark.parametrize("kind", [float, np.array])
def test_a_curve_whose_global_has_changed_does_not_predict(kind):
    held = {"centre": kind(1.0)}
    model = M.nonlinear(lambda b, x: b * (x - held["centre"]), "y ~ x", start=0.0)
    res = mx.fit(model, data=table())
    for own in res, pickle.loads(pickle.dumps(res)):
        assert_allclose(own.predict({"x": [3.0]}).estimate, 2 * res.estimate)
    held["centre"] = kind(2.0)
    with pytest.raises(mx.InputError, match="changed since the fit"):
        res.predict({"x": [3.0]})
