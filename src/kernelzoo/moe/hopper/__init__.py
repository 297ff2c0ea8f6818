"""The mixture of experts on sm_90, in Gluon. `runtime.architectures` loads its `launch`."""
