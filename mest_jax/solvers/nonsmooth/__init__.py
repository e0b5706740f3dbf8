"""Solving functions with kinks, jumps or walls."""
