"""Convergence rates, of optimisers and of estimators: theory beside measurement."""

from mest_jax.studies.basins import Basins, basins
from mest_jax.studies.distances import Distance, hellinger, kl_divergence
from mest_jax.studies.rate import Rate, rate
from mest_jax.studies.regularity import LANCheck, QMDCheck, check_lan, check_qmd
from mest_jax.studies.simulate import simulate
from mest_jax.studies.simulation import Simulation
from mest_jax.studies.solvers import Comparison, Run, compare_solvers
from mest_jax.studies.sweep import Sweep, sweep_steps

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
