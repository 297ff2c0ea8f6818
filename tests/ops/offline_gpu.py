"""A stand-in CUDA driver. Ops plan and compile for a real architecture, and nothing runs.

It needs a process without TRITON_INTERPRET, so tests reach it through `in_subprocess`.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import wrap_handle_tensordesc

from kernelzoo.runtime.device import Device

STREAM = 7
SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 have the least.
_FLAT_ARGUMENTS = triton.__version__.startswith("3.6.")


@dataclass(frozen=True)
class Launched:
    name: str
    ptx: str
    spilled_bytes: int
    serialised: bool
    """Whether ptxas made every warp-group product wait for the one before."""
    dependent_launch: bool
    arguments: tuple
    """What the driver's launcher received, with tensors as their addresses."""


class _Driver:
    def __init__(self, capability):
        self.capability = capability
        self.calls = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES[capability]},
            # The cubin stands in for the function handle, so each call says what it launched.
            load_binary=lambda name, cubin, shared, device: (1, cubin, 0, 0, 1024),
            unload_module=lambda module: None,
            # An encoded descriptor is what it was made from. Releases differ in the name.
            fill_tma_descriptor=lambda *fields: fields,
            fill_tma_descriptor_tiled=lambda *fields: fields,
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        return _Launcher(source, metadata, self.calls)


class _Launcher:
    """Triton's own handling of descriptors, over a `launch` that only takes notes."""

    global_scratch_size = profile_scratch_size = 0
    launch_cooperative_grid = False

    def __init__(self, source, metadata, calls):
        self.launch_pdl = metadata.launch_pdl

        def launch(*arguments):
            assert arguments[5:9] == (False, self.launch_pdl, None, None)
            own = arguments[13:] if _FLAT_ARGUMENTS else arguments[13]
            calls.append((metadata, (*arguments[:5], arguments[9], *own)))

        descriptors = getattr(metadata, "tensordesc_meta", None)
        self.launch = wrap_handle_tensordesc(launch, source.signature, descriptors)

    def __call__(self, *arguments):
        """Takes the grid, stream, function, metadata and three hooks, then the kernel's own."""
        flags_and_scratch = (False, self.launch_pdl, None, None)
        own = arguments[9:] if _FLAT_ARGUMENTS else [arguments[9:]]
        self.launch(*arguments[:5], *flags_and_scratch, *arguments[5:9], *own)


def _dump(tool, option, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool.path, option, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


@cache
def _inspect(cubin, has_products):
    usage = _dump(triton.knobs.nvidia.cuobjdump, "-res-usage", cubin)
    code = _dump(triton.knobs.nvidia.nvdisasm, "-c", cubin) if has_products else ""
    # Only a product that something waits for names the scoreboard.
    products = re.findall(r"[HQ]GMMA.*", code)
    serialised = bool(products) and all("gsb0" in product for product in products)
    return int(re.search(r"STACK:(\d+)", usage)[1]), serialised


def _plain(argument):
    return argument.data_ptr() if hasattr(argument, "data_ptr") else argument


def _launches(capability, function, arguments):
    driver = _Driver(capability)
    triton.runtime.driver.set_active(driver)
    ptx = {}

    def remember_ptx(module, function, name, files, hash):
        with open(files[f"{name}.ptx"]) as file:  # noqa: PTH123
            ptx[hash] = file.read()

    triton.knobs.runtime.kernel_load_end_hook.add(remember_ptx)
    with ExitStack() as patches:
        for target, value in {
            "kernelzoo.runtime.device._INTERPRETER": Device(
                0, capability, 132, SHARED_BYTES[capability]
            ),
            "kernelzoo.runtime.device._interpreting": lambda: True,
            "kernelzoo.runtime.launcher.current_device": driver.get_current_device,
            "kernelzoo.runtime.launcher.current_stream": driver.get_current_stream,
            "torch.cuda.device": nullcontext,
            "torch.cuda.current_device": driver.get_current_device,
            "torch.cuda.set_device": lambda index: None,
        }.items():
            patches.enter_context(mock.patch(target, value))
        function(*arguments)
    return [
        Launched(
            metadata.name,
            ptx[metadata.hash],
            *_inspect(call[4], "wgmma" in ptx[metadata.hash]),
            metadata.launch_pdl,
            tuple(map(_plain, call)),
        )
        for metadata, call in driver.calls
    ]


def _adopt_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def in_subprocess(capability, function, *arguments):
    """Call `function` on CPU tensors as if they were on such a GPU, and return its launches."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # Or each call would spend seconds on that import.
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0"),
        ProcessPoolExecutor(1, context, _adopt_environment, (dict(os.environ),)) as pool,
    ):
        return pool.submit(_launches, capability, function, arguments).result()
