"""Stored measurements and the figures derived from them. Needs no torch."""
