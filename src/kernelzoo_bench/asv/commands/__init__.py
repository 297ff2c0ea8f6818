"""The wrappers round asv's own commands."""
