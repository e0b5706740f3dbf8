"""Compiled, weighted sums of derivatives over rows. No other layer touches rows."""
