"""Gluon device functions that the sm_90 kernels of several families share."""
