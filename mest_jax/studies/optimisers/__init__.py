"""Solvers side by side, over step sizes and over starts."""
