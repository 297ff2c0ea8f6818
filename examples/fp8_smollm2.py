"""Convert SmolLM2-135M to FP8, and print its perplexity and a continuation, before and after.

It needs the `transformers` extra, and downloads the model. The text is Python's own help topics.
On a GPU, `generate` compiles the model for its static cache, and replays it as a CUDA graph.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelzoo as kz

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is"


def passages(tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """The start of each of the longest topics. Some topics appear under two names."""
    texts = sorted({" ".join(text.split()) for text in topics.values()}, key=len, reverse=True)
    encode = {"return_tensors": "pt", "truncation": True, "max_length": length}
    return [tokenizer(text, **encode).input_ids for text in texts[:count]]


@torch.no_grad()
def report(model: Any, tokenizer: Any, texts: list[Tensor], new_tokens: int) -> tuple[float, str]:
    losses = [model(text.to(model.device), labels=text.to(model.device)).loss for text in texts]
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    tokens = model.generate(
        **prompt, max_new_tokens=new_tokens, do_sample=False, cache_implementation="static"
    )
    return torch.stack(losses).mean().exp().item(), tokenizer.decode(tokens[0])


def compare(
    device: str, granularity: str, count: int = 16, length: int = 512, new_tokens: int = 12
) -> list[tuple[float, str]]:
    """Return the perplexity and the continuation in bf16, and then in FP8."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = passages(tokenizer, count, length)
    before = report(model.to(device), tokenizer, texts, new_tokens)
    print(kz.to_fp8(model, granularity=granularity))
    return [before, report(model, tokenizer, texts, new_tokens)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("granularity", nargs="?", choices=["block", "row"], default="block")
    results = compare(
        "cuda" if torch.cuda.is_available() else "cpu", parser.parse_args().granularity
    )
    for name, (perplexity, text) in zip(("bf16", "FP8"), results, strict=True):
        print(f"{name}: perplexity {perplexity:.2f}, {text!r}")
