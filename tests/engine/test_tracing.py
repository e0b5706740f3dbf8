"""Compiled code is reused when the function is the same, and never when it is not."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Y4, compilations, irls, logit, logit_data, squared
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx


def test_fresh_lambdas_new_data_and_new_constants_do_not_recompile():
    def run(n, shift):
        res = mx.fit(lambda b, r: logit(b + shift, r), np.zeros(3), logit_data(n, seed=n))
        res.bootstrap(50, seed=n)
        return res.estimate + shift

    run(1000, np.zeros(3))
    with compilations() as seen:
        estimate = run(1010, np.ones(3))
    assert not seen
    assert_allclose(estimate, irls(*logit_data(1010, seed=1010)))


def test_a_fresh_optimiser_or_step_does_not_recompile():
    for step in (0.1, 0.2):
        with compilations() as seen:
            mx.fit(squared, 0, Y4, solver=mx.GradientDescent(step))
            mx.fit(squared, 0, Y4, solver=optax.sgd(0.1))
    assert not seen


def test_the_function_is_traced_once():
    chex.clear_trace_counter()
    res = mx.fit(chex.assert_max_traces(logit, n=1), np.zeros(3), logit_data())
    chex.assert_shape(res.bootstrap(20).replicates, (20, 3))
    chex.assert_shape([res.scores(), res.influence()], (200, 3))
    chex.assert_shape(res.third_derivatives(), (3, 3, 3))
    chex.assert_type([res.estimate, res.cov, res.hessian()], np.float64)


STATE = {}


@jax.jit
def jitted_shift(y):
    return (
        y + STATE["scalar"] * STATE["array"][0] + (STATE["array"] * y).sum() - STATE["array"][0] * y
    )


def loop_body(total, _):
    return total + STATE["scalar"] * STATE["array"][0], None


@jax.custom_jvp
def forward_rule(m):
    return m


@jax.custom_vjp
def reverse_rule(m):
    return m


forward_rule.defjvp(lambda x, t: (x[0], t[0] * STATE["scalar"] * STATE["array"][0]))
reverse_rule.defvjp(
    lambda m: (reverse_rule(m), None), lambda _, g: (g * STATE["scalar"] * STATE["array"][0],)
)


def by_callback(y):
    shift = STATE["scalar"] * STATE["array"][0]
    return jax.pure_callback(lambda v: v + np.float32(shift), y, y, vmap_method="expand_dims")


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y: squared(m, y + STATE["scalar"] * (jnp.ones(1) @ STATE["array"])),
        lambda m, y: squared(m, jitted_shift(y)),
        lambda m, y: squared(m, jax.lax.scan(loop_body, y, length=1)[0]),
        lambda m, y: squared(m, by_callback(y.astype(jnp.float32))),
    ],
    ids=["global", "jit", "scan", "callback"],
)
def test_changed_globals_reach_the_next_fit_and_not_the_last(loss):
    STATE.update(scalar=1.0, array=np.ones(1))
    first = mx.fit(loss, 0, Y4)
    STATE["scalar"] = 2.0
    second = mx.fit(loss, 0, Y4)
    STATE["array"][0] = 5.0
    third = mx.fit(loss, 0, Y4)
    assert_allclose([first.params, second.params, third.params], [5, 6, 14])
    want = mx.fit(squared, 0, Y4 + 1).bootstrap(10).replicates
    assert_allclose(first.bootstrap(10).replicates, want)


@pytest.mark.parametrize("rule", [forward_rule, reverse_rule])
def test_custom_derivative_rules_are_used_and_frozen(rule):
    psi = mx.equations(lambda m, y: y - rule(m) ** 3)
    STATE.update(scalar=1.0, array=np.ones(1))
    first = mx.fit(psi, 1.0, 2 * Y4)
    STATE["array"][0] = 1.01
    second = mx.fit(psi, 1.0, 2 * Y4)
    assert_allclose([first.hessian()[0, 0], second.hessian()[0, 0]], [-12, -12.12])
    assert_allclose(first.third_derivatives(), -12)


def test_a_wrong_derivative_is_refused():
    with pytest.raises(mx.EstimationError):
        mx.fit(mx.equations(lambda m, y: y - m - 0.5 * jax.lax.stop_gradient(m)), 0.0, Y4)


def test_results_do_not_follow_the_callers_arrays():
    X, y = logit_data(1024)
    weights, slope = np.ones(1024), np.ones(3)
    res = mx.fit(logit, np.zeros(3), (X, y), weights=weights)
    total = res.transform(lambda b: slope @ b)
    before = res.scores(), total.bootstrap(10).replicates
    X[:], y[:], weights[:10], slope[:] = 0, 0, 5, 2
    assert_array_equal(res.scores(), before[0])
    assert_array_equal(total.bootstrap(10).replicates, before[1])
    for array in (res.estimate, res.cov, res.params, res.se, res.trace.estimates):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(AttributeError):
        res.estimate = 0


def test_float32_jits_and_our_float64_do_not_disturb_each_other():
    constant, other = np.array([0.1, 0.2]), np.array([0.3, 0.7])
    theirs, helper = jax.jit(lambda x: constant @ x), jax.jit(lambda x: x * other)
    theirs(jnp.ones(2))
    res = mx.fit(lambda m, y: squared(m, constant @ helper(y * jnp.ones(2))), 0, Y4)
    assert_allclose(res.params, 4 * 0.17, rtol=1e-14)
    gc.collect()
    assert theirs(jnp.ones(2)).dtype == helper(jnp.ones(2)).dtype == np.float32
    assert jax.jit(lambda x: x * constant)(jnp.ones(2)).dtype == np.float32
    assert not jax.config.jax_enable_x64


def test_the_callers_compiled_code_is_kept():
    constant = np.array([0.1, 0.2])
    theirs, helper = jax.jit(lambda x: constant @ x), jax.jit(lambda x: x * constant)
    ones = jnp.ones(2)
    theirs(ones), helper(ones)
    mx.fit(lambda m, y: squared(m, constant @ helper(y * jnp.ones(2))), 0, Y4)
    with compilations() as compiled:
        assert theirs(ones).dtype == helper(ones).dtype == np.float32
    assert not compiled


def test_only_one_module_reads_jaxprs():
    internals = re.compile(
        r"make_jaxpr|\.eqns|\.invars|\.aval\b|jax\.(extend|interpreters|_src)|clear_caches"
    )
    readers = [
        p.name for p in Path(mx.__file__).parent.rglob("*.py") if internals.search(p.read_text())
    ]
    assert readers == ["jaxprs.py"]


MOVED = """
import jax, jax.numpy as jnp, numpy as np, pytest
import mest_jax as mx
from helpers import *

