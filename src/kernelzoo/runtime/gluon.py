"""Gluon, Triton's lower-level dialect, under names that hold across Triton's releases."""

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "constexpr_function",
    "gl",
    "hopper",
    "jit",
    "mbarrier",
    "tma",
    "barrier",
    "keep_allocated",
    "reshaped",
    "spare_memory",
    "start_copy",
    "start_load",
]

start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@jit
def reshaped(buffers, SHAPE: gl.constexpr):
    """View the same shared memory in another shape."""
    if _PUBLIC_REINTERPRET:
        return buffers.reinterpret(buffers.dtype, SHAPE, buffers.layout)
    else:
        return buffers._reinterpret(buffers.dtype, SHAPE, buffers.layout)


@jit
def spare_memory(KIB: gl.constexpr):
    """Allocate shared memory for no other reason than to occupy it, until `keep_allocated`."""
    return gl.allocate_shared_memory(gl.int8, [KIB, 1024], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def keep_allocated(buffer):
    buffer._keep_alive()
