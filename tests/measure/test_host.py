"""A card that cannot be used is never passed over for the CPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernelzoo_bench.measure import host, process
from kernelzoo_bench.schema.errors import UserError
from kernelzoo_bench.schema.records import CardState

from ..toys import Project


@pytest.fixture
def unusable_card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a torch that finds no GPU")
    monkeypatch.setattr(host, "cards", lambda: ["a card"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("start", [host.visible_gpus.__wrapped__, lambda: process.start("toy")])
def test_it_stops_a_run_and_a_worker(unusable_card, start):
    with pytest.raises(UserError, match="The driver lists a GPU, but torch .* cannot use it"):
        start()


@pytest.mark.parametrize(("loads", "expected"), [([7, 7, 0], 0), ([40] * 100, 40)])
def test_the_load_of_our_own_last_workers_is_waited_out(monkeypatch, loads, expected):
    card = mock.Mock(uuid="abc")
    card.state.side_effect = [CardState(utilization_percent=load) for load in loads]
    monkeypatch.setattr(process, "cards", lambda: [card])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    properties = SimpleNamespace(name="A GPU", uuid="abc")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    assert process.describe(None)[2].card.utilization_percent == expected


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_a_card_can_be_hidden_on_purpose(unusable_card, monkeypatch, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert host.visible_gpus.__wrapped__() == []


def test_the_config_can_require_a_gpu(tmp_path):
    project = Project(tmp_path, require_gpu=True)
    project.commit()
    assert '"require_gpu": true' in project.asv("run", code=1)
    for command in (["check"], ["watch", "--once"]):
        with project.start_kernelzoo(*command) as running:
            assert '"require_gpu": true' in running.communicate()[1]
        assert running.returncode == 2
    assert not project.result_files()
