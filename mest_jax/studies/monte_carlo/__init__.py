"""Simulation studies of an estimator."""
