"""Many fits in one call, and a fit that runs under the caller's transformations."""

from mest_jax.batch.many import fit_many
from mest_jax.batch.pure import estimate

__all__ = ["estimate", "fit_many"]
