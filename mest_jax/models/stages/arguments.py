"""The caller's arguments to `fit`, completed from a model's plan."""

from collections.abc import Mapping

import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.models.stages.plan import Plan
from mest_jax.problem.definition import FitOptions
from mest_jax.problem.parameters import read_fixed, read_parameters
from mest_jax.problem.pytrees import in_order_of
from mest_jax.types import Dataset, PyTree


def start_of(plan: Plan, init: PyTree) -> PyTree:
    """The caller's start in the plan's form and order, which its names and equations follow."""
    if init is None or callable(plan.start):
        return plan.start if init is None else init
    own = read_parameters(plan.start, plan.names, None, None)
    if not isinstance(init, Mapping):
        is_named = isinstance(plan.start, dict)
        return own.layout.unflatten(own.layout.flatten(init, "init")) if is_named else init
    if init.keys() <= set(own.layout.names):
        for place, value in read_fixed(own.layout, init).items():
            own.start[place] = value
        return own.layout.unflatten(own.start)
    if not isinstance(plan.start, dict):
        return init
    if unknown := init.keys() - plan.start.keys():
        raise InputError(f"init names {listing(unknown)}, which is not in {listing(plan.start)}.")
    return in_order_of({**plan.start, **init}, plan.start)


def with_defaults(options: FitOptions, plan: Plan, start: PyTree) -> FitOptions:
    """The caller's options, with the plan's names and bounds where they give none."""
    names, bounds = options.get("names"), options.get("bounds")
    if names is None and plan.names is not None:
        size = read_parameters(start).layout.size
        if size != len(plan.names):
            raise InputError(
                f"init has {size} values for the {len(plan.names)} parameters "
                f"{listing(plan.names)}. It is optional for this model."
            )
    if plan.bounds and (bounds is None or isinstance(bounds, Mapping)):
        # Renamed parameters are still found by their place.
        renamed = {}
        if plan.names is not None and names is not None and not isinstance(names, Mapping):
            renamed = dict(zip(plan.names, names, strict=False))
        bounds = {**{renamed.get(k, k): pair for k, pair in plan.bounds.items()}, **(bounds or {})}
    return {**options, "names": plan.names if names is None else names, "bounds": bounds}


def check_order(init: PyTree, data: Dataset) -> None:
    is_data = hasattr(init, "columns") or (isinstance(init, tuple) and np.ndim(init[0]) == 2)
    if data is None and is_data:
        raise InputError("The second argument is init. Pass data by keyword: fit(model, data=...).")
