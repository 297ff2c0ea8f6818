"""What `kernelzoo watch` tells a webhook."""

import os
import time

import pytest

from kernelzoo_bench.schema.errors import UserError
from kernelzoo_bench.service.alerts import FORMAT_VARIABLE, URL_VARIABLE, Alerts, Webhook
from kernelzoo_bench.store import jsonl

from .servers import HANG_UP


def test_a_regression_and_its_recovery_are_each_told_once_across_restarts(clone, server):
    clone.environ[URL_VARIABLE] = f"{server.url}/SECRET"
    clone.configure(site_url="https://example.invalid/site/")
    clone.add("first")
    clone.hook("first", f"assert {URL_VARIABLE!r} not in os.environ")
    said = clone.run("watch", "--once")

    culprit = clone.add("slow", cost=2)
    server.refusals = [(404, {})]
    said += clone.run("watch", "--once", code=1)
    assert "HTTP 404. It is kept for later" in said and clone.site.feed()
    (refused,) = server.take()

    clone.add("still slow", cost=2)
    said += clone.run("watch", "--once", code=1)
    (alert,) = server.take()
    assert alert == refused
    assert (alert["event"], alert["commit"]) == ("regression", culprit)
    assert "+100%" in alert["findings"][0]["title"]
    assert alert["link"].startswith("https://example.invalid/site/ops/")

    clone.add("mended")
    said += clone.run("watch", "--once") + clone.run("watch", "--once")
    (over,) = server.take()
    assert (over["event"], over["how"], over["commit"]) == ("recovery", "recovered", culprit)
    assert over["id"] != alert["id"]
    files = [path for path in clone.root.rglob("*") if path.is_file()]
    assert "SECRET" not in said and not any(b"SECRET" in path.read_bytes() for path in files)


@pytest.fixture
def waiting(tmp_path, server, waits):
    """Store two alerts, and return a function that starts anew and delivers what is left."""
    for name in "ab":
        alert = {"id": name, "event": "regression", "commit": name * 40, "cases": []}
        alert |= {"project": "toy", "branch": "main", "machine": "here"}
        alert |= {"where": ['At aaaaaaaa "<!channel> & co"'], "link": "https://example.invalid/"}
        alert["findings"] = [{"title": "Norm +20%", "causes": ["registers " * 200]}] * 50
        jsonl.append(tmp_path / "alerts.jsonl", {"alert": alert})

    def deliver(slack=False):
        said = []
        Alerts(
            Webhook(f"{server.url}/SECRET", slack), tmp_path / "alerts.jsonl", said.append
        ).deliver()
        assert "SECRET" not in "".join(said)
        keys = "".join(request.headers["Idempotency-Key"] for request in server.requests)
        return keys, server.take()

    return deliver


@pytest.mark.parametrize(
    ("refusals", "first", "slept", "second"),
    [
        ([], "ab", [1], ""),
        ([(500, {}), HANG_UP], "aaab", [1, 3, 1], ""),
        ([HANG_UP] * 3, "aaa", [1, 3], "ab"),
        ([(429, {"Retry-After": "4"})], "aab", [4, 1], ""),
        ([(400, {})], "ab", [1], ""),
        ([(403, {})], "a", [], "ab"),
        ([(302, {"Location": "/elsewhere"})], "a", [], "ab"),
    ],
)
def test_what_is_tried_again(waiting, server, waits, refusals, first, slept, second):
    server.refusals = list(refusals)
    assert (waiting()[0], waits) == (first, slept)
    assert (waiting()[0], waiting()[0]) == (second, "")


def test_a_long_rate_limit_is_kept_to_without_holding_up_the_measuring(
    waiting, server, waits, monkeypatch
):
    server.refusals = [(429, {"Retry-After": "30"})]
    assert (waiting()[0], waiting()[0], waits) == ("a", "", [])
    later = time.time() + 31
    monkeypatch.setattr(time, "time", lambda: later)
    assert waiting()[0] == "ab"


def test_slack_gets_short_text_that_mentions_nobody(waiting):
    body, _ = waiting(slack=True)[1]
    assert [*body] == ["text"] and len(body["text"]) <= 4000
    for text in ("&lt;!channel&gt; &amp; co", "Norm +20%", "registers", "more findings"):
        assert text in body["text"]
    assert body["text"].endswith("<https://example.invalid/|History>")


def test_the_address_comes_from_the_environment(monkeypatch):
    def webhook(url, kind=""):
        monkeypatch.setenv(URL_VARIABLE, url)
        monkeypatch.setenv(FORMAT_VARIABLE, kind)
        return Webhook.from_environment()

    assert webhook("") is None
    assert webhook("https://hooks.slack.com/SECRET").slack and URL_VARIABLE not in os.environ
    assert "SECRET" not in repr(own := webhook("https://example.invalid/SECRET")) and not own.slack
    assert webhook("https://example.invalid/", "Slack").slack
    for bad in (["example.invalid/SECRET"], ["https://[SECRET"], ["https://a/SECRET", "xml"]):
        with pytest.raises(UserError, match="KERNELZOO_WEBHOOK") as error:
            webhook(*bad)
        assert "SECRET" not in str(error.value)
