"""Fine-tune a model twice, stock and on kernelzoo, and print both losses at each step.

It needs the `transformers` extra, and downloads the model. The text is Python's own help topics.
"""

import argparse
import copy
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelzoo as kz

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(topics.values())


def train(model: Any, optimizer: torch.optim.Optimizer, batches: Tensor) -> Iterator[float]:
    for tokens in batches.to(model.device):
        loss = model.train()(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def compare(stock: Any, batches: Tensor, lr: float = 1e-4) -> Iterator[tuple[float, float]]:
    """Yield the stock loss and ours. `batches` is [steps, batch, sequence]."""
    patched = copy.deepcopy(stock)
    print(kz.patch(patched))
    return zip(
        train(stock, torch.optim.AdamW(stock.parameters(), lr=lr, fused=True), batches),
        train(patched, kz.optim.AdamW(patched.parameters(), lr=lr), batches),
        strict=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    batches = tokens.unfold(0, 128, 128).unfold(0, 2, 2).mT[: arguments.steps].contiguous()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for step, (stock, ours) in enumerate(compare(model.to(device), batches), 1):
        print(f"step {step:3}  stock {stock:.6f}  kernelzoo {ours:.6f}  {ours - stock:+.1e}")


if __name__ == "__main__":
    main()
