"""Traced functions as graphs: what can be proved of them, and how they are rewritten."""
