"""Replace distilgpt2's feed-forward blocks with `FP8FeedForward`, and print what that costs.

It needs the `transformers` extra, and downloads the model. The text is Python's own help topics.
"""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelzoo as kz

MODEL = "distilbert/distilgpt2"


def linear(conv: Any) -> torch.nn.Linear:
    """GPT-2 stores its linear layers transposed."""
    layer = torch.nn.Linear(len(conv.weight), len(conv.bias), device="meta")
    layer.weight, layer.bias = torch.nn.Parameter(conv.weight.T), conv.bias
    return layer


def block_inputs(model: Any, tokens: Tensor) -> list[Tensor]:
    inputs: list[Tensor] = []
    hooks = [
        block.mlp.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        for block in model.transformer.h
    ]
    model.transformer(tokens)
    for hook in hooks:
        hook.remove()
    return inputs


@torch.no_grad()
def compare(device: str, length: int = 512) -> tuple[list[tuple[float, float]], float, float]:
    """Return each block's relative L2 error and cosine, and the perplexity before and after."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for parameter in model.to(device).transformer.h.parameters():
        parameter.data = parameter.t().contiguous().t()  # A CPU's bf16 products need this layout.
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    calibration, held_out = (
        torch.tensor([tokenizer.encode(" ".join(text.split()))[:length]], device=device)
        for text in (topics["class"][:4000], topics["objects"][:4000])
    )
    before = model(held_out, labels=held_out).loss.exp().item()
    errors = []
    inputs = block_inputs(model, calibration), block_inputs(model, held_out)
    for block, batch, x in zip(model.transformer.h, *inputs, strict=True):
        expected = block.mlp(x).flatten().float()
        block.mlp = kz.nn.FP8FeedForward(linear(block.mlp.c_fc), linear(block.mlp.c_proj), batch)
        got = block.mlp(x).flatten().float()
        error = (got - expected).norm() / expected.norm()
        errors.append((error.item(), torch.cosine_similarity(got, expected, 0).item()))
    return errors, before, model(held_out, labels=held_out).loss.exp().item()


if __name__ == "__main__":
    errors, before, after = compare("cuda" if torch.cuda.is_available() else "cpu")
    for number, (error, cosine) in enumerate(errors):
        print(f"block {number}: relative error {error:.1%}, cosine {cosine:.4f}")
    print(f"perplexity: {before:.2f} in bf16, {after:.2f} with every block in FP8")
