"""Precision, devices, threads, processes and progress: the conditions under which our code runs."""
