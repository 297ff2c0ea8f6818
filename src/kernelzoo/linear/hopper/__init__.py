"""The linear layers' GEMMs on sm_90, which take an adapter as more K steps."""
