"""Distances between models, and checks of a likelihood's regularity."""
