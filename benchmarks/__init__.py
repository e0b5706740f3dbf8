"""Timings and simulations. Each module runs with `python -m benchmarks.<name>`."""
