"""The caller's JAX settings change nothing, and sizes beyond the machine are refused at once."""

from contextlib import ExitStack, contextmanager

import jax
import numpy as np
import pytest
from helpers import Y4, least_squares, linear_data, squared
from numpy.testing import assert_array_equal

import mest_jax as mx
from mest_jax.runtime import jax_options, scope

X, y = linear_data()
OPTIONS = jax.config._value_holders
UNUSUAL = {
    name: not value if isinstance(value, bool) else "raise" if value == "ignore" else "disallow"
    for name, value in jax_options._VALUES.items()
} | {
    "jax_allowed_constants_max_bytes": 0,
    "jax_default_matmul_precision": "TF32_TF32_F32",
    "jax_default_prng_impl": "rbg",
    "jax_explicit_x64_dtypes": "error",
    "jax_legacy_prng_key": "error",
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_random_normal_mode": "high",
    "jax_random_seed_offset": 5,
}


@contextmanager
def for_all_threads(name, value):
    before = OPTIONS[name].value
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def analysis():
    res = mx.fit(least_squares, np.zeros(3), (X, y))
    # Several batches, so that the worker threads take part.
    boot = res.bootstrap(300, batch_size=128)
    draw = mx.studies.simulate(
        squared, 0.0, lambda key, n: jax.random.normal(key, (n,)), n=10, reps=4, truth=0.0
    )
    return np.r_[res.cov.ravel(), boot.replicates.ravel(), draw.estimates.ravel()]


@pytest.mark.parametrize("setting", [for_all_threads, lambda name, value: OPTIONS[name](value)])
def test_the_callers_settings_change_nothing_and_are_restored(setting):
    with ExitStack() as stack:
        stack.enter_context(jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))))
        for name in UNUSUAL.keys() & OPTIONS.keys():
            stack.enter_context(setting(name, UNUSUAL[name]))
        before = jax.config.values, jax.sharding.get_mesh()
        unusual = analysis()
        assert (jax.config.values, jax.sharding.get_mesh()) == before
    assert_array_equal(unusual, analysis())


def test_the_settings_that_we_impose_are_jaxs_defaults():
    assert not list(jax_options.overrides())


def test_sizes_beyond_the_memory_are_refused_at_once(limit, tmp_path):
    limit(memory=8e9)
    res, study = mx.fit(least_squares, np.zeros(3), (X, y)), (squared, 0.0, lambda key, n: Y4)
    calls = [
        lambda: res.bootstrap(5e8, checkpoint=tmp_path / "job"),
        lambda: res.wild_test("theta[1]", 5e8),
        lambda: mx.studies.simulate(*study, n=10, reps=5e8),
        lambda: mx.studies.simulate(*study, n=10**9),
        lambda: mx.studies.rate(*study, sizes=[10, 10**9]),
    ]
    for call in calls:
        with pytest.raises(mx.InputError, match=r"GB of memory, and this process may have 8\.0"):
            call()
    assert not (tmp_path / "job").exists()


def test_a_count_may_be_a_whole_float_and_a_batch_may_be_huge():
    res = mx.fit(least_squares, np.zeros(3), (X, y))
    boot = res.bootstrap(1e2, batch_size=5e8)
    assert_array_equal(boot.replicates, res.bootstrap(100, batch_size=128).replicates)
    for reps in (True, 100.5, np.inf, np.nan):
        with pytest.raises(mx.InputError, match="reps"):
            res.bootstrap(reps)


def test_an_allocator_without_statistics_is_taken_to_have_some_memory():
    class Card:
        platform = "gpu"

        def memory_stats(self):
            return None

    assert scope.working_bytes(Card()) > 2**30
