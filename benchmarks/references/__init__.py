"""Plain PyTorch definitions of the ops: the eager baselines, and in fp64 the oracle."""
