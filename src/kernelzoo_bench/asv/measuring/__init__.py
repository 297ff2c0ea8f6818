"""How `asv run` measures one commit."""
