"""Measure a case from a script, a notebook or a test."""
