"""A job resumes from its checkpoint, and nothing else can harm that file."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Y4, least_squares, linear_data, squared
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx
from mest_jax.resample import job, replicates

X, y = linear_data()
STORED = Path(__file__).parent / "stored"
JOB = """
import resource, sys
import numpy as np
import mest_jax as mx
from helpers import least_squares, linear_data

mx.resample.job.SECONDS_BETWEEN_SAVES = 0.02
res = mx.fit(least_squares, np.zeros(3), linear_data())
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
try:
    res.bootstrap(10**7, checkpoint=sys.argv[1], progress=False)
except OSError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
res.bootstrap(10**7, checkpoint=sys.argv[1], progress=False)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.mest"


@pytest.fixture
def solved(monkeypatch):
    """The numbers of the replicates that were solved."""
    numbers, solve = [], replicates.Lanes.solve

    def counting(self, batch, *args):
        numbers.extend(batch)
        return solve(self, batch, *args)

    monkeypatch.setattr(replicates.Lanes, "solve", counting)
    return numbers


def regression(loss=least_squares, data=(X, y), **options):
    return mx.fit(loss, np.zeros(3), data, **options)


def test_a_job_is_extended_and_never_repeated(path, solved):
    res = regression()
    res.bootstrap(100, checkpoint=path)
    longer = res.bootstrap(300, checkpoint=str(path))
    shorter = regression().bootstrap(50, checkpoint=path)
    assert solved == list(range(300))
    assert_allclose(longer.replicates, res.bootstrap(300).replicates, rtol=1e-12)
    assert_array_equal(shorter.replicates, longer.replicates[:50])
    assert_array_equal(mx.load(path).replicates, longer.replicates)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL and a limit on file size")
def test_a_job_survives_a_full_disk_and_a_kill(path, solved):
    command = [sys.executable, "-c", JOB, path]
    with subprocess.Popen(command, cwd=STORED.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "the same call will resume" in process.stdout.readline()
            deadline = time.monotonic() + 60
            while path.stat().st_size < 200_000 and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            process.send_signal(signal.SIGKILL)
    partial = mx.load(path)
    assert not partial.is_complete
    assert "of the 10,000,000 asked for" in partial.summary()
    reps, res = int(partial.numbers.max()) + 500, regression()
    resumed = res.bootstrap(reps, checkpoint=path)
    assert len(solved) == reps - len(partial.ok)
    assert_allclose(resumed.replicates, res.bootstrap(reps).replicates, rtol=1e-12)


def test_ctrl_c_keeps_what_was_saved(path, monkeypatch):
    def interrupt(self, count):
        if path.stat().st_size > 30_000:
            raise KeyboardInterrupt

    res = regression()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "SECONDS_BETWEEN_SAVES", 0.0)
        patch.setattr(job.Bar, "update", interrupt)
        res.bootstrap(2000, checkpoint=path)
    assert 0 < len(mx.load(path).ok) < 2000
    assert_array_equal(res.bootstrap(checkpoint=path).replicates, res.bootstrap().replicates)


def test_another_job_is_refused_and_changes_nothing(path):
    res = regression()
    res.bootstrap(50, checkpoint=path)
    before, nudged = path.read_bytes(), y + 1e-12 * (np.arange(200) == 7)
    others = {
        "data": (regression(data=(X, nudged)), {}),
        "weights": (regression(weights=1 + np.arange(200) % 2), {}),
        "function": (regression(lambda b, row: least_squares(b, row) + 1e-6 * b @ b), {}),
        "fixed": (regression(fixed={"theta[1]": res.estimate[1]}), {}),
        "transform": (res.transform(lambda b: 2 * b, names=res.names), {}),
        r"scheme \(multinomial": (res, {"scheme": "poisson"}),
        r"seed \(0, not 1": (res, {"seed": 1}),
        "tol": (res, {"tol": 1e-3}),
    }
    for cause, (other, options) in others.items():
        with pytest.raises(mx.InputError, match=f"differs in its .*{cause}"):
            other.bootstrap(100, checkpoint=path, **options)
    assert path.read_bytes() == before