def hidden(function, make_jaxpr=jax.make_jaxpr, **options):
    return lambda *args: (object(), make_jaxpr(function, **options)(*args)[1])

jax.make_jaxpr = hidden
X, y = logit_data()
res = mx.fit(logit, np.zeros(3), (X, y))
assert_within_se(res.estimate, irls(X, y), res.se)
assert "hides the function's operations" in res.notes[0]
boot = res.bootstrap(5)
assert_within_se(boot.replicates, [irls(X, y, w) for w in all_weights(boot)], res.se, 1e-4)
np.testing.assert_allclose(res.transform(jnp.exp).se, np.exp(res.estimate) * res.se)
X, y = linear_data()
assert_cov(mx.fit(least_squares, np.zeros(3), (X, y)).cov, ols(X, y)[1], 1e-9)
with pytest.raises(mx.EstimationError, match="could not be inspected"):
    mx.fit(lambda b, row: jnp.abs(row[1] - row[0] @ b), np.zeros(3), (X, y))
"""


@pytest.mark.slow
def test_if_jaxprs_cannot_be_read_smooth_fits_go_on_and_kinks_are_refused():
    subprocess.run([sys.executable, "-c", MOVED], check=True, cwd=Path(__file__).parents[1])


def test_float32_inside_the_function_is_promoted_before_arithmetic():
    constant = jnp.array([3.0])
    res = mx.fit(lambda m, y: squared(m, jnp.log(constant)[0] + jnp.mean(y > jnp.arange(3))), 0, Y4)
    assert_allclose(res.params, np.log(3) + 0.75, rtol=1e-14)


def test_the_callers_strict_settings_do_not_matter():
    with (
        jax.debug_nans(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.threefry_partitionable(False),
        np.errstate(all="raise"),
    ):
        strict = mx.fit(squared, 0, Y4).bootstrap(10)
        assert "Bootstrap" in strict.summary()
    assert_array_equal(strict.replicates, mx.fit(squared, 0, Y4).bootstrap(10).replicates)


def test_fits_from_several_threads():
    def run(seed):
        return mx.fit(logit, np.zeros(3), logit_data(seed=seed)).bootstrap(300).se

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(run, range(4))), [run(seed) for seed in range(4)])


@pytest.mark.slow
def test_matrix_factorisations_in_the_function():
    y = np.random.default_rng(0).normal(size=(3000, 2)) @ [[1, 0.5], [0, 2]]

    def loglik(p, y):
        cov = jnp.array([[p[0], p[1]], [p[1], p[2]]]) * (1 + 0 * y[0])
        return (
            -jnp.sum(jnp.log(jnp.diag(jnp.linalg.cholesky(cov)))) - y @ jnp.linalg.solve(cov, y) / 2
        )

    res = mx.fit(mx.loglik(loglik), [1, 0, 1], y)
    boot = res.bootstrap(40)
    for got, weights in ((res.estimate, np.ones(3000)), (boot.replicates[7], boot.weights(7))):
        assert_allclose(got, ((y.T * weights) @ y / 3000)[np.triu_indices(2)], rtol=1e-6)


def test_importing_is_light():
    code = (
        "import sys, mest_jax; print({'optax', 'pandas', 'narwhals', 'scipy'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout.strip() == "set()"
