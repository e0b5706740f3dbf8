"""A job resumes from its checkpoint, and nothing else can harm that file."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Y4, least_squares, linear_data, squared
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx
from benchmarks import damage
from mest_jax.resample import batches, job
from mest_jax.resample.schemes import choice, counts
from mest_jax.runtime import settings
from mest_jax.storage import container, format1

X, y = linear_data()
STORED = Path(__file__).parents[1] / "stored"
JOB = """
import resource, sys
import numpy as np
import mest_jax as mx
from helpers import least_squares, linear_data
from mest_jax.runtime import settings

saving_often = settings.override(seconds_between_saves=0.02)
saving_often.__enter__()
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
    numbers, solve = [], batches.ReplicateSolver.solve

    def counting(self, batch, *args):
        numbers.extend(batch)
        return solve(self, batch, *args)

    monkeypatch.setattr(batches.ReplicateSolver, "solve", counting)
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


@pytest.mark.filterwarnings("ignore:.*is damaged")  # The kill may cut a write short.
@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL and a limit on file size")
def test_a_job_survives_a_full_disk_and_a_kill(path, solved):
    command = [sys.executable, "-c", JOB, path]
    with subprocess.Popen(command, cwd=STORED.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            error = process.stdout.readline()
            assert "File too large" in error
            assert "the same call will resume" in error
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


def test_ctrl_c_keeps_what_was_saved(path, monkeypatch, limit):
    def interrupt(self, count):
        if path.stat().st_size > 30_000:
            raise KeyboardInterrupt

    res = regression()
    limit(seconds_between_saves=0.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job.Bar, "update", interrupt)
        res.bootstrap(2000, checkpoint=path)
    assert 0 < len(mx.load(path).ok) < 2000
    assert_array_equal(res.bootstrap(checkpoint=path).replicates, res.bootstrap().replicates)


def test_a_job_that_is_cut_short_does_not_lack_its_extreme_replicates(path, monkeypatch, limit):
    def interrupt(self, count):
        if path.stat().st_size > 20_000:
            raise KeyboardInterrupt

    # The fast path leaves to Newton's method every replicate that ends on the bound.
    shifted = y - y.mean() + 1.5 * y.std() / np.sqrt(len(y))
    res = mx.fit(squared, 1.0, shifted, bounds=(0, None))
    limit(seconds_between_saves=0.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job.Bar, "update", interrupt)
        res.bootstrap(10_000, checkpoint=path)
    partial = mx.load(path)
    assert_array_equal(partial.numbers, np.arange(len(partial.ok)))
    assert partial.conf_int()[0, 0] == 0


def test_another_job_is_refused_and_changes_nothing(path):
    res = regression()
    res.bootstrap(50, checkpoint=path)
    before, perturbed = path.read_bytes(), y + 1e-12 * (np.arange(200) == 7)
    others = {
        "data": (regression(data=(X, perturbed)), {}),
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


def test_other_files_are_left_alone(tmp_path, path):
    text, zeros, database, archive, newer = (tmp_path / name for name in "tzdan")
    text.write_text("my thesis\n" * 100)
    zeros.write_bytes(bytes(5000))
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE t (x)")
    res = regression()
    res.bootstrap(50, checkpoint=path)
    with tarfile.open(archive, "w") as tar:
        tar.add(path)
    newer.write_bytes(container.framed([{}], 0, container.MARK, 3))
    for file in (text, zeros, database, archive, newer):
        before = file.read_bytes()
        for call in (mx.load, lambda file: res.bootstrap(50, checkpoint=file)):
            with pytest.raises(mx.InputError, match="upgrade" if file == newer else "not a checkp"):
                call(file)
        assert file.read_bytes() == before
    with pytest.raises(mx.InputError, match="no file"):
        mx.load(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_a_file_that_takes_the_path_during_a_job_is_left_alone(path, monkeypatch):
    res, add = regression(), job.Ledger.add
    res.bootstrap(50, seed=1, checkpoint=path)
    newcomers = {b"my thesis": "not a checkpoint", path.read_bytes(): "Another job", b"": None}
    for newcomer, cause in newcomers.items():
        path.unlink()
        monkeypatch.setattr(
            job.Ledger, "add", lambda *args, new=newcomer: (path.write_bytes(new), add(*args))
        )
        with pytest.raises(mx.InputError, match=cause) if cause else nullcontext():
            live = res.bootstrap(50, checkpoint=path)
        if cause:
            assert path.read_bytes() == newcomer
    assert_array_equal(mx.load(path).replicates, live.replicates)


@pytest.mark.parametrize("harm", ["100", "2000", "zeroed", "header", "both ends"])
def test_only_what_is_damaged_is_solved_again(harm, path, solved, limit):
    limit(seconds_between_saves=np.inf)
    res = regression()
    whole = res.bootstrap(3000, checkpoint=path)
    data, half = path.read_bytes(), path.stat().st_size // 2
    harmed, lost = {
        "100": (data[:-100], range(2816, 3000)),
        "2000": (data[:-2000], range(2816, 3000)),
        "zeroed": (data[:half] + bytes(512) + data[half + 512 :], range(1280, 1536)),
        "header": (bytes(512) + data[512:], range(0)),
        "both ends": (bytes(4096) + data[4096:-100], [*range(256), *range(2816, 3000)]),
    }[harm]
    path.write_bytes(harmed)
    told = f"lacks replicates {lost[0]} to" if lost else "No replicate is lost"
    with pytest.warns(RuntimeWarning, match=f"is damaged: .*bytes .*{told}"):
        loaded = mx.load(path)
    assert told in loaded.notes[0]
    assert "damaged:" in loaded.summary()
    assert loaded.is_complete == (not lost)
    assert_array_equal(loaded.replicates, np.delete(whole.replicates, list(lost), 0))
    solved.clear()
    with pytest.warns(RuntimeWarning, match="is damaged"):
        resumed = res.bootstrap(3000, checkpoint=path)
    assert solved == list(lost)
    assert_allclose(resumed.replicates, whole.replicates, rtol=1e-12)
    assert mx.load(path).summary() == whole.summary()


def test_blocks_outlive_every_copy_of_the_header(path, solved):
    res = regression()
    res.bootstrap(600, checkpoint=path)
    path.write_bytes(path.read_bytes().replace(b'"header"', b'"heeder"'))
    with pytest.raises(mx.InputError, match="No copy of its header"):
        mx.load(path)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        res.bootstrap(600, checkpoint=path)
    assert solved == list(range(600))
    assert mx.load(path).is_complete


def test_damage_at_random_places_never_gives_wrong_numbers(tmp_path):
    for (version, _), pairs in damage.trials(2, tmp_path).items():
        loads, resumes = map(set, zip(*pairs, strict=True))
        assert "wrong" not in resumes
        if version == 2:
            assert loads <= {"reported", "refused"}
            assert resumes == {"reported"}


def test_no_lock_is_taken(path):
    fcntl = pytest.importorskip("fcntl")
    shutil.copy(STORED / "format-1.mest", path)
    res = mx.fit(squared, 0, Y4, names="mean")
    with closing(sqlite3.connect(path)) as holder, path.open("rb") as file:
        holder.execute("BEGIN EXCLUSIVE")
        fcntl.flock(file, fcntl.LOCK_EX)
        for reps in (50, 60):
            res.bootstrap(reps, seed=7, checkpoint=path)
        assert len(mx.load(path).ok) == 60


def test_words_and_names_are_no_part_of_a_job(path, solved, monkeypatch):
    regression().bootstrap(50, checkpoint=path)
    monkeypatch.setattr(counts.Multinomial, "description", "in other words")
    regression(names=list("abc")).bootstrap(50, checkpoint=path)
    assert solved == list(range(50))
    assert mx.load(path).names == list("abc")


def test_jobs_that_race_for_one_path_cannot_corrupt_it(path):
    res = regression()

    def run(seed):
        with suppress(mx.InputError), settings.override(seconds_between_saves=0.0):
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


def test_a_loaded_job_withholds_what_the_live_one_does(path):
    res = regression()
    kink = res.estimate[1] + res.se[1] / 4
    pair = res.transform(lambda b: jnp.stack([jnp.exp(b[0]), jnp.abs(b[1] - kink)]))
    for boot in (pair.bootstrap(200, checkpoint=path), mx.load(path)):
        assert np.isnan(boot.pvalues()[0])
        assert np.isfinite(boot.pvalues(1.0)[0])
        with pytest.raises(mx.InputError, match="misleads"):
            boot.conf_int(method="bca")


def test_the_resamples_behind_an_estimated_rate_are_kept(path):
    live = mx.fit(squared, 0, y).bootstrap(100, m=30, rate="estimate", checkpoint=path)
    assert mx.load(path).summary() == live.summary()
    path.write_bytes(path.read_bytes().replace(b'"size":10,', b'"size":11,'))
    with pytest.raises(mx.InputError, match="from which its rate is estimated"):
        mx.load(path)


def test_a_checkpoint_of_format_1_opens_and_resumes(path, solved):
    shutil.copy(STORED / "format-1.mest", path)
    stored = mx.load(path)
    live = mx.fit(squared, 0, Y4, names="mean").bootstrap(60, seed=7, checkpoint=path)
    assert solved == list(range(40, 60))
    assert stored.names == ["mean"]
    assert_allclose(stored.replicates[:, 0], [live.weights(b) @ Y4 / 4 for b in range(40)])
    again = mx.fit(squared, 0, Y4).bootstrap(40, seed=7)
    assert_allclose(stored.conf_int(0.8, "bca"), again.conf_int(0.8, "bca"))


def survey(**changes):
    """The job of format-2.mest: a domain, which has no row in two of its ten clusters."""
    steps = damage.STEPS
    design = {"strata": steps // 20, "cluster": steps // 4, "weights": 1 + steps % 3}
    design |= {"subset": steps % 20 >= 4, "fpc": np.full(40, 50)}
    return damage.fit(**design | changes).transform(lambda p: {"gap": p["site"][1] - p["site"][0]})


def test_a_checkpoint_of_format_2_opens_and_resumes(path, solved):
    shutil.copy(STORED / "format-2.mest", path)
    stored = mx.load(path)
    split = damage.STEPS // 4 - (damage.STEPS == 0)  # One more cluster outside the domain.
    for cause, changes in {"fpc": {"fpc": np.full(40, 60)}, "no rows": {"cluster": split}}.items():
        with pytest.raises(mx.InputError, match=f"differs in its .*{cause}"):
            survey(**changes).bootstrap(60, seed=7, studentize=True, checkpoint=path)
    live = survey().bootstrap(60, seed=7, studentize=True, checkpoint=path)
    assert solved == list(range(40, 60))
    assert stored.se.keys() == {"gap"}
    weights = np.zeros((40, 40))
    weights[:, damage.STEPS % 20 >= 4] = [live.weights(b) for b in range(40)]
    assert_allclose(stored.replicates, damage.least_squares(weights) @ [[-1], [1], [0]], atol=1e-6)
    again = survey().bootstrap(40, seed=7)
    assert_allclose(stored.conf_int(0.5, "studentized"), again.conf_int(0.5, "studentized"))


def test_format_1_is_checked_against_the_model(path, solved):
    original, res = (STORED / "format-1-long.mest").read_bytes(), damage.fit()
    stored = mx.load(STORED / "format-1-long.mest")
    assert "format 1" in stored.notes[0]
    value = stored.replicates[700, 1]
    path.write_bytes(original.replace(value.tobytes(), (value + 1e-3).tobytes()))
    live = res.bootstrap(1500, checkpoint=path)
    assert 700 in solved
    assert len(solved) < 150
    truth = damage.least_squares(np.array([live.weights(b) for b in range(690, 710)]))
    assert_allclose(live.replicates[690:710], truth, atol=1e-5 * stored.se["effect"], rtol=0)
    assert mx.load(path).summary() == live.summary()

    shuffled = {key: column[::-1] for key, column in damage.ROWS.items()}
    path.write_bytes(original)
    with pytest.raises(mx.InputError, match="differs in its data"):
        mx.fit(damage.loss, res.params, shuffled).bootstrap(checkpoint=path)
    assert path.read_bytes() == original


def test_load_refuses_format_1_that_is_cut_or_zeroed(path):
    data, whole = (
        (STORED / "format-1-long.mest").read_bytes(),
        mx.load(STORED / "format-1-long.mest"),
    )
    start = data.index(whole.replicates[700].tobytes())
    for harmed in (data[:-100], data[:-2000], data[:start] + bytes(512) + data[start + 512 :]):
        path.write_bytes(harmed)
        with pytest.raises(mx.InputError, match="is damaged"):
            mx.load(path)


def test_format_1_killed_during_a_write_loads_as_it_was(tmp_path, path):
    shutil.copy(STORED / "format-1-long.mest", running := tmp_path / "running")
    with closing(sqlite3.connect(running)) as database:
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE blocks SET parameters = zeroblob(100000)")
        for suffix in ("", "-journal"):
            shutil.copy(f"{running}{suffix}", f"{path}{suffix}")
    assert_array_equal(mx.load(path).replicates, mx.load(STORED / "format-1-long.mest").replicates)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("Poisson over observations", {"scheme": "poisson"}),
        ("Bayesian over observations", {"scheme": "bayesian"}),
        ("stratified (Rao-Wu) over observations", {"strata": np.arange(200) % 2}),
        ("multinomial over the clusters of each of 2 ways", {"cluster": (y > 0, X[:, 1] > 0)}),
        ("wild (Webb) over observations", {"scheme": "webb"}),
        ("wild (Rademacher) over observations", {"scheme": "wild"}),
        ("m-out-of-n, m = 30 observations", {"m": 30}),
        ("subsampling, m = 34 observations", {"scheme": "subsampling"}),
        ("stationary, mean block length 5", {"block_length": 5}),
        ("moving-block, block length 5", {"block_length": 5, "scheme": "moving-block"}),
        ("the caller's weights", {"weights": np.ones((2, 200))}),
    ],
)
def test_the_phrases_of_format_1_have_the_keys_of_their_schemes(words, options):
    design = {name: options[name] for name in options.keys() & {"strata", "cluster"}}
    res, request = regression(**design), choice.Request(**({} if design else options))
    scheme = choice.choose(res._fitted, res._covariance, request)
    keys = {key: value for key, value in format1._scheme(words).items() if value is not None}
    assert keys == {"scheme": scheme.key, **scheme.settings}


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
