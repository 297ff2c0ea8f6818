"""`kernelzoo watch`, on plain benchmarks whose values the commits choose."""

import http.client
import re
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest

from kernelzoo_bench.service.watcher import Watcher

from ..toys import is_running, wait_until
from .clones import HANG


def test_it_measures_newest_first_bisects_and_gets_past_a_force_push(clone):
    clone.add("old")
    first = clone.add("first")
    clone.push()
    clone.run("watch", "--once")
    assert clone.take_runs() == ["first"]

    clone.add("a")
    culprit = clone.add("b", cost=2)
    clone.add("c", cost=2)
    clone.push()
    output = clone.run("watch", "--once", code=1)
    assert clone.take_runs() == ["c", "b", "a", "a", "b"]  # The last two confirm it.
    assert f'WORSE  bench.track_cost: value +100%\n    At {culprit[:8]} "b"' in output
    (entry,) = clone.site.feed()
    assert entry.startswith(f"{culprit[:8]} b")
    assert "Confirmed by measuring again" in entry

    clone.run("watch", "--once", code=1)
    assert clone.take_runs() == []

    clone.git("reset", "--hard", first)
    clone.add("d")
    clone.add("e")
    clone.push()
    assert "main was force-pushed" in clone.run("watch", "--once")
    assert clone.take_runs() == ["e", "d"]
    assert clone.site.feed() == []
    assert culprit in clone.measured()


def test_a_spike_is_measured_again_and_never_reported(clone):
    clone.add("first")
    clone.run("watch", "--once")
    clone.hook("spike", "hook.unlink(); cost = 3")
    commit = clone.add("spike")
    assert "1 dismissed" in clone.run("watch", "--once")
    assert (clone.site.feed(), clone.stored(commit, "track_cost")) == ([], [1])


def test_after_a_kill_nothing_is_lost_or_done_twice(clone):
    commits = [clone.add("first")]
    clone.run("watch", "--once")
    commits += [clone.add(name) for name in "abc"]
    clone.hook("b", HANG)
    hanging = clone.home / "hanging"
    with clone.start_kernelzoo("watch", "--once") as process:
        wait_until(lambda: hanging.exists() and hanging.read_text())
        assert "another `kernelzoo watch`" in clone.run("watch", "--once", code=2)
        process.kill()
    wait_until(lambda: not is_running(int(hanging.read_text())))
    clone.run("watch", "--once")
    assert clone.take_runs() == ["first", "c", "b", "a"]
    assert clone.measured() == set(commits)


@pytest.mark.thorough
def test_it_gets_past_a_commit_that_does_not_import_and_a_lost_remote(clone):
    clone.add("first")
    clone.run("watch", "--once")
    clone.add("a")
    clone.add("broken", source="import no_such_module")
    clone.git("remote", "set-url", "origin", str(clone.home / "gone.git"))
    output = clone.run("watch", "--once", code=2)
    assert "Could not fetch" in output
    assert re.search("could not be measured: .*No module named 'no_such_module'", output)
    assert (clone.take_runs(), clone.site.verdict) == (["first", "a"], "Failing")


def test_it_serves_each_publication_on_loopback(clone):
    clone.add("first")
    with clone.start_kernelzoo("watch", "--port", "0", "--interval", "1") as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stderr.readline())[1])

            def get(path):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()

            wait_until(lambda: get("/")[0] == 200)
            commit = clone.add("second")
            clone.push()
            wait_until(lambda: commit[:8] in get("/")[1])
            hidden = ("/../asv.conf.json", "/ops/", "/.nojekyll", "/%00")
            assert [get(path)[0] for path in hidden] == [404] * 4
        finally:
            process.send_signal(signal.SIGTERM)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 0, log


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("instead", [None, OSError("Bad file descriptor")])
def test_a_signal_stops_it_even_if_a_library_loses_the_interrupt(passes, instead):
    done = []

    def run_pass(refetch):
        done.append(refetch)
        assert len(done) <= passes
        if len(done) == passes:
            with suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)
            if instead:
                raise instead

    handlers = {own: signal.getsignal(own) for own in (signal.SIGTERM, signal.SIGINT)}
    try:
        with pytest.raises(KeyboardInterrupt):
            Watcher.run_forever(SimpleNamespace(run_pass=run_pass), 0)
    finally:
        for own, handler in handlers.items():
            signal.signal(own, handler)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"branches": ["trunk"]}, 'none of the config\'s "branches" exists: trunk'),
        ({"plugins": [], "environment_type": "virtualenv"}, 'needs "plugins"'),
    ],
)
def test_a_mistake_in_the_config_is_named(clone, config, message):
    clone.add("first")
    clone.configure(**config)
    assert message in clone.run("watch", "--port", "0", code=2)


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_damaged_result_is_measured_again(clone, damage):
    clone.add("first")
    clone.run("watch", "--once")
    tip = clone.add("worse", cost=2)
    clone.run("watch", "--once", code=1)
    damage(*clone.result_files(tip))
    clone.run("watch", "--once", code=1)
    assert clone.stored(tip, "track_cost") == [2]
