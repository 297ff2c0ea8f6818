"""The GEMMs that take an adapter as more K steps, on sm_90."""
