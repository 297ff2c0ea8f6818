"""Puts the verdicts themselves to the test: `python -m validation --help`."""
