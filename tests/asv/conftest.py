import pytest

from ..toys import KERNEL_BENCHMARKS, Project


@pytest.fixture
def plain(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def kernels(tmp_path):
    return Project(tmp_path, KERNEL_BENCHMARKS)
