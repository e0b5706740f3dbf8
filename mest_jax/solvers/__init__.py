"""Solvers on one loop, and the checks that decide what counts as a solution."""
