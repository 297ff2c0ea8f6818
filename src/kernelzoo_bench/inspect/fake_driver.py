"""A fake CUDA driver for Triton: kernels compile for a real architecture, and none runs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from ..schema.gpu import Gpu

STREAM = 7
OnLaunch = Callable[[Any, tuple[Any, ...]], None]
"""Hears a kernel's metadata, and what the real launch function would receive."""


class FakeDriver:
    def __init__(self, gpu: Gpu, on_launch: OnLaunch = lambda metadata, arguments: None) -> None:
        self._gpu, self._on_launch = gpu, on_launch
        properties = {
            "max_shared_mem": gpu.shared_bytes,
            "multiprocessor_count": gpu.multiprocessors,
            "max_num_regs": 65536,
            "warpSize": 32,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            # The cubin takes the place of the function handle, so each call says what it launched.
            load_binary=lambda name, cubin, shared, device: (1, cubin, 0, 0, 1024),
            unload_module=lambda module: None,
            # An encoded descriptor is what it was made from. Releases differ in the name.
            fill_tma_descriptor=lambda *fields: fields,
            fill_tma_descriptor_tiled=lambda *fields: fields,
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return STREAM

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._gpu.capability, 32)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Every configuration of an autotuned kernel compiles, and the first one wins."""

        def benchmark(call: Callable[[], object], **options: object) -> list[float]:
            call()
            return [1.0, 1.0, 1.0]

        return benchmark

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return _Launcher(source, metadata, self._on_launch)


class _Launcher:
    """Triton's own handling of descriptors, over a `launch` that does nothing."""

    global_scratch_size = profile_scratch_size = 0
    launch_cooperative_grid = False
    _flat = hasattr(nvidia, "_BASE_ARGS_FORMAT_LEN")  # Triton 3.6 does not pack the arguments.

    def __init__(self, source: Any, metadata: Any, on_launch: OnLaunch) -> None:
        self.launch_pdl = metadata.launch_pdl

        def launch(*arguments: Any) -> None:
            on_launch(metadata, arguments if self._flat else (*arguments[:13], *arguments[13]))

        descriptors = getattr(metadata, "tensordesc_meta", None)
        self.launch = nvidia.wrap_handle_tensordesc(launch, source.signature, descriptors)

    def __call__(self, *arguments: Any) -> None:
        """Takes the grid, stream, function, metadata and three hooks, then the kernel's own."""
        flags_and_scratch = (False, self.launch_pdl, None, None)
        own = arguments[9:] if self._flat else [arguments[9:]]
        self.launch(*arguments[:5], *flags_and_scratch, *arguments[5:9], *own)
