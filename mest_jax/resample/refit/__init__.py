"""Solving a batch of replicates."""
