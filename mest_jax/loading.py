"""Opening a saved result or a checkpoint."""

import warnings

from mest_jax.resample.resume import loading
from mest_jax.results import schema
from mest_jax.results.bootstrap import Bootstrap
from mest_jax.results.estimate import Estimate
from mest_jax.results.result import Result
from mest_jax.runtime.scope import float64
from mest_jax.storage import saved
from mest_jax.types import Path


@float64()
def load(path: Path) -> Result | Estimate | Bootstrap:
    """Read what `save` wrote, or a bootstrap's checkpoint, finished or not. It runs no code.

    A checkpoint's damaged replicates are left out; a `RuntimeWarning` and a note say which.

    Raises:
        InputError: If the file is of another kind, or holds nothing that can be trusted.
    """
    entries = saved.read(path)
    if entries is None or entries["kind"] == "bootstrap":
        draws = loading.load(path) if entries is None else schema.read_draws(entries)
        if draws.plan.warning:
            warnings.warn(draws.plan.warning, RuntimeWarning, stacklevel=3)
        return Bootstrap(draws)
    parts = schema.read_estimates(entries)
    if entries["kind"] == "estimate":
        return Estimate(*parts)
    if (own := entries.get("model")) is None:
        return Result(*parts, None, entries["answers"])

    from mest_jax.models.result import ModelResult
    from mest_jax.models.stages.context import Context

    context = Context({}, own["main"], own["terms"], tuple(own["notes"]))
    return ModelResult(*parts, None, entries["answers"], _context=context)
