"""Saying what is the matter when no isolated solution is verified."""
