"""Covariances, intervals and diagnostics of a solution."""
