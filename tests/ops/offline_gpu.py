"""Under the fake CUDA driver, ops plan and compile for a real architecture, and nothing runs.

It needs a process without TRITON_INTERPRET, so tests reach it through `in_subprocess`.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, is_dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import triton

from kernelzoo.runtime.device import Device
from kernelzoo_bench.inspect import machine_code
from kernelzoo_bench.inspect.fake_driver import FakeDriver
from kernelzoo_bench.schema.gpu import Gpu

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 have the least.


@dataclass(frozen=True)
class Launched:
    name: str
    ptx: str
    spilled_bytes: int
    serialised: bool
    """Whether ptxas made every wgmma wait for the one before."""
    pdl: bool
    arguments: tuple
    """What the driver's launcher received, with tensors as their addresses."""


@cache
def _inspect(cubin, has_wgmma):
    serialised = has_wgmma and machine_code.machine_code(cubin)["serialised"]
    return machine_code.resources(cubin)["spilled_bytes"], serialised


def _plain(argument):
    if is_dataclass(argument):  # The caller, which may be interpreting, must not import Gluon.
        return repr(argument)
    return argument.data_ptr() if hasattr(argument, "data_ptr") else argument


def _launches(capability, function, arguments):
    calls, files = [], {}

    def remember_call(metadata, arguments):
        assert arguments[5:9] == (False, metadata.launch_pdl, None, None)
        calls.append((metadata, (*arguments[:5], arguments[9], *arguments[13:])))

    def remember_files(module, function, name, group, hash):
        files[hash] = Path(group[f"{name}.ptx"]).read_text(), group[f"{name}.cubin"]

    driver = FakeDriver(Gpu(capability, 132, SHARED_BYTES[capability]), remember_call)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(remember_files)
    with ExitStack() as patches:
        for target, value in {
            "kernelzoo.runtime.device._INTERPRETER": Device(
                0, capability, 132, SHARED_BYTES[capability]
            ),
            "kernelzoo.runtime.device._interpreting": lambda: True,
            "kernelzoo.runtime.launcher.current_device": driver.get_current_device,
            "kernelzoo.runtime.launcher.current_stream": driver.get_current_stream,
            "kernelzoo.runtime.tma.current_device": driver.get_current_device,
            "kernelzoo.runtime.tma.current_stream": driver.get_current_stream,
            "torch.cuda.device": nullcontext,
            "torch.cuda.current_device": driver.get_current_device,
            "torch.cuda.set_device": lambda index: None,
        }.items():
            patches.enter_context(mock.patch(target, value))
        function(*arguments)
    return [
        Launched(
            metadata.name,
            ptx,
            *_inspect(cubin, "wgmma" in ptx),
            metadata.launch_pdl,
            tuple(map(_plain, call)),
        )
        for metadata, call in calls
        for ptx, cubin in [files[metadata.hash]]
    ]


def _adopt_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def in_subprocess(capability, function, *arguments):
    """Call `function` on CPU tensors as if they were on such a GPU, and return its launches."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", f"{__package__}.preloaded"])
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0"),
        ProcessPoolExecutor(1, context, _adopt_environment, (dict(os.environ),)) as pool,
    ):
        return pool.submit(_launches, capability, function, arguments).result()