def test_other_files_are_left_alone(tmp_path):
    text, database, newer, cut = (tmp_path / name for name in ("text", "other", "newer", "cut"))
    text.write_text("my thesis\n" * 100)
    regression().bootstrap(2000, checkpoint=newer)
    cut.write_bytes(newer.read_bytes()[:-9000])
    for file, statement in [(database, "CREATE TABLE t (x)"), (newer, "PRAGMA user_version = 2")]:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute(statement)
    causes = {
        text: "not a checkpoint",
        database: "not a checkpoint",
        newer: "upgrade",
        cut: "damaged",
    }
    for file, cause in causes.items():
        before = file.read_bytes()
        with pytest.raises(mx.InputError, match=cause):
            regression().bootstrap(50, checkpoint=file)
        assert file.read_bytes() == before
    with pytest.raises(mx.InputError, match="no file"):
        mx.load(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_jobs_that_race_for_one_path_cannot_corrupt_it(path, monkeypatch):
    monkeypatch.setattr(job, "SECONDS_BETWEEN_SAVES", 0.0)
    res = regression()

    def run(seed):
        with suppress(mx.InputError):
            return seed, res.bootstrap(1000, seed=seed, checkpoint=path).replicates

    with ThreadPoolExecutor(4) as pool:
        (seed, one), (twin, other) = filter(None, pool.map(run, [0, 1, 0, 1]))
    assert seed == twin
    for got in (one, other, mx.load(path).replicates):
        assert_allclose(got, res.bootstrap(1000, seed=seed).replicates, rtol=1e-12)


def test_a_loaded_job_reads_like_the_live_one(path):
    def loss(params, row):
        return least_squares(jnp.append(params["a"], params["b"]), row)

    res = mx.fit(loss, {"b": [0, 0], "a": 0}, (X, y)).transform(lambda p: {"b": p["b"] ** 3})
    live, loaded = res.bootstrap(200, checkpoint=path, studentize=True), mx.load(path)
    for method in ("percentile", "bca", "studentized"):
        assert loaded.summary(method=method) == live.summary(method=method)
    assert_allclose(
        live.conf_int(method="studentized"), res.bootstrap(200).conf_int(0.95, "studentized")
    )
    ratios = [boot.transform(lambda p: p["b"][0] / p["b"][1]) for boot in (live, loaded)]
    assert_array_equal(*(ratio.conf_int() for ratio in ratios))
    for needs_the_model in (lambda: loaded.weights(0), lambda: ratios[1].conf_int(method="bca")):
        with pytest.raises(mx.InputError, match="need the model"):
            needs_the_model()


def test_the_resamples_behind_an_estimated_rate_are_kept(path):
    live = mx.fit(squared, 0, y).bootstrap(100, m=30, rate="estimate", checkpoint=path)
    assert mx.load(path).summary() == live.summary()


def test_a_checkpoint_of_format_1_opens_and_resumes(path, solved):
    shutil.copy(STORED / "format-1.mest", path)
    stored = mx.load(path)
    live = mx.fit(squared, 0, Y4, names="mean").bootstrap(60, seed=7, checkpoint=path)
    assert solved == list(range(40, 60))
    assert stored.names == ["mean"]
    assert_allclose(stored.replicates[:, 0], [live.weights(b) @ Y4 / 4 for b in range(40)])
    again = mx.fit(squared, 0, Y4).bootstrap(40, seed=7)
    assert_allclose(stored.conf_int(0.8, "bca"), again.conf_int(0.8, "bca"))


def test_a_sampler_with_another_spread_is_another_job(path):
    res = mx.fit(squared, 0, 1e6 + y)
    res.bootstrap(2, checkpoint=path, sampler=lambda key, t, _: t + jax.random.normal(key))
    with pytest.raises(mx.InputError, match="random draws"):
        res.bootstrap(2, checkpoint=path, sampler=lambda key, t, _: t + 2 * jax.random.normal(key))


@pytest.mark.filterwarnings("ignore:.*replicates failed")
def test_a_multinomial_job_resumes_where_the_default_is_wild(path):
    lone = np.c_[X[:, :2], np.arange(len(y)) == 3]
    res = mx.fit(least_squares, np.zeros(3), (lone, y), cluster=np.arange(len(y)) // 10)
    assert "wild" in res.bootstrap(20).summary()
    begun = res.bootstrap(10, scheme="multinomial", checkpoint=path)
    resumed = res.bootstrap(20, checkpoint=path)
    assert_array_equal(resumed.replicates[:10], begun.replicates)
    assert_allclose(resumed.replicates, res.bootstrap(20, scheme="multinomial").replicates)
