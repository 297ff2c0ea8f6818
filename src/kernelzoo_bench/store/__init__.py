"""What lies on disk: asv results, journals, git and checkpoints."""
