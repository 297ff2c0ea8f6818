import gc
import os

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


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    has_time = HAS_GPU or len(os.sched_getaffinity(0)) >= 4 or item.config.option.thorough
    slow = None if has_time else item.get_closest_marker("thorough")
    if slow and (not slow.args or set(slow.args) & set(item.callspec.id.split("-"))):
        pytest.skip("needs four cores, or --thorough")
