"""Many fits in one call, and a fit that runs under the caller's transformations."""

from mest_jax.batch.differentiable import estimate
from mest_jax.batch.many import fit_many

__all__ = ["estimate", "fit_many"]
