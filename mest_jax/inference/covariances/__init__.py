"""The kinds of covariance, each a meat in the solution's frame."""
