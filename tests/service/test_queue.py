import time

import pytest

from kernelzoo_bench.service import commits
from kernelzoo_bench.store.git import Repository
from kernelzoo_bench.store.watch_log import WatchLog

from ..site.sites import made_up


class Queue:
    def __init__(self, root):
        self.project, self.repository = made_up(root, 10), Repository(root)
        self.log, self.said = WatchLog.of(root / "results", "Made-up-GPU"), []

    def at(self, most=50, **numbers):
        hashes = self.project.commits
        tips = {name: hashes[number] for name, number in numbers.items()}
        commits.queue_new(self.repository, tips, self.log, most, self.said.append)
        return [*map(hashes.index, commits.pending(self.repository, tips, self.log))]


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path)


def test_a_first_look_goes_back_to_the_last_result(queue):
    queue.project.measure([1, 6])
    assert queue.at(main=9) == [9, 8, 7]


def test_tips_come_first_and_a_rewind_drops_what_waited(queue):
    assert queue.at(main=2) == [2]
    assert queue.at(main=7, release=4) == [7, 4, 6, 5, 3, 2]
    assert queue.at(main=5, release=4) == [5, 4, 3, 2]


def test_a_flood_is_left_to_a_back_fill(queue):
    queue.at(main=0)
    assert queue.at(main=9, most=2) == [9, 8, 0]
    assert "Leaving 7 older commits" in queue.said[0]


def test_a_commit_that_keeps_failing_is_tried_again_later(queue, monkeypatch):
    for _ in range(commits.EAGER_ATTEMPTS):
        assert queue.at(main=3) == [3]
        queue.log.add_failure(queue.project.commits[3], "no")
    assert queue.at(main=3) == []
    later = time.time() + 3700
    monkeypatch.setattr(time, "time", lambda: later)
    assert queue.at(main=3) == [3]
