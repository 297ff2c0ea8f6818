import gc
import os
import time
import warnings

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it comes before any import of kernelzoo.
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
# Or Inductor tests the C++ compiler's vector instructions anew in each process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
gc.set_threshold(50_000)

pytest.register_assert_rewrite("tests.ops.promises")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="skip no test for want of cores")
    parser.addoption(
        "--thorough-until",
        type=float,
        metavar="UNIX_TIME",
        help="from then on, skip thorough tests with a warning",
    )


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    slow, options = item.get_closest_marker("thorough"), item.config.option
    if not slow or (slow.args and not set(slow.args) & set(item.callspec.id.split("-"))):
        return
    if not (HAS_GPU or len(os.sched_getaffinity(0)) >= 4 or options.thorough):
        pytest.skip("needs four cores, or --thorough")
    if options.thorough_until and time.time() > options.thorough_until:
        warnings.warn("this machine is too slow to run every thorough test in time", stacklevel=1)
        pytest.skip("the time for thorough tests is over")
