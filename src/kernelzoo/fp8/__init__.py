"""FP8 quantisation, and feed-forward blocks on FP8 tensor cores."""
