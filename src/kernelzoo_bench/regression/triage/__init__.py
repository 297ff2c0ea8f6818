"""Measure suspected regressions again, and find the commits that brought them."""
