"""Estimates of the parameters or of functions of them, with their covariance."""
