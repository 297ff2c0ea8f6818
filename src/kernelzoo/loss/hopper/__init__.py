"""The fused loss on sm_90, in Gluon. `runtime.architectures` loads its `launch`."""
