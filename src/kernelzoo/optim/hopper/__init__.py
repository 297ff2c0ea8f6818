"""AdamW inside a weight gradient's GEMM, on sm_90."""
