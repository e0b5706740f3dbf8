"""The options of JAX that could change a result or raise an error, and the values that we need.

The others, such as the default device, logging and the compile cache, stay the caller's.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

import jax

_VALUES: dict[str, object] = {
    # Arithmetic.
    "jax_accurate_erf_inv": True,
    "jax_accurate_logistic": False,
    "jax_allow_f16_reductions": True,
    "jax_cpu_flush_subnormals": True,
    "jax_default_matmul_precision": None,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_softmax_custom_jvp": jax.__version_info__ >= (0, 12),
    "jax_tanh_sech_jvp": False,
    # Random numbers, which must depend on the seed alone.
    "jax_default_prng_impl": "threefry2x32",
    "jax_enable_custom_prng": False,
    "jax_high_dynamic_range_gumbel": False,
    "jax_legacy_prng_key": "allow",
    "jax_legacy_random_uniform": True,
    "jax_random_normal_mode": "low",
    "jax_random_seed_offset": 0,
    "jax_threefry_partitionable": True,
    # The form of a graph, which the engine reads.
    "eager_constant_folding": False,
    "jax_custom_jvp3": False,
    "jax_custom_vjp3": False,
    "jax_disable_jit": False,
    "jax_partitioning": False,
    "jax_remat3": False,
    "jax_scan3": False,
    "jax_to_pallas": False,
    "jax_use_direct_linearize": True,
    "jax_use_simplified_jaxpr_constants": False,
    # Guards. NaN is an ordinary value here: it is how a solver learns that a step left the domain.
    "jax_allowed_constants_max_bytes": -1,
    "jax_check_static_indices": False,
    "jax_check_tracer_leaks": False,
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
    "jax_debug_nans": False,
    "jax_enable_checks": False,
    "jax_error_checking_behavior_divide": "ignore",
    "jax_error_checking_behavior_nan": "ignore",
    "jax_error_checking_behavior_oob": "ignore",
    "jax_no_execution": False,
    "jax_no_tracing": False,
    "jax_transfer_guard_device_to_device": "allow",
    "jax_transfer_guard_device_to_host": "allow",
    "jax_transfer_guard_host_to_device": "allow",
}
# Many options have no public way to be set for one thread, and each version has only some of them.
_KNOWN = getattr(jax.config, "_value_holders", {})
_OPTIONS = [(_KNOWN[name], value) for name, value in _VALUES.items() if name in _KNOWN]


def overrides() -> Iterator[AbstractContextManager[object]]:
    """A context for each setting that the caller has changed; usually there are none."""
    for option, value in _OPTIONS:
        if option.value not in (value, None):
            yield option(value)
    if not jax.sharding.get_abstract_mesh().empty:
        with suppress(ValueError):  # Under the caller's transformation, the mesh has to stay.
            yield jax.set_mesh(None)
