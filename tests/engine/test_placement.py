"""Several devices, several processes, mapped files and float32 give the answers of one device."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spread_analysis
from helpers import all_weights, assert_within_se, irls, least_squares, logit, logit_data
from numpy.testing import assert_allclose, assert_array_equal
from spread_analysis import figures, fit

import mest_jax as mx
from mest_jax.engine.graphs.float32 import in_float32
from mest_jax.engine.rows import sample, store

CPUS = jax.devices("cpu")


@pytest.fixture(scope="module")
def on_one_device():
    return figures(fit())


@pytest.fixture
def small_chunks(limit):
    limit(chunk_shape=(2, 128), largest_copy=1000)


@pytest.fixture
def devices_used(monkeypatch):
    used, chunk = set(), store.Store.chunk

    def watched(self, number):
        counts = chunk(self, number).counts
        used.add(CPUS[0] if isinstance(counts, np.ndarray) else counts.device)
        return chunk(self, number)

    monkeypatch.setattr(store.Store, "chunk", watched)
    return used


def test_replicates_are_shared_among_devices(on_one_device, devices_used):
    res = fit(devices=CPUS[:2])
    assert devices_used == {CPUS[0]}
    assert_allclose(figures(res), on_one_device, rtol=1e-12)
    assert devices_used == set(CPUS[:2])


@pytest.mark.parametrize("room", [40_000, 100], ids=["resident", "streamed"])
def test_rows_are_shared_if_one_device_is_too_small(
    room, on_one_device, small_chunks, devices_used, limit
):
    limit(capacity=room)
    res = fit(devices=CPUS[:2])
    assert devices_used == set(CPUS[:2])
    assert_allclose(figures(res), on_one_device, rtol=1e-7)


def test_mapped_files_are_streamed_and_watched(on_one_device, small_chunks, tmp_path):
    np.save(tmp_path / "X.npy", spread_analysis.X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r+")
    res = fit(X=mapped)
    assert_allclose(figures(res), on_one_device, rtol=1e-7)
    mapped[[900, 901]] = mapped[[901, 900]]
    for use in (res.bootstrap, res.influence, lambda: res.average(lambda b, row: row[0] @ b)):
        with pytest.raises(mx.InputError, match="have changed"):
            use()


def test_a_mapped_file_that_shrinks_is_an_error_and_not_a_crash(small_chunks, tmp_path):
    X, file = spread_analysis.X, tmp_path / "X"
    file.write_bytes(bytes(2**16) + X.tobytes())
    res = fit(X=np.memmap(file, float, "r", 2**16, X.shape))
    before = res.influence()
    # A file that is replaced whole stays mapped as it was, under any name that it still has.
    os.link(file, kept := tmp_path / "kept")
    file.unlink()
    file.write_bytes(b"shorter")
    assert_array_equal(res.influence(), before)
    os.truncate(kept, 2**16 + 100)
    uses = res.bootstrap, res.influence, res.jackknife, res.diagnose, lambda: res.with_cov("CR2")
    for use in (*uses, lambda: res.average(lambda b, row: row[0] @ b)):
        with pytest.raises(mx.InputError, match="shorter"):
            use()


def test_mapped_replicate_weights_that_shrink_are_an_error(tmp_path):
    np.save(file := tmp_path / "weights.npy", np.random.default_rng(0).exponential(size=(9, 200)))
    boot = mx.fit(logit, np.zeros(3), logit_data()).bootstrap(weights=np.load(file, mmap_mode="r"))
    np.save(file, np.ones(3))
    with pytest.raises(mx.InputError, match=r"behind weights .* shorter"):
        boot.weights(8)


@pytest.mark.slow
def test_two_processes(on_one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, spread_analysis.__file__, address]
    processes = [subprocess.Popen([*command, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        found = np.load(tmp_path / f"{rank}.npz")
        for shared in ("rows", "replicates"):
            assert_allclose(found[shared], on_one_device, rtol=1e-7)
            assert_allclose(mx.load(tmp_path / f"{shared}.mest").replicates, found[shared][-48:])
        assert "same rows" in str(found["same_rows"])
        assert "'x', which is not a parameter" in str(found["one_fails"])
        assert "own rows" in str(found["ready_made"])
        assert "differ in their seed" in str(found["other_seed"])


def test_the_batch_shrinks_when_memory_runs_out(monkeypatch):
    res, sum_batch, sizes = mx.fit(logit, np.zeros(3), logit_data()), sample.Rows.sum_batch, set()
    want = res.bootstrap(300).replicates

    def cramped(self, kernel, *args):
        sizes.add(len(self.counts))
        if len(self.counts) > 64:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return sum_batch(self, kernel, *args)

    monkeypatch.setattr(sample.Rows, "sum_batch", cramped)
    assert_allclose(res.bootstrap(300, batch_size=256).replicates, want, rtol=1e-12)
    assert sizes >= {256, 128, 64}


def test_float32_replicates_meet_their_tolerance():
    X, y = logit_data(20_000, 3)
    res = mx.fit(logit, np.zeros(3), (X, y), dtype=jnp.float32)
    assert_within_se(res.estimate, irls(X, y), res.se)
    boot = res.bootstrap(20)
    errors = np.abs(boot.replicates - [irls(X, y, w) for w in all_weights(boot)]) / res.se
    assert 1e-7 < errors.max() < 1e-3
    with pytest.raises(mx.InputError, match="float32 cannot meet"):
        res.bootstrap(20, tol=1e-7)


def test_float32_is_refused_for_an_ill_conditioned_design():
    X, y = logit_data()
    X[:, 1] += 20_000
    with pytest.raises(mx.InputError, match="Centre and scale"):
        mx.fit(least_squares, np.zeros(3), (X, y)).bootstrap(dtype="float32")


def test_float32_reaches_loops_and_lookups_and_forbids_tf32():
    def function(a, index):
        looped = jax.lax.fori_loop(0, 3, lambda _, x: x @ a, a)
        return jax.lax.cond(a[0, 0] > 0, lambda: looped.at[index].add(0.1), lambda: a)

    with jax.enable_x64(True):
        args = np.full((2, 2), 0.3), np.array([0, 0])
        narrow = jax.jit(lambda *args: in_float32(function, *args))
        assert_allclose(narrow(*args), function(*args), rtol=1e-6)
        products = [
            line for line in narrow.lower(*args).as_text().splitlines() if "dot_gen" in line
        ]
    assert products
    assert all("HIGHEST" in line and "f64" not in line for line in products)


@pytest.mark.parametrize("options", [{"devices": "gpu"}, {"devices": []}, {"dtype": np.float16}])
def test_bad_arguments(options):
    with pytest.raises(mx.InputError, match=next(iter(options))):
        mx.fit(logit, np.zeros(3), logit_data(), **options)
