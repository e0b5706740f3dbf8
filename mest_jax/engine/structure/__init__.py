"""Cheaper sums for functions of a known structure."""
