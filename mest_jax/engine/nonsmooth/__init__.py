"""Finding a function's kinks and jumps, and smoothing them."""
