import time

import pytest

from .clones import Clone
from .servers import Server, serving


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.fixture
def server():
    with serving(Server()) as own:
        yield own


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep, none of which is slept."""
    asked = []
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and asked.append(seconds))
    return asked
