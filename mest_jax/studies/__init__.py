"""Convergence rates, of optimisers and of estimators: theory beside measurement."""

from mest_jax.studies.likelihood.distances import Distance, hellinger, kl_divergence
from mest_jax.studies.likelihood.regularity import LANCheck, QMDCheck, check_lan, check_qmd
from mest_jax.studies.monte_carlo.rate import Rate, rate
from mest_jax.studies.monte_carlo.simulate import simulate
from mest_jax.studies.monte_carlo.simulation import Simulation
from mest_jax.studies.optimisers.basins import Basins, basins
from mest_jax.studies.optimisers.compare import Comparison, Run, compare_solvers
from mest_jax.studies.optimisers.sweep import Sweep, sweep_steps

__all__ = [
    "Basins",
    "Comparison",
    "Distance",
    "LANCheck",
    "QMDCheck",
    "Rate",
    "Run",
    "Simulation",
    "Sweep",
    "basins",
    "check_lan",
    "check_qmd",
    "compare_solvers",
    "hellinger",
    "kl_divergence",
    "rate",
    "simulate",
    "sweep_steps",
]
