"""Fine-tune a model twice, stock and on kernelzoo, and print both losses at each step.

It needs the `transformers` extra, and downloads the model. The text is Python's own help topics.
`--lora` needs PEFT, and `--trl` needs TRL.
"""

import argparse
import copy
from collections.abc import Iterable, Iterator
from importlib import import_module
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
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


def train_with_trl(
    model: Any, optimizer: torch.optim.Optimizer, batches: Tensor, tokenizer: Any, ours: bool
) -> list[float]:
    trl, datasets = import_module("trl"), import_module("datasets")
    kz.patch_trl(ours)
    with TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": batches.shape[1], "num_train_epochs": 1}
        logging = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, bf16=model.dtype == torch.bfloat16, **settings, **logging),
            train_dataset=datasets.Dataset.from_dict({"input_ids": batches.flatten(0, 1).tolist()}),
            processing_class=tokenizer,
            optimizers=(optimizer, None),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare(
    stock: Any, batches: Tensor, lr: float = 1e-4, tokenizer: Any = None
) -> Iterator[tuple[float, float]]:
    """Yield the stock loss and ours. `batches` is [steps, batch, sequence].

    With a `tokenizer`, TRL's `SFTTrainer` runs the steps.
    """
    patched = copy.deepcopy(stock)
    print(kz.patch(patched))
    losses: list[Iterable[float]] = []
    for model, kind in ((stock, torch.optim.AdamW), (patched, kz.optim.AdamW)):
        optimizer = kind([p for p in model.parameters() if p.requires_grad], lr=lr, fused=True)
        if tokenizer is None:
            losses.append(train(model, optimizer, batches))
        else:
            losses.append(train_with_trl(model, optimizer, batches, tokenizer, model is patched))
    return zip(losses[0], losses[1], strict=True)


def with_lora(model: Any) -> Any:
    peft = import_module("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 16")
    parser.add_argument("--trl", action="store_true", help="train through TRL's SFTTrainer")
    arguments = parser.parse_args()
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    batches = tokens.unfold(0, 128, 128).unfold(0, 2, 2).mT[: arguments.steps].contiguous()
    model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    model, lr = (with_lora(model), 1e-3) if arguments.lora else (model, 1e-4)
    losses = compare(model, batches, lr, tokenizer if arguments.trl else None)
    for step, (stock, ours) in enumerate(losses, 1):
        print(f"step {step:3}  stock {stock:.6f}  kernelzoo {ours:.6f}  {ours - stock:+.1e}")


if __name__ == "__main__":
    main()
