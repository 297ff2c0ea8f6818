"""The FP8 linear layers on sm_90, in Gluon. `runtime.architectures` loads its `launch`."""
