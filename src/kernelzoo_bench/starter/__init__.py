"""The files that set another repository up for tracking."""
