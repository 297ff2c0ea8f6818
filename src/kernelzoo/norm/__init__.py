"""RMSNorm, alone or fused with the residual add before it."""
