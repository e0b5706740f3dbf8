"""Building a problem from stages, and what the families share."""
