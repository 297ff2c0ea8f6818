"""Statistics that stand alone: paired tests and change points."""
