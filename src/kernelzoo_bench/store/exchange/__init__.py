"""Other tools' results into a history, and a history out as a table."""
