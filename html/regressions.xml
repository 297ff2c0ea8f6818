<?xml version="1.0" encoding="utf-8"?>
<!-- Generated from the stored results by kernelzoo. Do not edit. -->
<feed xmlns="http://www.w3.org/2005/Atom">
<id>urn:uuid:33b3de0f-960f-55f8-8fec-944c6ec48d85</id>
<title type="text">kernelzoo regressions</title>
<link href="index.html"/>
<link rel="self" type="application/atom+xml" href="regressions.xml"/>
<author><name>kernelzoo</name></author>
<updated>2027-01-01T00:42:28+00:00</updated>
<entry>
<id>urn:uuid:35ef59ae-41b0-52a4-86b4-f8184d01a06f</id>
<title type="text">Recovered: bench_norm.RMSNorm(16384, 4096, &#39;bfloat16&#39;): device time +4.9%, by d48a7116 on NVIDIA-H200</title>
<link href="ops/bench_norm.RMSNorm.html?track=NVIDIA-H200-da739a&amp;case=bench_norm.RMSNorm%2816384%2C+4096%2C+%27bfloat16%27%29&amp;figure=track_latency&amp;at=d48a7116aea3"/>
<published>2026-12-31T23:02:22+00:00</published>
<updated>2027-01-01T00:42:28+00:00</updated>
<content type="text">One of 250 commits, up to d48a7116; 93 commits change the package, the newest 8
eefb70a6 Leave the layers inside unquantised experts as they are
9d38c567 Name the new benchmarks so that existing patterns do not match them
61807388 Satisfy mypy in weight_uses
86b45ec1 Merge the FP8 layers&#39; host code with its twins
7aa8b853 Run the FP8 layers&#39; few tokens on the persistent kernels, and stage their scales
842c3cae Say that registered FP8 experts have no training route
072867b4 Publish the FP8 layers&#39; results, and document their design
7cc1e443 Check x&#39;s alignment only where the FP8 GEMM reads the caller&#39;s tensor

Recovered: bench_norm.RMSNorm(16384, 4096, &#39;bfloat16&#39;): device time +4.9%
a run has no trace; `kernelzoo check` can find the cause
Measured before at 4a5c7c74.
</content>
</entry>
</feed>
