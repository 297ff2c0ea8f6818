"""What a finding says, and how a check is written out."""

import json
from dataclasses import replace

import pytest

from kernelzoo_bench.inspect.tracer import added_seconds
from kernelzoo_bench.regression import causes
from kernelzoo_bench.regression.findings import Effect, grouped
from kernelzoo_bench.report.check import as_json, as_markdown, as_table
from kernelzoo_bench.schema.comparisons import Examination
from kernelzoo_bench.schema.traces import Kernel

from ..made_up import Simulated, examined, kernel, report, trace

FORWARD = kernel("norm_fwd")
COPY = Kernel("Memcpy DtoD (Device -> Device)", 1, 2e-6)
ADD = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, 2>(int)"
)


def said(metric, base, head, **options):
    options = {"before": 1e-5, "after": 2e-5} | options
    return [cause.text for cause in causes.explain(metric, base, head, **options)]


@pytest.mark.parametrize(
    ("kernels", "text"),
    [
        (
            [FORWARD, kernel(seconds=1.14e-5, registers=168, spilled_bytes=48)],
            "norm_bwd +14%: registers 96 → 168, spills 0 → 48 B",
        ),
        ([FORWARD, kernel(tiles={"num_warps": "8", "BLOCK": "64"})], "num_warps 4 → 8"),
        ([FORWARD, kernel(shared_bytes=2048)], "shared memory 1.00 KiB → 2.00 KiB"),
        ([FORWARD, replace(kernel(), grid=[8, 2, 1])], "programs 8 → 16"),
        ([FORWARD, kernel(digest="other")], "different machine code"),
        ([FORWARD, COPY, kernel()], "one more launch: a copy"),
        (
            [FORWARD, Kernel(ADD, 2), kernel()],
            "2 more launches: vectorized_elementwise_kernel<CUDAF",
        ),
        ([FORWARD, kernel("fused")], "other kernels: fused in place of norm_bwd"),
        ([FORWARD, kernel(seconds=2e-5)], "same binary; norm_bwd moved most"),
    ],
)
def test_a_slower_device_time_is_explained(kernels, text):
    (cause,) = said("device_time", trace(FORWARD, kernel()), trace(*kernels))
    assert text in cause


def test_the_kernel_that_lost_most_time_comes_first():
    head = trace(kernel("norm_fwd", 1.01e-5, spilled_bytes=8), kernel(seconds=2e-5, registers=97))
    first, second = said("device_time", trace(FORWARD, kernel()), head)
    assert (first[:8], second[:8]) == ("norm_bwd", "norm_fwd")


def test_memory_and_host_causes():
    more = trace(buffers=2, buffer_bytes=4096 + (8 << 20))
    assert said("peak_memory", trace(), more) == ["one more buffer: 8.00 MiB"]
    assert said("peak_memory", trace(), trace()) == ["buffers are held for longer"]
    assert said("host_cost", trace(), more)[0] == "one more buffer: 8.00 MiB"
    slow = trace(python_seconds={"norm/ops.py:check": 9e-6})
    assert said("host_cost", trace(), slow) == [
        "a host delay: 10.0 µs a call, most of it in norm/ops.py:check"
    ]
    assert said("cpu_time", trace(), slow)[0].startswith("more work: 10.0 µs a call, most")
    assert said("host_cost", trace(), slow, after=1e-4) == ["a host delay: 90.0 µs a call"]


@pytest.mark.parametrize(
    ("base", "head", "text"),
    [
        (kernel(wgmma=8), kernel(), "lost wgmma"),
        (kernel(wgmma=8), kernel(wgmma=8, serialised=True), "wgmma now serialised"),
        (kernel(wgmma=8), kernel("fallback"), "no kernel uses wgmma any more"),
        (kernel(), kernel("fused", spilled_bytes=16), "fused: new, and spills 16 B"),
    ],
)
def test_harm_to_compiled_code(base, head, text):
    (harm,) = causes.harms(trace(base), trace(head))
    assert text in harm.text
    assert not causes.harms(trace(head), trace(base))


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    events = [(2000, 9000, "down"), (0, 5000, "up"), (10_000, 11_000, "sum")]
    assert added_seconds(events) == [("up", 5e-6), ("down", 4e-6), ("sum", 1e-6)]


def test_one_cause_in_24_shapes_and_three_metrics_is_one_finding():
    head = examined(peak_bytes=8192, trace=trace(COPY, kernel(), buffers=2, buffer_bytes=8192))
    (finding,) = report(Simulated(ratio=1.2, host=1.5, head=head), 24).findings
    assert finding.title.startswith("24 cases of bench.Norm: ")
    assert set(finding.metrics) == {"device_time", "host_cost", "peak_memory"}
    assert finding.causes == ["one more launch: a copy", "one more buffer: 4.00 KiB"]


def test_kernels_that_changed_together_are_one_finding():
    up, down, other = (causes.Cause("code", name, name) for name in ("up", "down", "other"))
    orders = [[up, down], [down, up], [up], [other]]
    found = grouped(
        Effect("slower", f"a.B({n})", "wall_time", 1.1, c) for n, c in enumerate(orders)
    )
    assert [(len(f.cases), sorted(f.causes)) for f in found] == [
        (3, ["down", "up"]),
        (1, ["other"]),
    ]


def test_a_change_of_code_that_costs_nothing_is_a_note():
    result = report(Simulated(head=examined(kernel(spilled_bytes=8))), 3)
    assert result.exit_code == 0
    assert any("Changed in 3 cases" in note and "spills 0 → 8 B" in note for note in result.notes)


def test_every_format_has_the_ratio_the_interval_and_the_cause():
    result = report(Simulated(ratio=1.14, luck=0, head=examined(kernel(spilled_bytes=48))))
    for text in (as_table(result), as_markdown(result).replace("\\", "")):
        assert "+14% [+14%, +14%] !" in text
        assert "spills 0 → 48 B" in text
        assert "Failed: 1 slower." in text
    (case,) = json.loads(as_json(result))["cases"]
    device = case["judgements"][0]
    assert device["interval"][0] < device["ratio"] < device["interval"][1]
    assert device["detectable"] == pytest.approx(0.02, abs=0.002)
    assert case["head"]["trace"]["kernels"][0]["binary"]["spilled_bytes"] == 48
    assert len(case["pairs"]) == device["pairs"] == 12


def test_a_rise_from_zero_is_valid_json():
    result = report(Simulated(base=examined(peak_bytes=0)))
    assert "peak memory from 0" in result.findings[0].title
    assert "Infinity" not in as_json(result)


def test_users_text_stays_text():
    text = "<img src=x> [a](b) | @someone #1 \x1b[2J\n# big"
    result = report(Simulated(head=Examination("failed", text)), subject=text)
    markdown = as_markdown(result)
    assert markdown.count(r"\<img src=x\> \[a\](b) \|") == 2
    assert not any(live in markdown for live in ("@someone", "#1", "\n# big", "\x1b"))
    assert "\x1b" not in as_table(result)


def test_markdown_fits_a_comment_and_keeps_the_findings():
    markdown = as_markdown(report(Simulated(ratio=1.1, luck=0), 600))
    assert len(markdown) < 65_536
    assert "600 cases of bench.Norm" in markdown
    assert "The JSON report has 1 more" in markdown
