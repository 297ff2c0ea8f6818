import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it comes before any import of kernelzoo.
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.ops.promises")

settings.register_profile(
    "seeded",
    phases=[Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
