"""`kernelzoo comment`, against a stand-in for GitHub's comments."""

import time

import pytest

from kernelzoo_bench.cli.main import main

from .servers import GitHub, serving


@pytest.fixture
def github(monkeypatch, waits):
    with serving(GitHub()) as own:
        for name, value in own.environ.items():
            monkeypatch.setenv(name, value)
        yield own


@pytest.fixture
def comment(tmp_path, capsys):
    def run(text, code=0):
        (tmp_path / "check.md").write_text(text)
        assert main(["comment", "7", str(tmp_path / "check.md")]) == code
        said = "".join(capsys.readouterr())
        assert "SECRET" not in said
        return said

    return run


def test_one_comment_is_kept_among_many(github, comment):
    for _ in range(150):
        github.add("<!-- kernelzoo check -->\nQuoted by a person", "User")
    assert [comment(text).split()[0] for text in "aab"] == ["Added", "Kept", "Updated"]
    assert [own["body"][-1] for own in github.comments] == ["n"] * 150 + ["b"]
    comment("c" * 100_000)
    assert github.comments[-1]["body"].endswith("(The rest is in the job's summary.)")


@pytest.mark.parametrize("added", [True, False])
def test_a_lost_answer_makes_no_second_comment(github, comment, added):
    usual = github.answer

    def answer(request):
        if request.method != "POST":
            return usual(request)
        github.answer = usual
        return 502, {}, added and github.accept(request)

    github.answer = answer
    comment("a")
    assert len(github.comments) == 1


def test_rate_limits_are_waited_out(github, comment, waits):
    spent = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 100)}
    github.refusals = [(403, {"retry-after": "7"}), (403, spent)]
    comment("a")
    assert waits[0] == 7 and 0 < waits[1] <= 100 and len(github.comments) == 1


def test_a_refusal_says_what_is_missing(github, comment, monkeypatch):
    github.refusals = [(403, {})]
    assert 'HTTP 403. The job needs "pull-requests: write"' in comment("a", code=2)
    monkeypatch.delenv("GITHUB_TOKEN")
    assert "GITHUB_TOKEN is not set" in comment("a", code=2)
