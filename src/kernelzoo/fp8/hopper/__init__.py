"""The FP8 feed-forward block on sm_90, in Gluon. `runtime.architectures` loads its `launch`."""
