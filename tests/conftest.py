import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it comes before any import of kernelzoo.
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.ops.promises")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
