<?xml version="1.0" encoding="utf-8"?>
<!-- Generated from the stored results by kernelzoo. Do not edit. -->
<feed xmlns="http://www.w3.org/2005/Atom">
<id>urn:uuid:33b3de0f-960f-55f8-8fec-944c6ec48d85</id>
<title type="text">kernelzoo regressions</title>
<link href="index.html"/>
<link rel="self" type="application/atom+xml" href="regressions.xml"/>
<author><name>kernelzoo</name></author>
<updated>2026-12-31T19:34:57+00:00</updated>
<entry>
<id>urn:uuid:6b2349f8-12f8-5530-b76a-e2df8690b036</id>
<title type="text">Worse: bench_loss.LinearCrossEntropy(8192, 4096, 128256, &#39;bfloat16&#39;): error +41%, by 463c10af on NVIDIA-H100-80GB-HBM3</title>
<link href="ops/bench_loss.LinearCrossEntropy.html?track=NVIDIA-H100-80GB-HBM3-b1c2d1&amp;case=bench_loss.LinearCrossEntropy%288192%2C+4096%2C+128256%2C+%27bfloat16%27%29&amp;figure=track_error&amp;at=463c10af42e2dea5413ec8cd5e86f0137cbf28d5"/>
<published>2026-12-29T17:38:21+00:00</published>
<updated>2026-12-29T17:38:21+00:00</updated>
<content type="text">One of 21 commits, up to 463c10af; 3 commits change the package
6f017b8a Read wide rows from memory once in the norm&#39;s backward pass
0294d83b Build the MLP&#39;s GEMMs on the PTX pipeline, with multicast and mover threads
463c10af Take the loss&#39;s softmax in its first GEMM&#39;s epilogue

Worse: bench_loss.LinearCrossEntropy(8192, 4096, 128256, &#39;bfloat16&#39;): error +41%
4 more launches: head_label_logits, head_powers_tma, head_check_shift, head_normalize, head_weight_gradient_tma, head_scale_rows in place of a fill, nvjet_sm90_tst_320x128_64x3_1x2_h_bz_coopB_TNT, cross_entropy_fwd_bwd, nvjet_sm90_tst_320x128_64x3_1x2_h_bz_coopB_NTT, radixSortKVInPlace, nvjet_sm90_tst_192x192_64x4_2x1_v_bz_coopB_TNN, nvjet_sm90_tst_320x128_64x3_1x2_h_badd_coopB_NTT, a copy
Measured before at a57daee8.
</content>
</entry>
</feed>
